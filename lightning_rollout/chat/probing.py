"""Finds what a chat template can write, and in which form, by having it write made-up chats."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from lightning_rollout.chat.codec import any_of
from lightning_rollout.chat.formats import (
    CALL_FORMATS,
    JSON_IN_TAGS,
    PYTHON_IN_TOKENS,
    THINK_TAGS,
    THINKING_FORMATS,
    CallFormat,
    ThinkingFormat,
    as_json,
)
from lightning_rollout.chat.messages import THINKING, THINKING_KEYS
from lightning_rollout.chat.parsing import ReplyParser
from lightning_rollout.records import Message, Messages

_QUESTION = "ProbeQuestion"
_THOUGHT = "ProbeThought"
_ANSWER = "ProbeAnswer"
_RESULT = "ProbeResult"
_USER: Message = {"role": "user", "content": _QUESTION}
_REPLY: Message = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"argument": {"type": "string", "description": "Any."}}}
_TOOLS = [{"type": "function", "function": {"name": "listed_probe", "description": "Any.", "parameters": _PARAMETERS}}]
_CALL = {"name": "its_name", "arguments": {"argument": "its_value"}}
_TAG = r"(<[^<>\s]+>|\[[A-Z_/]+\])"


@dataclass
class Traits:
    """What a chat template takes and writes."""

    takes_parts: bool = False  # a content must be a list of parts
    thinking: ThinkingFormat = THINK_TAGS
    thinking_key: str | None = None  # None: it reads thinking only as part of the content
    reply_header: str = ""  # between a user's text and the reply
    turn_ends: tuple[str, ...] = ()  # the tokens with which a reply ends
    past_turn_end: str | None = None  # what follows an earlier reply, if none of those does

    lists_tools: bool = False
    writes_calls: bool = False  # or else they go in the content
    calls: CallFormat | None = JSON_IN_TAGS  # None: a form that is not known
    example_call: str | None = None  # for a model that must be told how to call
    takes_results: bool = False  # or else they go in a user's message
    arguments_as_text: bool = False
    takes_several_calls: bool = True
    takes_text_with_calls: bool = True


class Prober:
    """Finds a template's `traits`, by rendering made-up chats and looking for their words in the result.

    Args:
        render: Applies the template, as `render(messages, takes_parts, **options)`.
        source: The template's text.
        added_tokens: The tokenizer's added tokens.
        as_parts: Whether contents are known to be lists of parts.
    """

    def __init__(self, render: Callable[..., str], source: str, added_tokens: Collection[str], as_parts: bool) -> None:
        self._apply = render
        self._source = source
        self._added_tokens = added_tokens
        self._added = any_of(token for token in added_tokens if token.strip())
        self.traits = Traits(takes_parts=as_parts)
        if _QUESTION not in self._render([_USER]):
            self.traits.takes_parts = True
        self._find_thinking()
        self._find_turn_ends()
        self._find_tool_use()

    def shows(self, role: str) -> bool:
        """Whether the template writes out a message of that role."""
        message = {"role": role, "content": _RESULT}
        return _RESULT in self._render([message, _USER] if role == "system" else [_USER, _REPLY, message])

    def _render(self, messages: Messages, **options: Any) -> str:
        """Applies the template. The result is empty if it refuses the chat."""
        options.setdefault("add_generation_prompt", messages[-1]["role"] != "assistant")
        try:
            return self._apply(messages, self.traits.takes_parts, **options)
        except Exception:  # a template can raise anything
            return ""

    def _render_calls(self, *names: str, options: dict[str, Any] | None = None, **fields: str) -> str:
        """Renders a reply that calls these tools, with their results. Returns what follows the question."""
        arguments = as_json(_CALL["arguments"]) if self.traits.arguments_as_text else _CALL["arguments"]
        calls = []
        results = []
        for number, name in enumerate(names):
            identity = f"probe{number:04}"
            calls.append({"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}})
            results.append({"role": "tool", "name": name, "tool_call_id": identity, "content": _RESULT})
        reply = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
        return self._render([_USER, reply, *results], tools=_TOOLS, **options or {}).rpartition(_QUESTION)[2]

    def _find_thinking(self) -> None:
        traits = self.traits
        switched_on = {"enable_thinking": True}
        shown = ""
        for key in THINKING_KEYS:
            thought = {THINKING: "", key: _THOUGHT}  # or later versions of Transformers would copy it there
            shown = self._render([_USER, _REPLY | thought], **switched_on)
            if _THOUGHT in shown + self._render_calls("its_name", options=switched_on, **thought):
                traits.thinking_key = key
                break
        known = next((form for form in THINKING_FORMATS if form.sign in self._source + shown), None)
        tags = re.search(rf"{_TAG}\s*{_THOUGHT}\s*{_TAG}\s*{_ANSWER}", shown)
        traits.thinking = known or (ThinkingFormat(tags[1], tags[2]) if tags else THINK_TAGS)

    def _find_turn_ends(self) -> None:
        traits = self.traits
        parser = ReplyParser.of(self.traits.thinking)
        header = self._render([_USER]).partition(_QUESTION)[2]
        traits.reply_header = header.partition(traits.thinking.opener)[0].partition(traits.thinking.closer)[0]
        ends = []
        for chat in ([_USER, _REPLY], [_USER, _REPLY, _USER]):
            after = self._render(chat).partition(_ANSWER)[2].partition(_QUESTION)[0]
            found = self._added.match(re.sub(rf"\A(?:\s|{traits.thinking.markup or ' '})*", "", after))
            if found and not parser.knows(found[0]):
                ends.append(found[0])
            elif chat[-1] is _USER and self._added.match(after):
                traits.past_turn_end = after
        traits.turn_ends = tuple(dict.fromkeys(ends))

    def _find_tool_use(self) -> None:
        traits = self.traits
        listing = self._render([_USER], tools=_TOOLS)
        traits.lists_tools = "listed_probe" in listing
        for as_text in (False, True):
            traits.arguments_as_text = as_text
            turn = self._render_calls("its_name").partition(_RESULT)[0]
            if any(self._reads(turn, form) for form in CALL_FORMATS):
                break
        else:
            traits.arguments_as_text = False
            if traits.lists_tools and "its_name" in self._render_calls("its_name").partition("its_value")[0]:
                traits.writes_calls = "its_value" in self._render_calls("its_name")
                traits.calls = None
        if traits.writes_calls:
            traits.takes_results = True
            traits.takes_several_calls = "its_value" in self._render_calls("its_name", "other").partition("other")[2]
            thought = {traits.thinking_key: _THOUGHT} if traits.thinking_key else {}
            with_text = self._render_calls("its_name", options=None, content=_ANSWER, **thought)
            traits.takes_text_with_calls = _ANSWER in with_text.partition(_RESULT)[0]
            return
        is_python = traits.lists_tools and "<|tool_call_start|>" in self._added_tokens
        traits.calls = PYTHON_IN_TOKENS if is_python else JSON_IN_TAGS
        traits.takes_results = traits.lists_tools and self.shows("tool")
        if not (is_python or (traits.lists_tools and "<tool_call>" in listing)):
            traits.example_call = '<tool_call>{"name": "its name", "arguments": {...}}</tool_call>'

    def _reads(self, turn: str, form: CallFormat) -> bool:
        """Whether `form` reads the made-up call back from `turn`. If so, it is recorded as the template's form."""
        traits = self.traits
        parser = ReplyParser.of(self.traits.thinking, form)
        later = self._added.finditer(turn, max(0, turn.find("its_value")))
        end = next((found for found in later if not parser.knows(found[0])), None)
        written = turn[: end.start()] if end else turn
        try:
            calls = [{key: call[key] for key in _CALL} for call in parser.parse(written).calls]
        except ValueError:
            return False
        # Some of DeepSeek's templates forget to end the turn of a single call.
        if calls != [_CALL] or not (traits.lists_tools or (end and end[0] in traits.turn_ends)):
            return False
        ends = [token for token in (end[0] if end else None, form.own_end) if token and token in self._added_tokens]
        traits.writes_calls = True
        traits.calls = form
        traits.turn_ends = tuple(dict.fromkeys([*traits.turn_ends, *ends]))
        if not traits.lists_tools:
            traits.example_call = written.removeprefix(traits.reply_header).rpartition(traits.thinking.closer)[2]
        return True
