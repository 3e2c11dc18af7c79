"""Random replies in the form of every chat template that TRL ships."""

import random
import re

import pytest

from lightning_rollout.chat.codec import BREAK
from tests.support import chats

QUESTION = [{"role": "user", "content": "Which one?"}]
TYPES = {"text": "string", "count": "integer", "share": "number", "flag": "boolean", "items": "array", "map": "object"}
PROPERTIES = {name: {"type": kind, "description": "Any."} for name, kind in TYPES.items()}
PROPERTIES["items"]["items"] = {"type": "string"}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Any.", "parameters": {"type": "object", "properties": PROPERTIES}},
    }
    for name in ("look_up", "web.search-2")
]
WORDS = [
    "another thing",
    "Grüße 🙂",
    "12",
    "true",
    "null",
    "a, b=c)",
    "{x: [1]}",
    "<b>&amp;",
    "two\n\n lines",
    chats.EOS,
]
QUOTED = ['say "hi"', "it's", "C:\\new\\", '"}']
# These write a string between quotes without escaping it, so no reader can tell where it ends.
CANNOT_QUOTE = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl", "lfm2_2_5_vl_v2")
REPLIES = 12
pytestmark = pytest.mark.filterwarnings("ignore:The chat template knows no tools")


def random_reply(generator, name, traits):
    def text(*more):
        return " ".join(generator.choices([*WORDS, *more], k=generator.randint(1, 3)))

    def string():
        return text("</tool_call>", *([] if name in CANNOT_QUOTE else QUOTED))

    calls = []
    for number in range(generator.randint(0, 3 if traits.takes_several_calls else 1)):
        values = {
            "text": string(),
            "count": generator.randint(-5, 500),
            "share": generator.random(),
            "flag": generator.random() < 0.5,
            "items": [string(), string()],
            "map": {"deep": {"key": string(), "none": None, "list": [1, True]}},
        }
        arguments = {key: values[key] for key in generator.sample(list(values), generator.randint(0, 4))}
        function = {"name": generator.choice(TOOLS)["function"]["name"], "arguments": arguments}
        calls.append({"id": f"callid{number:03}", "type": "function", "function": function})
    has_text = not calls or (traits.takes_text_with_calls and generator.random() < 0.7)
    reply = {"role": "assistant", "content": text(*QUOTED) if has_text else ""}
    if generator.random() < 0.7:
        reply["reasoning_content"] = "Hm. " + text("<tool_call>", '<tool_call>{"name": "look_up"}</tool_call>', *QUOTED)
    return reply | {"tool_calls": calls} if calls else reply


def in_its_form(renderer, reply):
    """What a model would write after the prompt, and the message that this stands for."""

    def after_question(*more):
        return renderer.template.render([*QUESTION, *more], TOOLS, finished=bool(more)).rpartition("Which one?")[2]

    header, turn, thinking = after_question(), after_question(reply), renderer.template.traits.thinking
    if turn.startswith(header) and ("Hm. " in turn or not renderer.reader.prefilled(header)):
        written = turn.removeprefix(header)
        reply = {key: value for key, value in reply.items() if key != "reasoning_content" or "Hm. " in turn}
    else:  # the prompt opens or closes a place for thinking, which the template's own turn lacks
        thought, reply = (
            reply.get("reasoning_content", ""),
            {key: reply[key] for key in reply.keys() - {"reasoning_content"}},
        )
        turn = after_question(reply).removeprefix(renderer.template.traits.reply_header)
        written = turn.rpartition(thinking.closer)[2]
        if renderer.reader.prefilled(header):
            written = thought + thinking.closer + written
            reply |= {"reasoning_content": thought.replace(BREAK, "")} if thought else {}
    ends = renderer.template.traits.turn_ends
    end = re.search("|".join(map(re.escape, ends)), written)
    return written[: end.end()] if end else written + ends[-1 if "tool_calls" in reply else 0], reply


def without_ids(message):
    """And without white space that a template sets around the text."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message | {"content": message["content"].strip(), "tool_calls": calls}


@pytest.mark.parametrize("name", chats.NAMES)
def test_a_reply_parses_back_and_keeps_its_ids_wherever_the_template_keeps_it(name):
    renderer, generator = chats.make_renderer(name), random.Random(name)
    decode = renderer.codec.tokenizer.decode
    for _ in range(REPLIES):
        talk = chats.Scripted(renderer)
        written, expected = in_its_form(renderer, random_reply(generator, name, renderer.template.traits))
        reply = talk.reply(QUESTION, written, TOOLS)
        assert (reply.malformed, without_ids(reply)) == (None, without_ids(expected)), written

        chat = [*QUESTION, reply, *(chats.results_of(reply, "Found.") or [{"role": "user", "content": "Found."}])]
        following = talk.next_prompt(chat, TOOLS)
        text, said = (
            following.text.replace(BREAK, ""),
            decode([*reply.completion.prompt_ids, *reply.completion.token_ids[:-1]]),
        )
        assert "Found." in text and "web.search-2" in text
        if text.startswith(said):
            assert talk.reuses(reply, chat, TOOLS), written
            assert decode(list(following.token_ids)) == text
        elif talk.reuses(reply, chat, TOOLS):  # the template would only have spelt it otherwise
            assert "reasoning_content" not in reply or "Hm. " in text
            assert decode(list(following.token_ids)).endswith(text[text.index("Found.") :])
        else:
            assert decode(list(following.token_ids)) == text
