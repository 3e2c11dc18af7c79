"""The Ray actor that runs one node's part of an engine, in the same kind of process as a colocated one."""

import asyncio
import socket
from collections.abc import Awaitable
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from lightning_rollout.engines.colocated import ColocatedEngine
from lightning_rollout.engines.process.client import EngineProcess
from lightning_rollout.engines.protocols import T
from lightning_rollout.engines.spec import ModelSpec, Result
from lightning_rollout.errors import EngineError
from lightning_rollout.records import Request


class EngineActor:
    async def meeting_point(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as free:
            return host, free.getsockname()[1]

    async def start(
        self, engine: ColocatedEngine, spec: ModelSpec, workers: int, spanning: dict[str, Any], log_path: Path | None
    ) -> EngineError | None:
        """`spanning` holds vLLM's arguments for an engine on several nodes."""
        environment = engine.environment([torch.device(spec.device.type, index) for index in range(workers)])
        if spanning:
            environment["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        environment.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or neighbours would all take the same cores
        self._process = EngineProcess(environment, log_path)
        options = engine.backend_options(spec.device) | spanning
        started = self._process.start(partial(engine.backend, **options), spec)
        return await _result_or_error(asyncio.wrap_future(started))

    async def call(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """See `call_backend`."""
        return await _result_or_error(asyncio.wrap_future(self._process.submit(method, *args, **kwargs)))

    async def generate(self, request: Request) -> Result | EngineError:
        return await _result_or_error(self._process.generate(request, None))

    async def pid(self) -> int:
        return self._process.pid


async def _result_or_error(answer: Awaitable[T]) -> T | EngineError:
    """An engine's error is returned, since Ray would bury a raised one in its own."""
    try:
        return await answer
    except EngineError as error:
        return error
