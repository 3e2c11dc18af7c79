"""Sampled ids to a message, with thinking, content and tool calls apart."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from lightning_rollout.chat.formats import THINK_TAGS, Call
from lightning_rollout.chat.messages import THINKING, THINKING_KEYS
from lightning_rollout.chat.parsing import ContentStream, Parts, ReplyParser
from lightning_rollout.chat.template import ChatTemplate
from lightning_rollout.errors import InputError
from lightning_rollout.records import Completion, Schema, Verbatim, derive_seed

_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # as Mistral's templates demand


class Reply(dict[str, Any]):
    """The assistant's message, to append to the chat. Its attributes say how it was sampled."""

    completion: Completion
    text: str  # with its thinking, and without its calls
    is_plain: bool = True  # `text` is just the decoded ids
    thinking: str | None = None  # None if it wrote no place for any
    verbatim: Verbatim | None = None
    malformed: str | None = None  # what is wrong with a tool call that it tried to make
    prompt_gap: Sequence[int] | None = None  # see `RenderedPrompt.gap`


class ReplyReader:
    """Parses sampled ids into a `Reply`.

    It uses the tokenizer's own `response_template` if there is one, and otherwise the chat template's formats.
    """

    def __init__(self, tokenizer: Any, template: ChatTemplate, stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._stop_ids = frozenset(stop_ids)
        traits = template.traits
        self._thinking = traits.thinking
        # Parsers for the chat template's formats, and for the tokenizer's own. The key is whether they look for calls.
        self._ours = {False: ReplyParser.of(traits.thinking), True: ReplyParser.of(traits.thinking, traits.calls)}
        self._own: dict[bool, ReplyParser] = {}
        own = getattr(tokenizer, "response_template", None) or {}
        fields = own.get("fields", {})
        usual_key = "thinking" if traits.thinking_key == "thinking" else THINKING
        own_key = next((key for key in THINKING_KEYS if key in fields), None)
        self._trl_key = own_key or usual_key
        self._trl_parses_thinking = bool(own_key)
        self.has_own_template = bool(own)
        if own:
            fields = fields if own_key else fields | {THINKING: traits.thinking.field}
            without_calls = {name: field for name, field in fields.items() if name != "tool_calls"}
            self._own[False] = ReplyParser(own | {"fields": without_calls})
        # A model that was told of another form writes that.
        if "tool_calls" in fields and (traits.writes_calls or not traits.example_call):
            self._own[True] = ReplyParser(own | {"fields": fields})
        special = {number: one.content for number, one in tokenizer.added_tokens_decoder.items() if one.special}
        self.special_ids = frozenset(special)
        self._markers = {
            parser: frozenset(number for number, token in special.items() if parser.knows(token))
            for parser in (*self._ours.values(), *self._own.values())
        }

    def trl_thinking_key(self, has_tools: bool) -> str | None:
        """The key under which a TRL reward expects the thinking, or None if it expects it within the content.

        TRL parses a reply only if there is a response template or there are tools. Thinking between special tokens is
        set apart in any case, since decoding would drop its markers.
        """
        keeps_tags = self._thinking == THINK_TAGS and not self._markers[self._ours[False]]
        is_parsed = self._trl_parses_thinking if self.has_own_template else has_tools
        return None if keeps_tags and not is_parsed else self._trl_key

    def check_calls(self) -> None:
        """Raises `InputError` if the model's tool calls could not be read."""
        if self._template.traits.calls is None and True not in self._own:
            raise InputError(
                f"{self._template.name} writes tool calls in a form that is not known. "
                "Describe it in the tokenizer's `response_template`."
            )

    def without_stop(self, completion: Completion) -> list[int]:
        ids = completion.token_ids
        return ids[:-1] if ids and ids[-1] in self._stop_ids else ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def hidden_ids(self, ending: str, find_calls: bool) -> frozenset[int]:
        """The special tokens that are neither text nor markup."""
        return self.special_ids - self._markers[self._parser(ending, find_calls)]

    def prefilled(self, ending: str) -> str:
        """The end of a prompt from where it opens the thinking. It is empty if the prompt does not end that way."""
        before = ending.rstrip()
        return ending[len(before) - len(self._thinking.opener) :] if before.endswith(self._thinking.opener) else ""

    def stream(self, ending: str, on_text: Callable[[str], object]) -> ContentStream:
        parser = self._parser(ending, False)
        return parser.stream(self._prefix(parser, ending), on_text)

    def read(
        self,
        completion: Completion,
        ending: str,
        tools: Sequence[Schema] = (),
        find_calls: bool = False,
        seed: int = 0,
        cut_text: str | None = None,
    ) -> Reply:
        """Parses a completion into a message.

        Args:
            completion: What the engine sampled.
            ending: The end of the prompt's text.
            tools: The schemas that the model was offered.
            find_calls: Whether to look for tool calls. A completion that was cut off is never searched.
            seed: Seeds the ids of the calls.
            cut_text: The text up to a stop string, without the `hidden_ids`.
        """
        ids = self.without_stop(completion)
        find_calls = find_calls and completion.finish_reason == "stop"
        parser = self._parser(ending, find_calls)
        plain = self.decode(ids) if cut_text is None else cut_text
        text = plain
        has_markers = not self._markers[parser].isdisjoint(ids)
        if has_markers and cut_text is None:
            hidden = self.hidden_ids(ending, find_calls)
            text = self._tokenizer.decode([one for one in ids if one not in hidden], skip_special_tokens=False)
        try:
            parts = self._parse(parser, text, ending, tools, completion.token_ids[len(ids) :])
        except ValueError as error:
            if find_calls:
                reply = self.read(completion, ending, cut_text=cut_text)
                reply.malformed = str(error)
                return reply
            parts = Parts(plain)  # the tokenizer's own template misses a field that it requires
        reply = Reply(role="assistant", content=parts.content, **parts.others or {})
        reply.completion = completion
        reply.thinking = parts.thinking
        reply.text = plain
        if parts.thinking:
            reply[THINKING] = parts.thinking
        if parts.calls:
            reply["tool_calls"] = _with_ids(parts.calls, seed)
        if parts.calls or has_markers:  # without its markers, the plain text would run thinking and answer together
            reply.text = THINK_TAGS.write(parts.thinking or "") + parts.content
            reply.is_plain = False
        elif parts.thinking is not None and self._thinking == THINK_TAGS:
            reply.verbatim = Verbatim(self.prefilled(ending), plain)
        return reply

    def thinking_in(self, turn: str, ending: str) -> str | None:
        """The thinking in a reply as the chat template wrote it, or None."""
        try:
            return self._parse(self._parser(ending, False), turn, ending, (), []).thinking
        except ValueError:
            return None

    def _parser(self, ending: str, find_calls: bool) -> ReplyParser:
        own = self._own.get(find_calls)
        is_needed = find_calls and self._template.traits.calls is None
        return own if own and (is_needed or own.finds_start_in(ending)) else self._ours[find_calls]

    def _prefix(self, parser: ReplyParser, ending: str) -> str:
        if parser in self._ours.values():
            return self.prefilled(ending)
        return ending if parser.finds_start_in(ending) else ""

    def _parse(self, parser: ReplyParser, text: str, ending: str, tools: Sequence[Schema], stop: list[int]) -> Parts:
        opener = self._thinking.opener
        closer = self._thinking.closer
        if (self.prefilled(ending) or text.lstrip().startswith(opener)) and closer not in text:
            return Parts("", text.strip().removeprefix(opener).strip())  # some response templates see an answer here
        end = ""
        if stop and parser in self._own.values():  # it may close a region with the stop token
            ends = [*self._tokenizer.convert_ids_to_tokens(stop), *self._template.traits.turn_ends]
            end = next((token for token in ends if token and parser.knows(token)), "")
        parts = parser.parse(text + end, self._prefix(parser, ending), tools)
        return parts._replace(content=parts.content.removesuffix(end))


def _with_ids(calls: Sequence[Call], seed: int) -> list[dict[str, Any]]:
    """The calls in OpenAI's shape. Valid ids that the model wrote stay, since the results will quote them."""
    ids = [str(call.get("id")) for call in calls]
    if len(set(ids)) < len(ids) or not all(map(_CALL_ID.fullmatch, ids)):
        ids = [f"{derive_seed(seed, place):014x}"[-9:] for place in range(len(calls))]
    return [
        {"id": identity, "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for identity, call in zip(ids, calls, strict=True)
    ]
