"""The forms in which models write thinking and tool calls, as fields of Transformers' response templates."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_rollout.chat.messages import read_literal, text_of
from lightning_rollout.records import Message

Call = dict[str, Any]  # {"name", "arguments"}, and an "id" if the model wrote one
_NAME = r"(?P<name>[\w.:/-]+)"
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_PYTHON_STRING = rf"{_JSON_STRING}|'(?:[^'\\]|\\.)*+'"
_GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class ThinkingFormat:
    """How a model marks its thinking."""

    opener: str
    closer: str
    sign: str = ""  # by which a chat template shows that it has this form
    markup: str = ""  # a pattern for what frames the other parts of a reply, and says nothing

    @property
    def field(self) -> dict[str, Any]:
        opener = re.escape(self.opener)
        closer = re.escape(self.closer)
        if not self.markup:  # it may be ordinary text, which an answer can mention
            opener = rf"\A\s*{opener}|(?<=\n){opener}(?=(?:(?!{opener}).)*?{closer})"
        return {"open_pattern": opener, "close_pattern": closer}

    def write(self, thinking: str) -> str:
        return f"{self.opener}\n{thinking}\n{self.closer}\n\n" if thinking else ""


THINK_TAGS = ThinkingFormat("<think>", "</think>")
THINKING_FORMATS = (
    ThinkingFormat("[THINK]", "[/THINK]", "[THINK]"),  # Mistral
    ThinkingFormat("<|channel>thought", "<channel|>", "<channel|>"),  # Gemma 4
    ThinkingFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>",
        r"<\|start\|>assistant|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>|<\|end\|>",
    ),
    ThinkingFormat(  # Muse
        "to=self<|message|>",
        "<|eom|>",
        "to=self",
        r"<\|start\|>assistant|to=(?!self<)[\w.:/-]{1,128}<\|message\|>|<\|eom\|>",
    ),
    ThinkingFormat(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        "<|content_thinking|>",
        r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
    ),
    ThinkingFormat(  # Command R7B
        "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", r"<\|START_RESPONSE\|>|<\|END_RESPONSE\|>"
    ),
)


def read_calls(value: Any) -> list[Call]:
    """The calls in a parsed `tool_calls` region, which holds one or a list. Raises ValueError for a malformed one."""
    calls = []
    for one in value if isinstance(value, list) else [value]:
        function = one.get("function", one) if isinstance(one, dict) else None
        if isinstance(function, list):
            calls += read_calls(function)
            continue
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError('A call needs a "name".')
        arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if key in function), {})
        if not isinstance(arguments, dict):
            raise ValueError('A call\'s "arguments" must be an object.')
        calls.append({"name": function["name"], "arguments": arguments, "id": function.get("id")})
    return calls


@dataclass(frozen=True)
class CallFormat:
    """How a model writes tool calls. `field` is the `tool_calls` field of a response template."""

    field: dict[str, Any]
    markup: str = ""  # a pattern for what frames the calls
    read: Callable[[Any], list[Call]] = read_calls
    write: Callable[[list[Call]], str] | None = None  # for templates that leave it to the content
    untyped: bool = False  # a value is bare text, and only the tool's schema can tell 7 from "7"
    tokens: tuple[str, ...] = ()  # special tokens that `read` needs
    own_end: str | None = None  # with which the model ends a call, though the template never writes it


def _json(opener: str, closer: str | None = None, **captured: str) -> dict[str, Any]:
    """A field for calls in JSON. The JSON is the whole call, or only its arguments if `opener` captures the name."""
    function = captured | {"arguments": "{content}"} if captured else "{content}"
    field = {"open_pattern": opener, "content": "json", "transform": {"function": function}}
    return field | {"close_pattern": _outside(_JSON_STRING, closer)} if closer else field


def _tags(opener: str, closer: str, key: str, value: str) -> dict[str, Any]:
    """A field for calls with a tag for each argument. `key` matches an argument up to its value, `value` the rest."""
    # If one value is never closed, no later one is, and a search from each would take quadratic time.
    argument = rf"{key}(?:{value}|.*(*SKIP)(*FAIL))"
    return {
        "open_pattern": opener,
        "close_pattern": _outside(re.sub(r"\?P<\w+>", "?:", argument), closer),
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }


def _outside(string: str, pattern: str) -> str:
    """A pattern that matches `pattern`, except within a match of `string`."""
    return rf"(?:{string})(*SKIP)(*FAIL)|{pattern}"


def _tool_call_tag(expected: str) -> str:
    """A pattern for a `<tool_call>` that `expected` follows, or that is closed. Any other is only a mention."""
    return rf"<tool_call>(?=\s*{expected}|(?:(?!<tool_call>).)*?</tool_call>)"


def _read_python(text: str) -> list[Call]:
    """Reads `f(a=1), g(b="x")`, with values in Python or JSON. `ast` would refuse a name such as `web-search`."""
    text = text.removeprefix("[").removesuffix("]")
    calls: list[Call] = []
    depth = 0  # of brackets
    start = 0  # of the name or the argument that is being read
    for piece in re.finditer(rf"{_PYTHON_STRING}|[()\[\]{{}},]", text, re.DOTALL):
        sign = piece[0]
        if depth == 0 and sign == "(":
            calls.append({"name": text[start : piece.start()].strip().removeprefix(",").strip(), "arguments": {}})
            start = piece.end()
        elif calls and depth == 1 and sign in (",", ")"):
            key, _, value = text[start : piece.start()].partition("=")
            if key.strip():
                calls[-1]["arguments"][key.strip()] = _read_python_value(value)
            start = piece.end()
        if sign in ("(", "[", "{"):
            depth += 1
        elif sign in (")", "]", "}"):
            depth -= 1
    if depth or text[start:].strip() or not calls or not all(re.fullmatch(_NAME, call["name"]) for call in calls):
        raise ValueError("A call must be written as name(argument=value, ...).")
    return calls


def _read_python_value(text: str) -> Any:
    if text.strip().startswith(("'", '"')):
        text = text.strip().replace("\n", "\\n")
    value = read_literal(text)
    if value is text:
        raise ValueError(f"{text!r:.80} is not a number, a quoted string, a list or an object.")
    return value


def _write_python(calls: list[Call]) -> str:
    written = []
    for call in calls:
        arguments = ", ".join(f"{key}={as_json(value)}" for key, value in call["arguments"].items())
        written.append(f"{call['name']}({arguments})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


def _read_gemma(call: dict[str, str]) -> list[Call]:
    """JSON whose keys are bare, and whose strings stand unescaped between two tokens."""
    pieces = call["text"].split(_GEMMA_QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (
        re.sub(r"(?<=[{,])\s*([^{}\[\],:\"\s][^{}\[\],:\"]*):", r'"\1":', re.sub(r"\bNone\b(?!:)", "null", piece))
        for piece in pieces[::2]
    )
    return read_calls({"name": call["name"], "arguments": json.loads("".join(pieces))})


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_json(calls: list[Call]) -> str:
    return "".join(f"<tool_call>{as_json(call)}</tool_call>" for call in calls)


def content_with_calls(message: Message) -> str:
    """A message's content followed by its tool calls, for a reader that takes only text."""
    return text_of(message["content"]) + _write_json([call["function"] for call in message.get("tool_calls", ())])


