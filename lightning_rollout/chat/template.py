"""Gives a chat template the messages in the form that it takes."""

import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from lightning_rollout.chat.codec import BREAK, any_of
from lightning_rollout.chat.formats import THINK_TAGS, as_json
from lightning_rollout.chat.messages import THINKING_KEYS, concatenated, parts_of, text_of, thinking_of
from lightning_rollout.chat.probing import Prober
from lightning_rollout.errors import InputError
from lightning_rollout.records import Message, Messages, Schema

_CHATML_HEADER = "<|im_end|><|im_start|>assistant"


class ChatTemplate:
    """Applies a model's chat template, after adapting the messages to what that template can write.

    Args:
        owner: The tokenizer or processor that has the template.
        options: The template's own arguments, such as `enable_thinking`.
        stops: Tokens that end a reply whatever the template says.
    """

    def __init__(self, owner: Any, options: dict[str, Any] | None = None, stops: Iterable[str] = ()) -> None:
        self._owner = owner
        self._options = options or {}
        tokenizer = getattr(owner, "tokenizer", owner)
        self.name = f"The chat template of {tokenizer.name_or_path or 'the tokenizer'}"
        added = tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added}
        reads_images = hasattr(owner, "image_processor")
        prober = Prober(self._apply, str(owner.chat_template), tokens, reads_images)
        self.traits = prober.traits
        self._shows = lru_cache(64)(prober.shows)
        ends = [*stops, *self.traits.turn_ends]
        self.turn_end = any_of([*ends, self.traits.past_turn_end])
        self._special = any_of([*ends, *(token.content for token in added if token.special)])

    def render(self, messages: Messages, tools: Sequence[Schema] = (), finished: bool = False) -> str:
        """The chat as text, up to where the model goes on: in a new turn, or within a last message of its own.

        `messages` must have been through `without_images`. With `finished`, the last message is closed instead.
        A special token that a message spells out gets a BREAK, so that a tool, say, cannot end its own turn.
        """
        if not self._owner.chat_template:
            raise InputError("The prompt is a chat, but the tokenizer has no chat template.")
        prefilled = messages[-1]["role"] == "assistant" and not finished
        options = {"add_generation_prompt": not (prefilled or finished), "continue_final_message": prefilled}
        finished_count = len(messages) - 1 if prefilled else len(messages)
        whole = [self._with_thinking_apart(message) for message in messages[:finished_count]]
        messages = self._escaped([*whole, *messages[finished_count:]])
        tools = self._escaped(list(tools))
        if not self.traits.takes_several_calls:
            messages = self._with_one_call_each(messages)
        messages = self._with_known_roles([self._adapted(message) for message in messages])
        if tools and (self.traits.example_call or not self.traits.lists_tools):
            messages[0] = messages[0] | {"content": concatenated(self._explanation(tools), messages[0]["content"])}
        if tools and self.traits.lists_tools:
            options["tools"] = tools
        try:
            text = self._apply(messages, self.traits.takes_parts, **options)
        except Exception as error:  # a template can raise anything
            raise InputError(f"{self.name} refused the messages: {error}") from error
        return text.replace(ascii(BREAK)[1:-1], BREAK)  # as a template writes it within a Python list

    def is_applied(self, text: str) -> bool:
        """Whether `text` is a whole prompt, in this template or in ChatML."""
        if not text.lstrip().startswith(("<", "[")):
            return False
        headers = ("".join(self.traits.reply_header.split()), _CHATML_HEADER)
        return any(len(header) > 5 and header in "".join(text.split()) for header in headers)

    def _apply(self, messages: Messages, as_parts: bool, **options: Any) -> str:
        if as_parts:
            messages = [message | {"content": parts_of(message["content"])} for message in messages]
        return str(self._owner.apply_chat_template(messages, tokenize=False, **self._options | options))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
        if isinstance(value, list):
            return [self._escaped(one) for one in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(one) for key, one in value.items()}
        return value

    def _with_thinking_apart(self, message: Message) -> Message:
        """Moves thinking that a file or a client left in the content to a field, if the template looks for it there."""
        if message["role"] != "assistant" or not self.traits.thinking_key or thinking_of(message):
            return message
        before, closer, content = text_of(message["content"]).partition("</think>")
        thinking = before.lstrip().removeprefix("<think>")
        was_opened = thinking != before.lstrip() or self.traits.thinking == THINK_TAGS  # perhaps by the prompt
        if not (closer and was_opened) or "<think>" in thinking:
            return message
        return message | {"thinking": thinking.strip(), "content": content.lstrip()}

    def _with_one_call_each(self, messages: Messages) -> Messages:
        """Splits a message with several calls into one for each, and puts each call's result after it."""
        singly: Messages = []
        remaining = iter(messages)
        for message in remaining:
            calls = message.get("tool_calls", ())
            if len(calls) < 2:
                singly.append(message)
                continue
            results = list(islice(remaining, len(calls)))
            if [result["role"] for result in results] != ["tool"] * len(calls):
                raise InputError(f"{self.name} takes one tool call at a time, so each needs a result after it.")
            by_id = {result.get("tool_call_id"): result for result in results if "tool_call_id" in result}
            for call, result in zip(calls, results, strict=True):
                singly += [message | {"tool_calls": [call]}, by_id.get(call.get("id"), result)]
                message = {"role": "assistant", "content": ""}
        return singly

    def _adapted(self, message: Message) -> Message:
        """Puts an assistant's thinking and calls in the fields that the template reads, or else in the content."""
        traits = self.traits
        if message["role"] != "assistant":
            return message
        thinking = thinking_of(message)
        content = message["content"]
        calls = message.get("tool_calls", [])
        message = {key: value for key, value in message.items() if key not in (*THINKING_KEYS, "tool_calls")}
        if calls and traits.thinking_key and not traits.takes_text_with_calls:
            thinking = "\n".join(filter(None, [thinking, text_of(content)]))
            content = ""
        if calls and traits.writes_calls:
            message["tool_calls"] = [_with_text_arguments(call) if traits.arguments_as_text else call for call in calls]
        elif calls:
            assert traits.calls and traits.calls.write
            content = concatenated(content, traits.calls.write([call["function"] for call in calls]))
        if thinking and traits.thinking_key:
            message[traits.thinking_key] = thinking
        elif thinking:
            content = concatenated(traits.thinking.write(thinking), content)
        return message | {"content": content}

    def _with_known_roles(self, messages: Messages) -> Messages:
        """Turns a message whose role the template would drop into a user's.

        It is joined to a user's message beside it, since some templates insist that roles take turns.
        """
        known: Messages = []
        converted = False
        for message in messages:
            role = "system" if message["role"] == "developer" else message["role"]
            content = message["content"]
            last_converted = converted
            converted = True
            if role == "tool" and not self.traits.takes_results:
                message = {"role": "user", "content": concatenated("<tool_response>", content, "</tool_response>")}
            elif role == "system" and not self._shows(role):
                message = {"role": "user", "content": concatenated(content, "\n\n")}
            elif role in ("system", "user", "assistant", "tool") or self._shows(role):
                message = message | {"role": role}
                converted = False
            else:
                raise InputError(f"{self.name} would leave out a message whose role is {role!r}.")
            if (converted or last_converted) and known and known[-1]["role"] == message["role"] == "user":
                message = message | {"content": concatenated(known.pop()["content"], message["content"])}
            known.append(message)
        return known

    def _explanation(self, tools: Sequence[Schema]) -> str:
        how = f"To call one, write {self.traits.example_call}\n\n"
        if self.traits.lists_tools:
            return f"You can call tools. {how}"
        warnings.warn("The chat template knows no tools, so the first message explains them.", stacklevel=1)
        schemas = "\n".join(as_json(tool["function"]) for tool in tools)
        return f"You can call these tools:\n{schemas}\n{how}"


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
