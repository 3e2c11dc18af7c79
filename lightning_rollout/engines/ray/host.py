"""The Ray actor that runs one node's part of an engine, in the same kind of process as a colocated one."""

import asyncio
import socket
from pathlib import Path
from typing import Any

import ray
import torch

from lightning_rollout.engines import Engine
from lightning_rollout.engines.process.client import EngineProcess
from lightning_rollout.engines.spec import ModelSpec, Result
from lightning_rollout.errors import EngineError
from lightning_rollout.records import Request


class EngineHost:
    """An engine's error is returned, since Ray would bury a raised one in its own."""

    async def meeting_point(self) -> tuple[str, int]:
        with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as free:
            return host, free.getsockname()[1]

    async def start(self, engine: Engine, spec: ModelSpec, workers: int, options: Any, log_path: Path | None) -> Any:
        environment = engine.environment([torch.device(spec.device.type, index) for index in range(workers)])
        if "nnodes" in options:
            environment["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        environment.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or neighbours would all take the same cores
        self._process = EngineProcess(environment, log_path)
        return await self.call("start", engine.backend, spec, engine.backend_options(spec.device, 0, 0) | options)

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await asyncio.wrap_future(self._process.submit(method, *args))
        except EngineError as error:
            return error

    async def generate(self, request: Request) -> Result | EngineError:
        try:
            return await self._process.generate(request, None)
        except EngineError as error:
            return error

    async def pid(self) -> int:
        return self._process.pid