JSON_IN_TAGS = CallFormat(  # Hermes, Qwen2.5, Qwen3, SmolLM3
    _json(_tool_call_tag(r"\{"), "</tool_call>"),
    write=_write_json,
)
PYTHON_IN_TOKENS = CallFormat(  # LFM2
    {"open_pattern": r"<\|tool_call_start\|>", "close_pattern": _outside(_PYTHON_STRING, r"<\|tool_call_end\|>")},
    read=_read_python,
    write=_write_python,
)
CALL_FORMATS = (
    JSON_IN_TAGS,
    PYTHON_IN_TOKENS,
    CallFormat(  # Qwen3-Coder, Qwen3.5, Nemotron, LFM3
        _tags(
            _tool_call_tag("<function=") + r"\s*(?:<function=)?(?P<name>[^<>\n]*)>?",
            "</tool_call>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?",
            r"(?P<value>.*?)\n?</parameter>",
        ),
        untyped=True,
    ),
    CallFormat(  # GLM, Laguna
        _tags(
            _tool_call_tag(r"[\w.:/-]+\s*<arg_key>") + r"\s*(?P<name>[^<\s]*)",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
            r"(?P<value>.*?)</arg_value>",
        ),
        untyped=True,
    ),
    CallFormat(  # DeepSeek V4, Muse
        _tags(
            rf'<(?:｜DSML｜ ?|atem:)invoke name="{_NAME}">',
            r"</(?:｜DSML｜ ?|atem:)invoke>",
            r'parameter name="(?P<key>[^"]+)"[^<>]*>',
            r"(?P<value>.*?)</(?:｜DSML｜ ?|atem:)parameter>",
        ),
        markup=r"</?(?:｜DSML｜ ?|atem:)\w*calls>",
        untyped=True,
    ),
    CallFormat(  # MiniCPM 5
        _tags(
            rf'<function name="{_NAME}">',
            "</function>",
            r'<param name="(?P<key>[^"]+)">',
            r"(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</param>",
        ),
        untyped=True,
    ),
    CallFormat(  # Mistral
        _json(
            r"\[TOOL_CALLS\](?P<name>[^\[]*)(?:\[CALL_ID\])?(?P<id>\w*)(?:\[ARGS\])?",
            r"(?=\[TOOL_CALLS\])",
            name="{name}",
            id="{id}",
        )
    ),
    CallFormat(_json(r"\[TOOL_CALLS\]")),  # Mistral's earlier list of calls
    CallFormat(  # Llama 3
        _json(r'(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]+"\s*,\s*"parameters"\s*:)'),
        own_end="<|eom_id|>",
    ),
    CallFormat(  # gpt-oss, which names the tool before or after the channel
        _json(
            rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?{_NAME}(?:<\|channel\|>|<\|constrain\|>|[\w ])*<\|message\|>",
            r"<\|end\|>",
            name="{name}",
        )
    ),
    CallFormat(  # Inkling
        _json(r"(?:\A|<\|message_model\|>)[\w.:/-]*<\|content_invoke_tool_json\|>", r"<\|end_message\|>")
    ),
    CallFormat(  # DeepSeek V3
        _json(
            rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{_NAME}\s*```json|{_NAME}<｜tool▁sep｜>)",
            r"(?:```)?<｜tool▁call▁end｜>",
            name="{name}",
        ),
        markup="<｜tool▁calls▁begin｜>|<｜tool▁calls▁end｜>",
    ),
    CallFormat(  # Gemma 4
        {
            "open_pattern": r"<\|tool_call>(?:call:)?(?P<name>[^{<]*)",
            "close_pattern": r"<tool_call\|>",
            "transform": {"name": "{name}", "text": "{content}"},
        },
        read=_read_gemma,
        tokens=(_GEMMA_QUOTE,),
    ),
    CallFormat(  # OLMo 3
        {
            "open_pattern": r"<function_calls>(?=\s*[\w.:/-]+\()",
            "close_pattern": _outside(_PYTHON_STRING, "</function_calls>"),
        },
        read=_read_python,
    ),
)
