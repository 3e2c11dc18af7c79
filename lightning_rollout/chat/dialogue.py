"""Turns a growing chat into token ids, in which the model's own turns keep the ids that it sampled.

Tokenising a reply again may give other ids, and the next call would then share nothing with the one before.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any

from lightning_rollout.chat.codec import BREAK, ChatFormat, Codec
from lightning_rollout.chat.images import without_images
from lightning_rollout.chat.tool_format import Schema, ToolFormat
from lightning_rollout.errors import ContextFullError
from lightning_rollout.records import Completion, Images

_REMEMBERED_TOKENS = 1 << 24
_MOST_CHARACTERS_A_TOKEN = 32


@dataclass(frozen=True)
class Opening:
    """A chat, up to where the model goes on."""

    text: str
    token_ids: Sequence[int]
    images: Images | None


class Histories:
    """The ids of recent calls, each with its reply, by their text."""

    def __init__(self) -> None:
        self._ids: OrderedDict[bytes, Sequence[int]] = OrderedDict()
        self._tokens = 0

    def add(self, prompt: str, reply: str, ids: Sequence[int]) -> None:
        for key in self._keys(prompt, reply):
            self._tokens += len(ids) - len(self._ids.pop(key, ()))
            self._ids[key] = ids
        while self._tokens > _REMEMBERED_TOKENS:
            self._tokens -= len(self._ids.popitem(last=False)[1])

    def find(self, prompt: str, reply: str) -> Sequence[int] | None:
        return next(filter(None, map(self._ids.get, self._keys(prompt, reply))), None)

    def _keys(self, prompt: str, reply: str) -> list[bytes]:
        """Also without white space, which a template may trim, or set otherwise in a tool call."""
        reply = reply.replace(BREAK, "")
        return [blake2b(f"{prompt}\0{form}".encode()).digest() for form in (reply, "\0" + "".join(reply.split()))]


def is_chat(prompt: Any) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)


def _within(text: str, context_length: int) -> str:
    """Refuses at once what would take seconds to tokenise, only to be too long."""
    if len(text) > _MOST_CHARACTERS_A_TOKEN * context_length:
        raise ContextFullError(f"The prompt has {len(text)} characters", context_length)
    return text


class Dialogue:
    def __init__(self, codec: Codec, form: ChatFormat) -> None:
        self.codec, self.form = codec, form

    @cached_property
    def tool_format(self) -> ToolFormat:
        return ToolFormat(self.codec, self.form)

    def open(
        self, prompt: Any, tools: Sequence[Schema], histories: Histories, context_length: int = 1 << 30
    ) -> Opening:
        """`prompt` is a chat, text or token ids."""
        codec, options = self.codec, dict[str, Any]()
        if isinstance(prompt, str):
            return Opening(prompt, *codec.expand(codec.encode_text(_within(prompt, context_length))))
        if not is_chat(prompt):
            return Opening("", *codec.expand(prompt))
        messages, files = without_images(prompt, bool(codec.vision))
        messages = self._as_plain_text(messages)
        if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            messages, options = self.tool_format.for_template(messages, tools)
        text = _within(codec.render(messages, self.form, **options), context_length)
        history, rest = array("i"), text
        replies = [place for place, message in enumerate(messages[:-1]) if place and message["role"] == "assistant"]
        if replies:
            before = codec.render(messages[: replies[-1]], self.form, **options)
            # Otherwise the template has rewritten an earlier turn, and the model must see what it wrote.
            end = codec.end_of_turn.search(text, len(before)) if text.startswith(before) else None
            if end and (found := histories.find(before, text[len(before) : end.start()])):
                history, rest = array("i", found), text[end.start() :]
        return Opening(text, *codec.expand(history + codec.encode_rendered(rest), files))

    def remember(self, opening: Opening, completion: Completion, histories: Histories) -> None:
        compact_ids = opening.images.compact_ids if opening.images else opening.token_ids
        ids = array("i", compact_ids) + array("i", self.codec.without_stop(completion))
        histories.add(opening.text, self.codec.decode(completion, skip_special_tokens=False), ids)

    def _as_plain_text(self, value: Any) -> Any:
        """All the text in it: content, reasoning and the arguments of calls."""
        if isinstance(value, dict):
            return {key: self._as_plain_text(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_plain_text(one) for one in value]
        return self.codec.as_plain_text(value) if isinstance(value, str) else value
