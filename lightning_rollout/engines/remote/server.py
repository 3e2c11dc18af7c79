"""One stock `vllm serve` server, as an engine."""

import asyncio
from typing import Any

from typing_extensions import override

from lightning_rollout.engines.fleet import Replica
from lightning_rollout.engines.spec import Result, Watch, sampling_arguments
from lightning_rollout.errors import EngineError, EngineLostError, InputError, PassingError
from lightning_rollout.records import Completion, Request
from lightning_rollout.utils.http_client import CONTROL_SECONDS, HttpClient

# Or the server would take these from the model's generation_config.json.
_NEUTRAL = {"repetition_penalty": 1.0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Server(Replica):
    def __init__(self, client: HttpClient, model: str, config: dict[str, Any]) -> None:
        self.client, self._model, self.config = client, model, config
        self._aborting: asyncio.Future[Any] | None = None
        self._running = 0
        self._weights = asyncio.Lock()  # a probe must not meet weights that are half loaded

    @override
    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        assert self.version is not None
        if request.images:
            raise InputError("Remote engines cannot be sent images. Use engine='ray' or a colocated one.")
        version, wanted = self.version, {"logprobs": 0, "return_token_ids": True}
        body = {"model": self._model, "prompt": list(request.prompt_ids)} | sampling_arguments(request)
        self._running += 1
        try:
            (choice,) = (await self.client.call("completions", body | _NEUTRAL | wanted))["choices"]
        except PassingError:
            await self.check()
            raise
        finally:
            self._running -= 1
        ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        if len(ids) != len(logprobs) or choice["finish_reason"] not in ("stop", "length", "abort"):
            raise PassingError(f"{self.client.url} ended a request with {choice['finish_reason']!r}.")
        return Result(ids, logprobs, choice["finish_reason"]).completion(request, version)

    @override
    def interrupt(self) -> None:
        if self._aborting is None or self._aborting.done():
            aborting = self.client.call("/abort_requests", {}, CONTROL_SECONDS)
            self._aborting = asyncio.gather(aborting, return_exceptions=True)

    @override
    async def check(self) -> None:
        """`/health` answers even when the engine's core has stopped."""
        try:
            if self._running:  # a probe would queue behind them, and the core answers this between two of its steps
                await self.client.call("/is_sleeping")
                return
            async with self._weights:
                await self.client.call("completions", {"model": self._model, "prompt": [0], "max_tokens": 1})
        except PassingError as error:
            raise EngineLostError(str(error)) from None

    @override
    def close(self) -> None:
        """The server is not ours to stop."""

    async def load(self, *steps: tuple[str, Any]) -> None:
        """Makes the calls that give it new weights, and then it forgets what was computed under the old."""
        async with self._weights:
            for path, body in steps:
                await self.client.call(path, body)
        await self.client.call("/abort_requests", {})
        if not (await self.client.call("/reset_prefix_cache?reset_running_requests=true", {}))["success"]:
            raise EngineError(f"{self.client.url} kept prefixes that were cached under the old weights.")
