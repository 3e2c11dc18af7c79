"""One stock `vllm serve` server, as an engine."""

import asyncio
import time
from concurrent.futures import CancelledError, Future
from typing import Any

from lightning_rollout.engines.protocols import Replica
from lightning_rollout.engines.spec import Result, Watch, sampling_arguments
from lightning_rollout.errors import EngineError, EngineLostError, InputError, PassingError
from lightning_rollout.records import Completion, Request
from lightning_rollout.utils.http_client import CONTROL_SECONDS, HttpClient

# Or the server would take these from the model's generation_config.json.
_NEUTRAL = {"repetition_penalty": 1.0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class RemoteReplica(Replica):
    def __init__(self, client: HttpClient, model: str, workers: int, unties_head: bool) -> None:
        self.version = None
        self.serves_adapter = False
        self.client = client
        self.workers = workers
        self.unties_head = unties_head  # whether it needs a tied output head under its own name too
        self._model = model
        self._aborting: asyncio.Future[Any] | None = None
        self._running = 0
        self._weights = asyncio.Lock()  # a probe must not meet weights that are half loaded

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        assert self.version is not None
        if request.images:
            raise InputError("Remote engines cannot be sent images. Use engine='ray' or a colocated one.")
        version = self.version
        body = {"model": self._model, "prompt": list(request.prompt_ids), "logprobs": 0, "return_token_ids": True}
        body |= sampling_arguments(request) | _NEUTRAL
        self._running += 1
        try:
            reply = await self.client.call("completions", body)
        except PassingError:
            await self.check()
            raise
        finally:
            self._running -= 1
        (choice,) = reply["choices"]
        ids = choice["token_ids"]
        logprobs = choice["logprobs"]["token_logprobs"]
        if len(ids) != len(logprobs) or choice["finish_reason"] not in ("stop", "length", "abort"):
            raise PassingError(f"{self.client.url} ended a request with {choice['finish_reason']!r}.")
        return Result(ids, logprobs, choice["finish_reason"]).completion(request, version)

    def interrupt(self) -> None:
        if self._aborting is None or self._aborting.done():
            aborting = self.client.call("/abort_requests", {}, CONTROL_SECONDS)
            self._aborting = asyncio.gather(aborting, return_exceptions=True)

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

    def close(self) -> None:
        """The server is not ours to stop."""

    async def load(self, calls: dict[str, Any]) -> None:
        """Posts each body to its path, which gives it new weights. Then it forgets what was computed under the old."""
        async with self._weights:
            for path, body in calls.items():
                await self.client.call(path, body)
        await self.client.call("/abort_requests", {})
        reply = await self.client.call("/reset_prefix_cache?reset_running_requests=true", {})
        if not reply["success"]:
            raise EngineError(f"{self.client.url} kept prefixes that were cached under the old weights.")


def load_outcomes(loads: list[Future[None]], seconds: float) -> list[BaseException | None]:
    """Waits for servers' loads. Returns why each failed, or None."""
    deadline = time.monotonic() + seconds
    outcomes = []
    for load in loads:
        try:
            outcomes.append(load.exception(max(0, deadline - time.monotonic())))
        except CancelledError:
            outcomes.append(EngineError("The broadcast was given up, since a server failed or fell silent."))
        except TimeoutError:
            load.cancel()
            outcomes.append(EngineError(f"A server did not load the weights within {seconds} s."))
    return outcomes
