"""Remembers the ids that the model sampled, by the prompt and the message that they were parsed into.

Tokenising a reply again may give other ids, and the next call would then share nothing with the one before.
"""

import json
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from lightning_rollout.chat.messages import text_of, thinking_of
from lightning_rollout.records import Message

_REMEMBERED_TOKENS = 1 << 24


class History(NamedTuple):
    """The ids behind one reply."""

    token_ids: Sequence[int]  # of a prompt and its reply, without the stop token
    stop_id: int | None
    thinking: str | None


class Histories:
    """A cache of the latest replies' ids, by the rendered prompt and the message. The oldest leave first."""

    def __init__(self) -> None:
        self._recent: OrderedDict[bytes, History] = OrderedDict()
        self._tokens = 0

    def __bool__(self) -> bool:
        return bool(self._recent)

    def add(self, prompt: str, reply: Message, history: History) -> None:
        for key in _keys(prompt, reply):
            if replaced := self._recent.pop(key, None):
                self._tokens -= len(replaced.token_ids)
            self._recent[key] = history
            self._tokens += len(history.token_ids)
        while self._tokens > _REMEMBERED_TOKENS:
            _, oldest = self._recent.popitem(last=False)
            self._tokens -= len(oldest.token_ids)

    def find(self, prompt: str, reply: Message) -> History | None:
        for key in _keys(prompt, reply):
            if key in self._recent:
                return self._recent[key]
        return None


def _keys(prompt: str, reply: Message) -> list[bytes]:
    """Two keys: for the exact reply, and for the reply as a client may return it, trimmed and with other call ids."""
    calls = reply.get("tool_calls", ())
    content = text_of(reply["content"])
    trimmed = [thinking_of(reply).strip(), content.strip(), [call["function"] for call in calls]]
    exact = [*trimmed, content, [call.get("id") for call in calls]]
    start = blake2b(prompt.encode())
    return [blake2b(start.digest() + json.dumps(form, default=repr).encode()).digest() for form in (exact, trimmed)]
