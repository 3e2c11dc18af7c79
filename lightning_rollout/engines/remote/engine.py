"""Stock `vllm serve` servers as a run's engines."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_rollout.engines.dedicated import DedicatedEngine
from lightning_rollout.engines.health import await_answer
from lightning_rollout.engines.protocols import Replica, WeightTransport
from lightning_rollout.engines.remote.folder import FolderTransport
from lightning_rollout.engines.remote.nccl import NcclTransport
from lightning_rollout.engines.remote.replica import RemoteReplica
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.errors import EngineError, InputError, PassingError
from lightning_rollout.services import RunContext
from lightning_rollout.utils.http_client import CONTROL_SECONDS, HttpClient

_HOW_TO_SERVE = "VLLM_SERVER_DEV_MODE=1 vllm serve <model> --logprobs-mode processed_logprobs"


class RemoteEngine(DedicatedEngine):
    """Stock `vllm serve` servers. The run overwrites their weights, so nothing else may use them.

    Args:
        urls: One for each server.
        folder: Weights go through it, and the servers must see it at the same path. Without one they go by NCCL.
        api_key_env: The environment variable that holds the servers' key.
        settings: Those of `DedicatedEngine`.

    Example::

        RolloutCallback("math", engine=RemoteEngine(["http://a:8000", "http://b:8000"], min_serving=1))
    """

    name = "remote"

    def __init__(
        self, urls: str | Sequence[str], folder: str | None = None, api_key_env: str = "VLLM_API_KEY", **settings: Any
    ) -> None:
        listed = [urls] if isinstance(urls, str) else urls
        self._clients = [HttpClient(url, api_key_env) for url in listed]
        distinct = {client.url.removesuffix("/v1") for client in self._clients}
        if not distinct or len(distinct) < len(self._clients):
            raise InputError(f"`urls` must name one or more servers, each once, not {urls!r}.")
        super().__init__(len(self._clients), **settings)
        self.folder = None if folder is None else Path(folder).expanduser().absolute()

    @override
    def open(self, spec: ModelSpec, context: RunContext) -> WeightTransport[RemoteReplica]:
        self._spec = spec
        self._loop = context.loop
        self._closed = threading.Event()
        self._met: set[int] = set()
        if self.folder is None and context.device.type != "cuda":
            raise InputError("NCCL needs a GPU. Give remote engines a `folder` that they share with the trainer.")
        if spec.record_routing:
            raise InputError("`replay_routing` does not work with remote engines.")
        names = VLLMNames(spec.model_class, spec.config)
        if self.folder is None:
            return NcclTransport(context, names, self.start_timeout)
        return FolderTransport(self.folder, names, context.loop, self.start_timeout)

    @override
    def start_replica(self, index: int) -> Replica:
        """A server that was never there is a mistake. One that has gone is waited for."""
        deadline = time.monotonic() + self.start_timeout
        while True:
            try:
                server = self._loop.submit(self._meet(self._clients[index])).result()
            except PassingError as error:
                if index not in self._met:
                    raise InputError(f"{error}. Start it with: {_HOW_TO_SERVE}") from None
                if self._closed.wait(1) or time.monotonic() > deadline:
                    raise
            else:
                self._met.add(index)
                return server

    @override
    def close(self) -> None:
        self._closed.set()
        for client in self._clients:
            self._loop.submit(client.close()).result()

    async def _meet(self, client: HttpClient) -> RemoteReplica:
        model = await client.first_model()
        try:
            info = await client.call("/server_info?config_format=json", seconds=CONTROL_SECONDS)
        except PassingError:
            raise
        except EngineError as error:
            raise InputError(f"{error}. Start it with: {_HOW_TO_SERVE}") from None
        config = info["vllm_config"]
        self._check_settings(client.url, config, model["max_model_len"])
        overrides = config["model_config"]["hf_overrides"] or {}
        size = await client.call("/get_world_size", seconds=CONTROL_SECONDS)
        server = RemoteReplica(
            client, model["id"], workers=size["world_size"], unties_head=overrides.get("tie_word_embeddings") is False
        )
        try:
            await await_answer(server.check(), self.health_timeout)
        except TimeoutError:
            raise PassingError(f"{client.url} generated nothing in {self.health_timeout:g} s") from None
        return server

    def _check_settings(self, url: str, config: dict[str, Any], max_model_len: int) -> None:
        if config["model_config"]["logprobs_mode"] != "processed_logprobs":
            raise InputError(f"{url} does not report the logprobs that it samples from. Use: {_HOW_TO_SERVE}")
        if max_model_len < self._spec.max_model_len:
            raise InputError(f"{url} holds {max_model_len} tokens. The run needs {self._spec.max_model_len}.")
        if self.folder is None and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
            raise InputError(f"""{url} needs --weight-transfer-config '{{"backend": "nccl"}}', or a `folder`.""")
