"""Stock `vllm serve` servers as a run's engines."""

import asyncio
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from typing_extensions import override

from lightning_rollout.engines.fleet import Fleet, Replica
from lightning_rollout.engines.spec import ModelSpec, Result, Watch, sampling_arguments
from lightning_rollout.errors import EngineError, EngineLostError, InputError, PassingError
from lightning_rollout.http_client import HttpClient
from lightning_rollout.records import Completion, Request
from lightning_rollout.services import Site
from lightning_rollout.weights.broadcast import address_towards
from lightning_rollout.weights.filling import Buckets
from lightning_rollout.weights.saving import write_weights

# Or the server would take these from the model's generation_config.json.
_NEUTRAL = {"repetition_penalty": 1.0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_HOW_TO_SERVE = "VLLM_SERVER_DEV_MODE=1 vllm serve <model> --logprobs-mode processed_logprobs"


class _Server(Replica):
    def __init__(self, client: HttpClient, model: str, config: dict[str, Any]) -> None:
        self.client, self._model, self.config = client, model, config
        self._aborting: asyncio.Future[Any] | None = None

    @override
    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        assert self.version is not None
        if request.images:
            raise InputError("Remote engines cannot be sent images. Use engine='ray' or a colocated one.")
        version, wanted = self.version, {"logprobs": 0, "return_token_ids": True}
        body = {"model": self._model, "prompt": list(request.prompt_ids)} | sampling_arguments(request)
        try:
            (choice,) = (await self.client.call("completions", body | _NEUTRAL | wanted))["choices"]
        except PassingError:
            await self.check()
            raise
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if len(ids) != len(logprobs) or choice["finish_reason"] not in ("stop", "length", "abort"):
            raise PassingError(f"{self.client.url} ended a request with {choice['finish_reason']!r}.")
        return Result(ids, logprobs, choice["finish_reason"]).completion(request, version)

    @override
    def interrupt(self) -> None:
        if self._aborting is None or self._aborting.done():
            self._aborting = asyncio.gather(self.client.call("/abort_requests", {}), return_exceptions=True)

    @override
    async def check(self) -> None:
        try:
            await self.client.call("/health")
        except PassingError as error:
            raise EngineLostError(str(error)) from None

    @override
    def close(self) -> None:
        """The server is not ours to stop."""

    async def reset(self) -> None:
        """Forgets what was computed under the old weights."""
        await self.client.call("/abort_requests", {})
        if not (await self.client.call("/reset_prefix_cache?reset_running_requests=true", {}))["success"]:
            raise EngineError(f"{self.client.url} kept prefixes that were cached under the old weights.")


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
        self._senders: dict[tuple[_Server, ...], Any] = {}

    @override
    def open(self, spec: ModelSpec, site: Site) -> None:
        self._spec, self._site, self._closed, self._met = spec, site, threading.Event(), set[int]()
        if self.folder is None and site.device.type != "cuda":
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
            return self._load_by_nccl(tuple(replicas), buckets)
        self.folder.mkdir(parents=True, exist_ok=True)
        # A new path each time, since network file systems may show a changed file late.
        folder = Path(tempfile.mkdtemp(prefix="weights-", dir=self.folder))
        try:
            folder.chmod(self.folder.stat().st_mode)
            untied = any(server.config["unties_head"] for server in replicas)
            write_weights(buckets, folder, self._spec.tied_names if untied else {})
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            return self._outcomes([self._run(_in_order(server, ("/collective_rpc", reload))) for server in replicas])
        finally:
            shutil.rmtree(folder)

    @override
    def close(self) -> None:
        self._closed.set()
        self._forget_groups(list(self._senders))
        for client in self._clients:
            self._run(client.close()).result()

    async def _meet(self, client: HttpClient) -> _Server:
        model, spec = await client.first_model(), self._spec
        try:
            config = (await client.call("/server_info?config_format=json", seconds=120))["vllm_config"]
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
        return _Server(client, model["id"], {"unties_head": untied} | await client.call("/get_world_size"))

    def _load_by_nccl(self, servers: tuple[_Server, ...], buckets: Buckets) -> Sequence[EngineError | None]:
        names, shapes, dtypes = zip(*buckets.contents, strict=True)
        dtype_names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
        update = {"update_info": {"names": names, "shapes": shapes, "dtype_names": dtype_names}}
        steps: Any = (("/start_weight_update", {}), ("/update_weights", update), ("/finish_weight_update", {}))
        try:
            sender = self._senders.get(servers) or self._form_group(servers)
            loads = [self._run(_in_order(server, *steps)) for server in servers]
            sender.send(buckets)
        except RuntimeError as error:
            return [EngineError(f"The weights could not be broadcast: {error}")] * len(servers)
        return self._outcomes(loads)

    def _form_group(self, servers: tuple[_Server, ...]) -> Any:
        from lightning_rollout.weights.vllm_transfer import NcclSender

        self._forget_groups(
            [group for group in self._senders if {one.client for one in group} & {one.client for one in servers}]
        )
        host = address_towards(str(urlsplit(servers[0].client.url).hostname))
        with socket.create_server((host, 0)) as free:
            meeting = {"master_address": host, "master_port": free.getsockname()[1]}
        meeting["world_size"], joined, offset = 1 + sum(one.config["world_size"] for one in servers), [], 1
        for server in servers:
            self._run(server.client.call("/shutdown_weight_transfer_engine", {})).result()
            body = {"init_info": meeting | {"rank_offset": offset, "packed": False}}
            joined.append(self._run(server.client.call("/init_weight_transfer_engine", body)))
            offset += server.config["world_size"]
        sender = self._senders[servers] = NcclSender(meeting, self._site.device)
        for one in joined:
            one.result()
        return sender

    def _forget_groups(self, groups: list[tuple[_Server, ...]]) -> None:
        for group in groups:
            self._senders.pop(group).close()

    def _outcomes(self, loads: list[Future[None]]) -> list[EngineError | None]:
        deadline, outcomes = time.monotonic() + self.start_timeout, list[Any]()
        for load in loads:
            try:
                outcomes.append(load.exception(max(0, deadline - time.monotonic())))
            except TimeoutError:
                outcomes.append(EngineError(f"A server did not load the weights within {self.start_timeout} s."))
        return outcomes

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return self._site.loop.submit(coroutine)


async def _in_order(server: _Server, *steps: tuple[str, Any]) -> None:
    for path, body in steps:
        await server.client.call(path, body)
    await server.reset()
