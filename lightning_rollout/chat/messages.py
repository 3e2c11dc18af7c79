"""The one reading of messages and tool schemas, whether a file, a data set, a workflow or a request gave them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from lightning_rollout.errors import InputError
from lightning_rollout.records import Message, Messages, Schema

THINKING = "reasoning_content"  # the key under which a reply has its thinking
THINKING_KEYS = ("thinking", THINKING, "reasoning")
MAX_DEPTH = 64

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES = _SHAREGPT_ROLES | {role: role for role in ("system", "user", "assistant", "tool")}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
_MAY_BE_NULL = ("default", "const")  # in a JSON schema


def read_prompt(value: Any, column: str) -> str | Messages:
    """Reads a row's prompt as text or as a chat. A table's cell may hold a chat as JSON, or as Python prints it."""
    if value is None or (isinstance(value, str) and not value.strip()):
        raise _not_messages(value, repr(column))
    if not isinstance(value, str):
        return read_messages(value)
    if not _CHAT_AS_TEXT.match(value):
        return str(plain_data(value))
    chat = read_literal(value)
    if isinstance(chat, str):
        raise InputError(f"{column!r} begins like a list of messages, and is neither JSON nor Python: {value!r:.80}.")
    return read_messages(chat)


def read_messages(value: Any) -> Messages:
    """A copy in which each message has a role and a content, and each call's arguments are an object."""
    chat = plain_data(value)
    if isinstance(chat, dict) and all(isinstance(column, list) for column in chat.values()):
        # A `datasets.Sequence` of messages is stored as a list for each key.
        chat = [dict(zip(chat, values, strict=False)) for values in zip(*chat.values(), strict=False)]
    if not (isinstance(chat, list) and chat and all(isinstance(message, dict) for message in chat)):
        raise _not_messages(value)
    # Arrow fills each object with nulls for its siblings' keys, at every depth. A user's null `tool_calls` shows that.
    if any(_role(message) == "user" and message.get("tool_calls", ()) is None for message in chat):
        chat = _without_nulls(chat)
    return [_read_message(message) for message in chat]


def read_tools(value: Any) -> list[Schema]:
    """The schemas in a row's `tools`. There are none if that column holds something else, such as names."""
    entries = plain_data(read_literal(value) if isinstance(value, str) else value)
    if not isinstance(entries, list):
        return []
    schemas = []
    for entry in entries:
        entry = plain_data(read_literal(entry)) if isinstance(entry, str) else entry
        if not isinstance(entry, dict):
            return []
        if _without_nulls(entry, keep=_MAY_BE_NULL) != entry:
            entry = _without_nulls(entry)
        function = entry.get("function", entry)
        if not (isinstance(function, dict) and "name" in function and function.keys() & {"parameters", "description"}):
            return []
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _read_object(function["parameters"], "A tool's `parameters`")
        function.pop("type", None)
        schemas.append({"type": "function", "function": function})
    return schemas


def read_literal(text: str) -> Any:
    """The value that JSON or Python's `repr` wrote, or else the text."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def plain_data(value: Any, depth: int = 0) -> Any:
    """A copy with lists in place of arrays. Refuses what no template or tokenizer could take."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise InputError(f"The text holds {half}, which is half of a character, such as a cut emoji.") from None
        return value
    if depth > MAX_DEPTH:
        raise InputError(f"A message or a schema is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(one, depth + 1) for key, one in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain_data(one, depth + 1) for one in value] if isinstance(value, list | tuple) else value


def is_chat(prompt: Any) -> bool:
    return bool(prompt) and isinstance(prompt[0], Mapping)


def text_of(content: Any) -> str:
    """The text of a message's content, without its images."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def parts_of(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def thinking_of(message: Message) -> str:
    return next((message[key] for key in THINKING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def concatenated(*contents: Any) -> Any:
    """Joins the contents of messages: into text if all are text, and otherwise into a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    return [part for content in contents if content for part in parts_of(content)]


def continued(prefill: Message, reply: Message) -> Message:
    """The one message that a prompt began and the model finished."""
    content = reply["content"]
    if thinking := thinking_of(reply):  # which the prefill may have opened
        opener = "" if "<think>" in text_of(prefill["content"]) else "<think>"
        content = f"{opener}{thinking}</think>{content}"
    calls = {"tool_calls": reply["tool_calls"]} if "tool_calls" in reply else {}
    return prefill | calls | {"content": concatenated(prefill["content"], content)}


def with_observation(messages: Messages, observation: Any) -> Messages:
    """The messages with what an environment's `reset` returned added at their end."""
    if observation is None:
        return messages
    if not messages or messages[-1]["role"] == "system":
        return [*messages, {"role": "user", "content": observation}]
    return [*messages[:-1], messages[-1] | {"content": concatenated(messages[-1]["content"], observation)}]


def _read_message(stored: Message) -> Message:
    message = {key: value for key, value in stored.items() if value is not None}
    message["role"] = _role(message)
    message.pop("from", None)
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    if message["role"] == "function_call":  # ShareGPT's
        message = {"role": "assistant", "tool_calls": message.get("content")}
    if calls := message.pop("tool_calls", None):
        calls = plain_data(read_literal(calls)) if isinstance(calls, str) else calls
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if message["role"] == "assistant":
        message.setdefault("content", "")
    content = message.get("content")
    if message["role"] == "tool" and isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
        message["content"] = content
    if not (isinstance(message["role"], str) and isinstance(content, str | list)):
        raise _not_messages([stored])
    if isinstance(content, list):
        message["content"] = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        message["content"] = _without_nulls(message["content"])
    return message


def _role(message: Message) -> Any:
    role = message.get("role") or message.get("from")
    return _ROLES.get(role.strip().lower(), role) if isinstance(role, str) else None


def _read_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"A tool call needs a 'name', and this is {call!r:.80}.")
    arguments = _read_object(function.get("arguments") or {}, "A tool call's `arguments`")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_object(value: Any, name: str) -> dict[str, Any]:
    found = plain_data(read_literal(value)) if isinstance(value, str) else value
    if not isinstance(found, dict):
        raise InputError(f"{name} must be a JSON object, nested at most {MAX_DEPTH} deep, not {value!r:.80}.")
    return found


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(one, keep) for key, one in value.items() if one is not None or key in keep}
    return [_without_nulls(one, keep) for one in value] if isinstance(value, list) else value


def _not_messages(value: Any, name: str = "A prompt") -> InputError:
    return InputError(f"{name} must be text, or a list of messages with a 'role' and a 'content', not {value!r:.80}.")
