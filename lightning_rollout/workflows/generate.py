"""The function through which a workflow calls the model, and which records its episode."""

import asyncio
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_rollout.chat.dialogue import is_chat
from lightning_rollout.chat.tool_format import Schema
from lightning_rollout.errors import (
    ContextFullError,
    EngineError,
    EpisodeOver,
    InputError,
    require_count,
    require_positive,
)
from lightning_rollout.records import Episode, Messages, derive_seed
from lightning_rollout.workflows.calling import describe
from lightning_rollout.workflows.speaker import Input, Reply, Speaker


@dataclass(frozen=True)
class Limits:
    max_turns: int
    max_context_length: int | None
    tool_timeout: float | None
    episode_timeout: float | None
    max_failure_ratio: float = 0.5

    def __post_init__(self) -> None:
        require_count("max_turns", self.max_turns)
        if self.max_context_length is not None:
            require_count("max_context_length", self.max_context_length)
        require_positive("tool_timeout", self.tool_timeout)
        require_positive("episode_timeout", self.episode_timeout)
        if not (isinstance(self.max_failure_ratio, int | float) and 0 <= self.max_failure_ratio <= 1):
            raise InputError(f"`max_failure_ratio` must be from 0 to 1, not {self.max_failure_ratio!r}.")


def finite_reward(value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"A workflow's reward must be a finite number or None, not {value!r:.80}.")
    return float(value)


class Generate:
    """
    Attributes:
        opening: The row's prompt as messages, with the system prompt and images.
        seed: The same for all the episodes of a group, so that they can meet the same task.
        metrics: Numbers to log, as means over episodes.
    """

    def __init__(self, speaker: Speaker, opening: Messages, seed: int, sampling_seed: int, limits: Limits) -> None:
        self.speaker, self.opening, self.seed, self.limits = speaker, opening, seed, limits
        self.metrics: dict[str, float] = {}
        self.episode = Episode([], "", messages=[])
        self.engine_failure: EngineError | None = None  # which the workflow cannot hide by catching it
        self.deadline = asyncio.timeout(limits.episode_timeout)
        self._opening_length, self._sampling_seed = len(opening), sampling_seed
        self._calls = self._running = 0
        self._seconds_left: float | None = None

    @property
    def turns_left(self) -> int:
        return self.limits.max_turns - self._calls

    async def __call__(
        self,
        prompt: Input,
        tools: Sequence[Schema | Callable[..., Any]] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        """`prompt` is a chat, or text or token ids to continue. Raises `EpisodeOver` at a limit."""
        episode = self.episode
        if self.turns_left < 1:
            episode.cut_short = True
            raise EpisodeOver(f"The episode has used its {self.limits.max_turns} turns.")
        seed, self._calls = derive_seed(self._sampling_seed, self._calls), self._calls + 1
        schemas = [tool if isinstance(tool, dict) else describe(tool) for tool in tools]
        stops, prompt = [stop] if isinstance(stop, str) else stop, copy.copy(prompt)
        try:
            with self._clock_stopped():
                reply = await self.speaker.reply(prompt, seed, schemas, max_tokens, stops, on_text)
        except ContextFullError as error:
            episode.cut_short = True
            raise EpisodeOver(str(error)) from error
        except EngineError as error:
            self.engine_failure = error
            raise
        episode.turns.append(reply.completion)
        chat: Any = prompt if is_chat(prompt) else []
        # An agent may have built a prompt of its own, which then ends where the model first spoke.
        first_reply = next((place for place, one in enumerate(chat) if one["role"] == "assistant"), len(chat))
        start = self._opening_length if chat[: self._opening_length] == self.opening and self.opening else first_reply
        episode.text, episode.messages = reply["content"], [dict(message) for message in (*chat[start:], reply)]
        return reply

    def reward(self, value: float) -> None:
        """For the latest turn. It adds to the episode's reward."""
        if not self.episode.turns:
            raise ValueError("A step's reward needs a turn before it.")
        rewards, turn = self.episode.step_rewards, len(self.episode.turns) - 1
        rewards[turn] = rewards.get(turn, 0.0) + finite_reward(value)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """How long the engines take is not the episode's doing."""
        now, when = asyncio.get_running_loop().time, self.deadline.when()
        if not self._running and when is not None:
            self._seconds_left = when - now()
            self._reschedule(None)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running and self._seconds_left is not None:
                self._reschedule(now() + self._seconds_left)

    def _reschedule(self, when: float | None) -> None:
        try:
            self.deadline.reschedule(when)
        except RuntimeError:  # a call that outlived its episode
            self._seconds_left = None
