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
    require_optional_count,
    require_positive,
)
from lightning_rollout.records import Episode, Messages, Schema, Verbatim, derive_seed
from lightning_rollout.workflows.calling import describe
from lightning_rollout.workflows.chat_completer import ChatCompleter, Input, read_input


@dataclass(frozen=True)
class Limits:
    """The limits on an episode, under the names of `RolloutCallback`'s arguments. Times are in seconds."""

    max_turns: int
    max_context_length: int | None
    tool_timeout: float | None
    episode_timeout: float | None
    max_failure_ratio: float = 0.5

    def __post_init__(self) -> None:
        require_count("max_turns", self.max_turns)
        require_optional_count("max_context_length", self.max_context_length)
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
    """The `generate` that a workflow is given: it calls the model, and records each call as a turn of the episode.

    Attributes:
        opening: The row's prompt as messages, with the system prompt and images.
        tools: The schemas in the row's `tools`, which a chat is offered unless a call gives others.
        seed: The same for all the episodes of a group, so that they can meet the same task.
        metrics: Numbers to log, as means over episodes.

    Example::

        async def answer_and_check(row, generate):
            messages = list(generate.opening)
            messages.append(await generate(messages))
            messages.append({"role": "user", "content": "Check that, and give only the number."})
            reply = await generate(messages)
            return float(reply["content"].strip() == row["answer"])

        rollout = RolloutCallback(workflow=answer_and_check)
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
        self.completer = completer
        self.tools = tools
        self.seed = seed
        self.limits = limits
        self._open_with(opening)
        self.metrics: dict[str, float] = {}
        self.episode = Episode([], "", messages=[])
        self.engine_failure: EngineError | None = None  # kept, so that it stops the run even if the workflow catches it
        self.deadline = asyncio.timeout(limits.episode_timeout)
        self._sampling_seed = sampling_seed
        self._verbatim: dict[tuple[str, str], Verbatim] = {}  # by thinking and content
        self._calls = 0
        self._running = 0  # calls that are waiting for an engine
        self._seconds_left: float | None = None  # of `episode_timeout`, when the clock was last stopped

    @property
    def turns_left(self) -> int:
        """How many more calls the episode may make."""
        return self.limits.max_turns - self._calls

    async def __call__(
        self,
        prompt: Input,
        tools: Sequence[Schema | Callable[..., Any]] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        on_text: Callable[[str], object] | None = None,
    ) -> Reply:
        """Calls the model once, and returns the assistant's message.

        Args:
            prompt: A chat, or text or token ids to continue.
            tools: Schemas or functions to offer. By default, a chat is offered the row's.
            max_tokens: A limit for this call, if it is below `max_completion_length`.
            stop: Strings that end the reply, and are left out of it.
            on_text: Gets the content piece by piece, as it is sampled.

        Raises:
            EpisodeOver: The episode has used up its turns or its context.
        """
        episode = self.episode
        if self.turns_left < 1:
            episode.cut_short = True
            raise EpisodeOver(f"The episode has used its {self.limits.max_turns} turns.")
        seed = derive_seed(self._sampling_seed, self._calls)
        self._calls += 1
        stops = [stop] if isinstance(stop, str) else stop
        prompt = read_input(prompt)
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
        """Gives a reward for the latest turn. It adds to what the workflow returns."""
        if not self.episode.turns:
            raise ValueError("A step's reward needs a turn before it.")
        rewards = self.episode.step_rewards
        turn = len(self.episode.turns) - 1
        rewards[turn] = rewards.get(turn, 0.0) + finite_reward(value)

    def _open_with(self, messages: Messages) -> None:
        """Keeps two copies of the opening, since the workflow may change the public one."""
        self._opening = read_messages(messages) if messages else []
        self.opening = read_messages(messages) if messages else []

    def _record(self, prompt: Any, tools: list[Schema], reply: Reply) -> None:
        """Adds a turn to the episode. The episode's messages become those of this call."""
        episode = self.episode
        if episode.turns:
            gap = self._gap(reply)
            if gap:
                episode.gaps[len(episode.turns)] = gap
        episode.turns.append(reply.completion)

        chat = prompt if is_chat(prompt) else []
        start = self._prompt_length(chat)
        if isinstance(prompt, str):
            episode.prompt = prompt
        else:
            episode.prompt = chat[:start] or None
        episode.messages = [*chat[start:], dict(reply)]
        episode.text = reply.text
        episode.tools = tools
        episode.trl_thinking_key = self.completer.renderer.reader.trl_thinking_key(bool(tools))

        if reply.verbatim:
            self._verbatim[thinking_of(reply), reply["content"]] = reply.verbatim
        episode.verbatim = {}
        for place, message in enumerate(episode.messages):
            if message["role"] == "assistant":
                verbatim = self._verbatim.get((thinking_of(message), text_of(message["content"])))
                if verbatim:
                    episode.verbatim[place] = verbatim

    def _prompt_length(self, chat: Messages) -> int:
        """How many of the chat's messages the rewards see as its prompt."""
        if self._opening and chat[: len(self._opening)] == self._opening:
            return len(self._opening)
        # An agent has built a prompt of its own, which ends where the model first spoke.
        for place, message in enumerate(chat):
            if message["role"] == "assistant":
                return place
        return len(chat)

    def _gap(self, reply: Reply) -> Sequence[int]:
        """The ids that the model read between its last reply and this one."""
        renderer = self.completer.renderer
        last_turn = self.episode.turns[-1]
        sampled = renderer.reader.without_stop(last_turn)
        history = [*last_turn.prompt_ids, *sampled]
        prompt_ids = reply.completion.prompt_ids
        continues_history = list(prompt_ids[: len(history)]) == history
        gap = prompt_ids[len(history) :] if continues_history else reply.prompt_gap
        if not gap:
            return ()
        sampled_a_stop = len(sampled) < len(last_turn.token_ids)
        if sampled_a_stop and gap[0] in renderer.stop_ids:
            return gap[1:]  # the last turn already holds the token that ends it
        return gap

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """Pauses `episode_timeout` while any call waits for an engine, since that time is not the workflow's."""
        now = asyncio.get_running_loop().time
        when = self.deadline.when()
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
