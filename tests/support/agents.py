"""A tokenizer with whole tool calls for words, so that a random model makes good and bad calls by chance."""

import torch

from tests import tiny
from tests.runs import make_module

CALLS = {
    "add": '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>',
    "fail": '<tool_call>{"name":"fail","arguments":{}}</tool_call>',
    "unknown": '<tool_call>{"name":"missing","arguments":{}}</tool_call>',
    "malformed": '<tool_call>{"name":</tool_call>',
}
TEMPLATE = (
    "<s> {% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} "
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson(separators=(',', ':')) }}</tool_call> "
    "{% endfor %}</s> {% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
STOPS = [tiny.EOS, *range(44, tiny.VOCABULARY)]  # so many that most replies end by themselves


def make_tokenizer():
    words = [*tiny.WORDS[:30], *CALLS.values(), "<tool>", "3", *tiny.WORDS[36:]]
    return tiny.make_tokenizer(words, TEMPLATE)


def make_agent_module(**options):
    model = tiny.make_model()
    model.generation_config.eos_token_id = STOPS
    with torch.no_grad():  # and the calls come more often
        model.get_input_embeddings().weight[36:40] *= 2
    return make_module(model, tokenizer=make_tokenizer(), **options)


def make_rows(count):
    return [{"prompt": f"w{number % 30} w{number // 30}", "number": number} for number in range(count)]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def fail() -> str:
    raise OSError("w7")
