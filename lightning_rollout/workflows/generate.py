"""The function through which a workflow calls the model, and which records its episode."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_rollout.chat.messages import is_chat, read_messages, text_of, thinking_of, with_observation
from lightning_rollout.chat.replies import Reply
from lightning_rollout.errors import (
    ContextFullError,
    EngineError,
    EpisodeOver,
    InputError,
    require_count,
    require_positive,
)
from lightning_rollout.records import Episode, Messages, Schema, Verbatim, derive_seed
from lightning_rollout.workflows.calling import describe
from lightning_rollout.workflows.chat_completer import ChatCompleter, Input, read_input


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


def _schema(tool: Schema | Callable[..., Any]) -> Schema:
    if not isinstance(tool, dict):
        return describe(tool)
    return tool if "function" in tool else {"type": "function", "function": tool}


class Generate:
    """
    Attributes:
        opening: The row's prompt as messages, with the system prompt and images.
        tools: The schemas in the row's `tools`, which a chat is offered unless a call gives others.
        seed: The same for all the episodes of a group, so that they can meet the same task.
        metrics: Numbers to log, as means over episodes.
    """

    def __init__(
        self,
        completer: ChatCompleter,
        opening: Messages,
        tools: Sequence[Schema],
        seed: int,
        sampling_seed: int,
        limits: Limits,
    ) -> None:
        self.completer, self.tools, self.seed, self.limits = completer, tools, seed, limits
        self._open_with(opening)
        self.metrics: dict[str, float] = {}
        self.episode = Episode([], "", messages=[])
        self.engine_failure: EngineError | None = None  # which the workflow cannot hide by catching it
        self.deadline = asyncio.timeout(limits.episode_timeout)
        self._sampling_seed = sampling_seed
        self._verbatim: dict[tuple[str, str], Verbatim] = {}  # by thinking and content
        self._calls = self._running = 0
        self._seconds_left: float | None = None

    @property
    def turns_left(self) -> int:
        return self.limits.max_turns - self._calls

    async def __call__(
        self,
        prompt: Input,
        tools: Sequence[Schema | Callable[..., Any]] | None = None,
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
        stops, prompt = [stop] if isinstance(stop, str) else stop, read_input(prompt)
        if tools is None:
            tools = self.tools if is_chat(prompt) else ()
        schemas = [_schema(tool) for tool in tools]
        try:
            with self._clock_stopped():
                reply = await self.completer.reply(prompt, seed, schemas, max_tokens, stops, on_text)
        except ContextFullError as error:
            episode.cut_short = True
            raise EpisodeOver(str(error)) from error
        except EngineError as error:
            self.engine_failure = error
            raise
        self._record(prompt, schemas, reply)
        return reply

    def observe(self, observation: Any) -> None:
        """Adds what an environment's `reset` returned to the opening."""
        self.episode.observation = observation
        self._open_with(with_observation(self.opening, observation))

    def reward(self, value: float) -> None:
        """For the latest turn. It adds to the episode's reward."""
        if not self.episode.turns:
            raise ValueError("A step's reward needs a turn before it.")
        rewards, turn = self.episode.step_rewards, len(self.episode.turns) - 1
        rewards[turn] = rewards.get(turn, 0.0) + finite_reward(value)

    def _open_with(self, messages: Messages) -> None:
        """The workflow gets a copy, since it may change it."""
        self._opening = read_messages(messages) if messages else []
        self.opening = read_messages(messages) if messages else []

    def _record(self, prompt: Any, tools: list[Schema], reply: Reply) -> None:
        episode, chat = self.episode, prompt if is_chat(prompt) else []
        if episode.turns and (gap := self._gap(reply)):
            episode.gaps[len(episode.turns)] = gap
        episode.turns.append(reply.completion)
        start = len(self._opening)
        if not start or chat[:start] != self._opening:
            # An agent has built a prompt of its own, which ends where the model first spoke.
            start = next((place for place, one in enumerate(chat) if one["role"] == "assistant"), len(chat))
        episode.prompt = prompt if isinstance(prompt, str) else chat[:start] or None
        episode.text, episode.tools, episode.messages = reply.text, tools, [*chat[start:], dict(reply)]
        episode.trl_thinking_key = self.completer.renderer.reader.trl_thinking_key(bool(tools))
        if reply.verbatim:
            self._verbatim[thinking_of(reply), reply["content"]] = reply.verbatim
        episode.verbatim = {
            place: found
            for place, one in enumerate(episode.messages)
            if one["role"] == "assistant" and (found := self._verbatim.get((thinking_of(one), text_of(one["content"]))))
        }

    def _gap(self, reply: Reply) -> Sequence[int]:
        """The ids that the model read between its last reply and this one."""
        last, ids = self.episode.turns[-1], reply.completion.prompt_ids
        sampled = self.completer.renderer.reader.without_stop(last)
        gap, end = reply.prompt_gap, len(last.prompt_ids) + len(sampled)
        if list(ids[:end]) == [*last.prompt_ids, *sampled]:
            gap = ids[end:]
        stop_ids = self.completer.renderer.stop_ids
        ends_twice = gap and gap[0] in stop_ids and len(sampled) < len(last.token_ids)
        return gap[1:] if gap and ends_twice else gap or ()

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
