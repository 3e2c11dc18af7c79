"""Takes a reply's text apart into thinking, content and tool calls, with Transformers' response parser."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from lightning_rollout.chat.formats import Call, CallFormat, ThinkingFormat, read_calls
from lightning_rollout.chat.messages import THINKING, THINKING_KEYS, plain_data, read_literal
from lightning_rollout.records import Schema

_MARKUP = "markup"


class Parts(NamedTuple):
    """A reply, taken apart."""

    content: str
    thinking: str | None = None  # None if the reply has no place for it, not even an empty one
    calls: Sequence[Call] = ()
    others: dict[str, Any] | None = None  # further fields of a tokenizer's own response template


class ReplyParser:
    """Parses replies by one response template.

    Args:
        template: A response template of Transformers.
        calls: The format that its `tool_calls` field came from, unless the template is the tokenizer's own.
    """

    def __init__(self, template: dict[str, Any], calls: CallFormat | None = None) -> None:
        self._template = load_response_template(template)
        self._calls = calls
        patterns = _strings([template["fields"], calls.tokens if calls else ()])
        self._markup = re.sub(r"\\(.)", r"\1", "\n".join(patterns))  # unescaped, so that tokens can be found in it
        # Most replies hold no markup, and a search for the openers is several times quicker than a parse.
        self._openers = [field.open_re for field in self._template.fields.values() if field.open_re]
        self._is_ours = template.get("start_anchor") == "\0"

    @classmethod
    def of(cls, thinking: ThinkingFormat, calls: CallFormat | None = None) -> "ReplyParser":
        """A parser for these formats."""
        fields = {"content": {"content_args": {"strip": False}}, THINKING: thinking.field}
        if markup := "|".join(filter(None, (thinking.markup, calls.markup if calls else ""))):
            fields[_MARKUP] = {"open_pattern": markup, "close_pattern": ""}
        if calls:
            fields["tool_calls"] = calls.field
        return cls({"start_anchor": "\0", "fields": fields}, calls)

    def knows(self, token: str) -> bool:
        """Whether that token is part of the markup."""
        return token in self._markup

    def finds_start_in(self, prompt: str) -> bool:
        return bool(self._template.start_anchor_re.search(prompt))

    def parse(self, text: str, prefix: str = "", tools: Sequence[Schema] = ()) -> Parts:
        """Takes `text` apart. `prefix` is the end of the prompt. Raises ValueError for a call that is malformed."""
        if self._is_ours and not any(opener.search(prefix + text) for opener in self._openers):
            return Parts(text)
        try:
            parser = ResponseParser(self._template, prefix, tools=list(tools))
            events = parser.feed(text)
            message, last_events = parser.finalize()
            # The parser's own message has only the last of a field's regions, such as the space between two calls.
            regions = [(one["field"], one["value"]) for one in events + last_events if one["type"] == "region_close"]
            calls = [call for field, value in regions if field == "tool_calls" for call in self._read(value, tools)]
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError(str(error)) from error
        thoughts = [str(value) for field, value in regions if field in THINKING_KEYS]
        read = ("role", "content", "tool_calls", _MARKUP, *THINKING_KEYS)
        others = {field: value for field, value in message.items() if field not in read}
        return Parts(_content(regions), "\n".join(filter(None, thoughts)) if thoughts else None, calls, others)

    def stream(self, prefix: str, on_text: Callable[[str], object]) -> "ContentStream":
        content = self._template.fields.get("content")
        strips = content is None or content.content_args.get("strip", True)
        return ContentStream(ResponseParser(self._template, prefix), strips, on_text)

    def _read(self, value: Any, tools: Sequence[Schema]) -> list[Call]:
        calls = (self._calls.read if self._calls else read_calls)(value)
        for call in calls:
            if self._calls and self._calls.untyped:
                _cast(call, tools)
            # NaN, a set or half a character would fail later, in a template or in a client.
            call["arguments"] = plain_data(json.loads(json.dumps(call["arguments"], allow_nan=False)))
            call["name"] = plain_data(call["name"]).strip()
            if not call["name"]:
                raise ValueError("A call needs a name.")
        return calls


class ContentStream:
    """Passes on a reply's content while it is sampled, as far as it is sure to begin the parsed content."""

    def __init__(self, parser: ResponseParser, strips: bool, on_text: Callable[[str], object]) -> None:
        self._parser = parser
        self._strips = strips
        self._on_text = on_text
        self._holds_all = False
        self._after_markup = bool(parser.initial_events)
        self._held = ""
        self._shown = 0

    def add(self, text: str) -> None:
        try:
            events = [] if self._holds_all else self._parser.feed(text)
        except ValueError:  # in another field of a tokenizer's own template
            events = []
            self._holds_all = True
        for event in events:
            if event["field"] != "content":
                self._after_markup = True
            if event["field"] != "content" or event["type"] == "region_close":
                # How later content joins what was shown is known only once the whole reply is parsed.
                if self._shown:
                    self._holds_all = True
            elif event["type"] == "region_chunk" and not self._holds_all:
                self._held += event["text"]
                if not self._shown and (self._after_markup or self._strips):
                    self._held = self._held.lstrip()
                sure = self._held.rstrip()
                self._held = self._held[len(sure) :]
                self._show(sure)

    def finish(self, content: str) -> None:
        """Passes on the rest of the parsed content."""
        self._show(content[self._shown :])

    def _show(self, text: str) -> None:
        if text:
            self._shown += len(text)
            self._on_text(text)


def _content(regions: list[tuple[str, Any]]) -> str:
    """Joins the regions of content, without the white space that stands beside markup."""
    pieces = []
    for place, (field, value) in enumerate(regions):
        if field == "content":
            text = str(value).lstrip() if place else str(value)
            pieces.append(text.rstrip() if place < len(regions) - 1 else text)
    return "\n".join(filter(None, pieces))


def _cast(call: Call, tools: Sequence[Schema]) -> None:
    """Reads each argument that is still text as a literal, unless the tool's schema allows text there.

    Transformers casts only JSON of a declared type, but some templates write Python, and some tools declare no type.
    """
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == call["name"])
    function: dict[str, Any] = next(functions, {})
    properties = (function.get("parameters") or {}).get("properties")
    if not isinstance(properties, dict):
        return
    for key, schema in properties.items():
        value = call["arguments"].get(key)
        if isinstance(value, str) and not _may_be_text(schema):
            call["arguments"][key] = read_literal(value)


def _may_be_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    choices = [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]
    is_named = any(isinstance(one, str) for one in schema.get("enum") or ())
    return is_named or "string" in str(schema.get("type")) or any(map(_may_be_text, choices))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for one in value.values() if isinstance(value, dict) else value:
            yield from _strings(one)
