"""A reference or a teacher on an OpenAI-compatible server."""

import asyncio
from typing import Any

from typing_extensions import override

from lightning_rollout.errors import EngineError, InputError, require_positive
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.services import ReferenceService, RunContext
from lightning_rollout.utils.http_client import HttpClient
from lightning_rollout.utils.retries import with_retries

_PROBE = "The 3 quick foxes weren't jumping over lazy dogs."
_AT_ONCE = 64  # the others wait here, before their time begins to run


class RemoteReference(ReferenceService):
    """An algorithm's `reference` or `teacher` on an OpenAI-compatible server.

    The server must take token ids, and echo their logprobs, as vLLM's and SGLang's do.

    Args:
        url: The server's base URL.
        model: By default, the first that the server lists.
        api_key_env: The environment variable that holds the key.
        timeout: Seconds for one answer, with its retries.

    Example::

        make_algorithm("grpo", beta=0.04, reference=RemoteReference("http://reference:8000"))
    """

    def __init__(
        self, url: str, model: str | None = None, api_key_env: str | None = None, timeout: float = 600.0
    ) -> None:
        require_positive("timeout", timeout)
        self._client = HttpClient(url, api_key_env)
        self._model = model
        self._timeout = timeout

    @override
    def check(self, sampling: Sampling, tokenizer: Any) -> None:
        if sampling.temperature != 1:
            raise InputError("A server gives a prompt's logprobs only at `temperature` 1. Use a local reference.")

    @override
    def start(self, context: RunContext) -> None:
        self._loop = context.loop
        self._slots = asyncio.Semaphore(_AT_ONCE)
        if not self._model:
            self._model = self._loop.submit(with_retries(self._client.first_model)).result()["id"]
        self._check_vocabulary(context.tokenizer)

    @override
    def close(self) -> None:
        self._loop.submit(self._client.close()).result()

    @override
    async def logprobs(self, turn: Completion, sampling: Sampling) -> list[float]:
        if turn.images:
            raise InputError("A reference on a server cannot be sent images.")
        ids = [*turn.prompt_ids, *turn.token_ids]
        choice = await self._echo(ids)
        logprobs = (choice["logprobs"] or {}).get("token_logprobs") or []
        if len(logprobs) != len(ids) + 1:
            raise EngineError(f"{self._client.url} gave {len(logprobs)} logprobs for {len(ids)} tokens and one more.")
        return list(logprobs[len(turn.prompt_ids) : len(ids)])

    def _check_vocabulary(self, tokenizer: Any) -> None:
        """The server must read a sentence, and a few ids from all over the vocabulary, as the same text."""
        size = len(tokenizer.get_vocab())
        spread = range(size // 3, size, size // 7 + 1)
        ids = [*tokenizer.encode(_PROBE, add_special_tokens=False), *spread]
        echoed = self._loop.submit(self._echo(ids, skip_special_tokens=False)).result()["text"]
        if not _without_spaces(echoed).startswith(_without_spaces(tokenizer.decode(ids))):
            raise InputError(
                f"{self._client.url} has another vocabulary than the policy, so it cannot score its tokens."
            )

    async def _echo(self, ids: list[int], **options: Any) -> Any:
        body = {"model": self._model, "prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 1} | options
        try:
            async with self._slots, asyncio.timeout(self._timeout):
                reply = await with_retries(lambda: self._client.call("completions", body))
        except TimeoutError:
            raise EngineError(
                f"The reference {self._client.url} was silent for its `timeout`, {self._timeout} s."
            ) from None
        return reply["choices"][0]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
