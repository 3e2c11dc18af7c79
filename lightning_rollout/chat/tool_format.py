"""How a model is told of tools, and how it calls them."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response

from lightning_rollout.chat.codec import ChatFormat, Codec
from lightning_rollout.chat.images import without_images
from lightning_rollout.errors import InputError
from lightning_rollout.records import Messages

Schema = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


def _format(opening: str, closing: str | None, function: Any, tags: str | None = None) -> dict[str, Any]:
    """One of Transformers' response templates. The arguments are JSON, or else `tags`."""
    calls = {"open_pattern": opening, "repeats": True, "content": "json", "transform": {"function": function}}
    calls |= {"close_pattern": closing} if closing else {}
    calls |= {"content": "xml-inline", "content_args": {"tag_pattern": tags}} if tags else {}
    return {"start_anchor": "\0", "fields": {"content": {"content": "text"}, "tool_calls": calls}}


_NAMED = {"name": "{name}", "arguments": "{content}"}
_JSON_IN_TAGS = _format("<tool_call>", "</tool_call>", "{content}")  # Hermes, Qwen2.5, Qwen3, SmolLM3
_FORMATS = (
    _JSON_IN_TAGS,
    _format(  # Qwen3-Coder, Qwen3.5, Nemotron
        r"<tool_call>\s*<function=(?P<name>[\w.-]+)>",
        "</tool_call>",
        _NAMED,
        r"<parameter=(?P<key>[\w.-]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    _format(  # GLM
        r"<tool_call>(?P<name>[\w.-]+)",
        "</tool_call>",
        _NAMED,
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    _format(r"\[TOOL_CALLS\](?P<name>[\w.-]+)(\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", _NAMED),  # Mistral
    _format(r"\[TOOL_CALLS\]", None, "{content}"),  # Mistral's earlier list of calls
    _format(r'\{\s*"name"\s*:\s*"(?P<name>[\w.-]+)"\s*,\s*"parameters"\s*:', r"\}\s*\Z", _NAMED),  # Llama 3
)
_EXPLANATION = (
    "You can call these tools:\n{schemas}\n"
    'To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>\n\n'
)
_PROBE_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}}
_PROBE_TOOL = {"name": "described_probe", "description": "A probe.", "parameters": _PROBE_PARAMETERS}
_PROBE_CALL = {"name": "called_probe", "arguments": {"word": "probed"}}


class ToolFormat:
    """Found by having the chat template write a call, and seeing which format reads it back."""

    def __init__(self, codec: Codec, form: ChatFormat) -> None:
        tools = [{"type": "function", "function": _PROBE_TOOL}]
        call = {"id": "a1b2c3d4e", "type": "function", "function": _PROBE_CALL}
        chat: Messages = [{"role": "user", "content": "Begin."}, {"role": "assistant", "tool_calls": [call]}]
        chat, _ = without_images(chat, bool(codec.vision))
        self.native = "described_probe" in codec.render(chat[:1], form, tools=tools)
        self._template = getattr(codec.tokenizer, "response_template", None)
        if not self.native:
            self._template = _JSON_IN_TAGS
            warnings.warn("The chat template knows no tools, so the first message explains them.", stacklevel=1)
        elif "tool_calls" not in (self._template or {}).get("fields", ()):
            text = codec.render(chat, form, tools=tools, continue_final_message=False).rpartition("Begin.")[2]
            written = next((turn for turn in codec.end_of_turn.split(text) if "called_probe" in turn), "")
            self._template = next((one for one in _FORMATS if _reads_probe(written, one)), None)
        if self._template is None:
            raise InputError(
                "The chat template writes tool calls in a form that is not known. "
                "Describe it in the tokenizer's `response_template`."
            )

    def for_template(self, messages: Messages, tools: Sequence[Schema]) -> tuple[Messages, dict[str, Any]]:
        """The messages, and the template's other arguments."""
        if self.native:
            return messages, {"tools": list(tools)} if tools else {}
        plain: Messages = []
        for message in messages:
            if message["role"] == "tool":
                message = {"role": "user", "content": _around(message, "<tool_response>", "</tool_response>")}
            elif calls := message.get("tool_calls"):
                written = "".join(f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls)
                message = {"role": "assistant", "content": _around(message, "", written)}
            if plain and plain[-1]["role"] == message["role"] == "user":  # some templates insist on turns
                message = message | {"content": plain.pop()["content"] + message["content"]}
            plain.append(message)
        if tools:
            explanation = _EXPLANATION.format(schemas="\n".join(_json(tool["function"]) for tool in tools))
            plain[0] = plain[0] | {"content": _around(plain[0], explanation, "")}
        return plain, {}

    def parse(self, text: str, prompt: str, tools: Sequence[Schema]) -> dict[str, Any]:
        """`tool_calls` lists a name and arguments for each call. Raises ValueError for one that is malformed."""
        return _parse(text, self._template, prompt if self._template not in _FORMATS else "", tools)


def _parse(text: str, template: Any, prompt: str, tools: Sequence[Schema]) -> dict[str, Any]:
    try:
        message = dict(parse_response(text, template, prefix=prompt, tools=list(tools)))
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [call for one in functions for call in (one if isinstance(one, list) else [one])]
    for call in calls:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            raise ValueError('A call needs a "name".')
        if not isinstance(call.setdefault("arguments", {}), dict):
            raise ValueError('A call\'s "arguments" must be an object.')
    return message | {"tool_calls": [{"name": call["name"], "arguments": call["arguments"]} for call in calls]}


def _reads_probe(text: str, template: Any) -> bool:
    try:
        return bool(_parse(text, template, "", ())["tool_calls"] == [_PROBE_CALL])
    except ValueError:
        return False


def _around(message: dict[str, Any], before: str, after: str) -> Any:
    if isinstance(content := message["content"], str):
        return before + content + after
    return [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
