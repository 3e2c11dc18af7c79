"""Stock `vllm serve` servers as a run's engines."""

import asyncio
import shutil
import tempfile
import threading
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_rollout.engines.fleet import Fleet, Replica
from lightning_rollout.engines.remote.nccl import NcclGroups
from lightning_rollout.engines.remote.server import Server
from lightning_rollout.engines.services import RunContext
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.errors import EngineError, InputError, PassingError
from lightning_rollout.utils.http_client import CONTROL_SECONDS, HttpClient
from lightning_rollout.weights.filling import Buckets
from lightning_rollout.weights.saving import write_weights

_HOW_TO_SERVE = "VLLM_SERVER_DEV_MODE=1 vllm serve <model> --logprobs-mode processed_logprobs"


class RemoteEngine(Fleet):
    """Takes `Fleet`'s arguments too. The run overwrites the servers' weights, so nothing else may use them.

    Args:
        urls: One for each server.
        folder: Weights go through it, and the servers must see it at the same path. Without one they go by NCCL.
        api_key_env: The environment variable that holds the servers' key.
    """

    name = "remote"

    def __init__(
        self, urls: str | Sequence[str], folder: str | None = None, api_key_env: str = "VLLM_API_KEY", **shared: Any
    ) -> None:
        self._clients = [HttpClient(url, api_key_env) for url in ([urls] if isinstance(urls, str) else urls)]
        if not self._clients or len({one.url.removesuffix("/v1") for one in self._clients}) < len(self._clients):
            raise InputError(f"`urls` must name one or more servers, each once, not {urls!r}.")
        super().__init__(len(self._clients), **shared)
        self.folder = None if folder is None else Path(folder).expanduser().absolute()

    @override
    def open(self, spec: ModelSpec, context: RunContext) -> None:
        self._spec, self._context, self._closed, self._met = spec, context, threading.Event(), set[int]()
        self._groups = NcclGroups(context, self.start_timeout)
        if self.folder is None and context.device.type != "cuda":
            raise InputError("NCCL needs a GPU. Give remote engines a `folder` that they share with the trainer.")
        if spec.record_routing:
            raise InputError("`replay_routing` does not work with remote engines.")

    @override
    def start_replica(self, index: int) -> Replica:
        """A server that was never there is a mistake. One that has gone is waited for."""
        deadline = time.monotonic() + self.start_timeout
        while True:
            try:
                server = self._run(self._meet(self._clients[index])).result()
            except PassingError as error:
                if index not in self._met:
                    raise InputError(f"{error}. Start it with: {_HOW_TO_SERVE}") from None
                if self._closed.wait(1) or time.monotonic() > deadline:
                    raise
            else:
                self._met.add(index)
                return server

    @override
    def load(self, replicas: Sequence[Any], method: str, buckets: Buckets) -> Sequence[EngineError | None]:
        if self.folder is None:
            try:
                return self._outcomes(self._groups.send(tuple(replicas), buckets))
            except RuntimeError as error:
                return [EngineError(f"The weights could not be broadcast: {error}")] * len(replicas)
        self.folder.mkdir(parents=True, exist_ok=True)
        # A new path each time, since network file systems may show a changed file late.
        folder = Path(tempfile.mkdtemp(prefix="weights-", dir=self.folder))
        try:
            folder.chmod(self.folder.stat().st_mode)
            untied = any(server.config["unties_head"] for server in replicas)
            write_weights(buckets, folder, self._spec.tied_names if untied else {})
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            return self._outcomes([self._run(server.load(("/collective_rpc", reload))) for server in replicas])
        finally:
            shutil.rmtree(folder)

    @override
    def close(self) -> None:
        self._closed.set()
        self._groups.close()
        for client in self._clients:
            self._run(client.close()).result()

    async def _meet(self, client: HttpClient) -> Server:
        model, spec = await client.first_model(), self._spec
        try:
            config = (await client.call("/server_info?config_format=json", seconds=CONTROL_SECONDS))["vllm_config"]
        except PassingError:
            raise
        except EngineError as error:
            raise InputError(f"{error}. Start it with: {_HOW_TO_SERVE}") from None
        if config["model_config"]["logprobs_mode"] != "processed_logprobs":
            raise InputError(f"{client.url} does not report the logprobs that it samples from. Use: {_HOW_TO_SERVE}")
        if model["max_model_len"] < spec.max_model_len:
            raise InputError(f"{client.url} holds {model['max_model_len']} tokens. The run needs {spec.max_model_len}.")
        if self.folder is None and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
            raise InputError(f"""{client.url} needs --weight-transfer-config '{{"backend": "nccl"}}', or a `folder`.""")
        untied = (config["model_config"]["hf_overrides"] or {}).get("tie_word_embeddings") is False
        size = await client.call("/get_world_size", seconds=CONTROL_SECONDS)
        server = Server(client, model["id"], {"unties_head": untied} | size)
        try:
            await asyncio.wait_for(server.check(), self.health_timeout)
        except TimeoutError:
            raise PassingError(f"{client.url} generated nothing in {self.health_timeout:g} s") from None
        return server

    def _outcomes(self, loads: list[Future[None]]) -> list[EngineError | None]:
        deadline, outcomes = time.monotonic() + self.start_timeout, list[Any]()
        for load in loads:
            try:
                outcomes.append(load.exception(max(0, deadline - time.monotonic())))
            except CancelledError:
                outcomes.append(EngineError("The broadcast was given up, since a server failed or fell silent."))
            except TimeoutError:
                load.cancel()
                outcomes.append(EngineError(f"A server did not load the weights within {self.start_timeout} s."))
        return outcomes

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return self._context.loop.submit(coroutine)
