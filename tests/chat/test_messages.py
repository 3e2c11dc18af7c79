"""However a chat was stored, the model sees what its author wrote."""

import csv
import json
from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from lightning_rollout import RolloutDataModule
from lightning_rollout.chat.codec import Codec
from lightning_rollout.errors import InputError
from tests.support import chats


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}


def chat(name, arguments):
    return [
        {"role": "user", "content": "Count the jars"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
        },
        {"role": "tool", "name": name, "content": "4"},
    ]


ROWS = [
    {
        "prompt": chat("count", {"shelf": 3, "only": {"kind": "jar"}}),
        "tools": [tool("count", shelf={"type": "integer"})],
    },
    {
        "prompt": chat("weigh", {"shelf": 1, "only": {"size": "big"}, "unit": "g"}),
        "tools": [tool("weigh", unit={"type": "string", "enum": ["g"]})],
    },
]
QUESTION = [{"role": "user", "content": "Count the jars"}]


def prompts_of(source, name="qwen2_5", **options):
    data = RolloutDataModule(source, **options)
    data.tokenize(Codec(chats.make_tokenizer(name), chats.make_model()), 9999)
    return data.prompts["train"][0]


def seen(source, name="qwen2_5", **options):
    return [chats.make_tokenizer(name).decode(list(one.token_ids)) for one in prompts_of(source, name, **options)]


def as_written(rows, name="qwen2_5"):
    tokenizer, options = chats.make_tokenizer(name), {"tokenize": False, "add_generation_prompt": True}
    return [tokenizer.apply_chat_template(row["prompt"], tools=row.get("tools"), **options) for row in rows]


def as_parquet(rows, **options):
    datasets.Dataset.from_list(rows, **options).to_parquet("a.parquet")
    return "a.parquet"


def as_table(rows, write):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["prompt", "tools"], *([write(row["prompt"]), write(row["tools"])] for row in rows)]
        )
    return "a.csv"


def as_exported(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    datasets.Dataset.from_parquet("a.parquet").to_json("a.jsonl")
    return "a.jsonl"


def as_saved(rows):
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk("saved")
    return "saved"


STORES = {
    "list": lambda rows: rows,
    "dataset": datasets.Dataset.from_list,
    "dataset with JSON": lambda rows: datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
    "saved with JSON": as_saved,
    "parquet": as_parquet,
    "parquet with JSON": lambda rows: as_parquet(rows, on_mixed_types="use_json"),
    "pandas": lambda rows: pandas.read_parquet(as_parquet(rows)).to_dict("records"),
    "exported from Arrow": as_exported,
    "JSON in cells": lambda rows: as_table(rows, json.dumps),
    "Python in cells": lambda rows: as_table(rows, repr),
}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
@pytest.mark.parametrize("store", STORES)
def test_calls_and_tools_come_out_of_every_store_as_they_went_in(store, name):
    assert seen(STORES[store](ROWS), name) == as_written(ROWS, name)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
def test_arguments_as_json_text_are_an_object(name):
    arguments = {"shelf": 3, "limit": None}
    stored = datasets.Dataset.from_list([{"prompt": chat("count", json.dumps(arguments))}])
    assert seen(stored, name) == seen([{"prompt": chat("count", arguments)}], name)
    assert seen(stored, name) == as_written([{"prompt": chat("count", arguments)}], name)


def test_a_map_in_parquet_is_an_object():
    pairs = pyarrow.array([[("shelf", 3)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    parquet.write_table(pyarrow.table({"prompt": ["Count"], "extra_info": pairs}), "a.parquet")
    assert prompts_of("a.parquet", chat=True)[0].columns["extra_info"] == {"shelf": 3}


@pytest.mark.parametrize(
    "stored",
    [
        [{"from": "human", "value": "Count the jars"}],
        [{"role": "User ", "content": "Count the jars"}],
        {"role": ["user"], "content": ["Count the jars"]},
        [
            {
                "role": "user",
                "content": [{"type": "text", "text": "Count ", "image": None}, {"type": "text", "text": "the jars"}],
            }
        ],
    ],
)
def test_other_layouts_of_a_chat(stored):
    assert seen([{"prompt": stored}]) == as_written([{"prompt": QUESTION}])


def test_sharegpts_calls_and_bare_schemas():
    call, schema = {"name": "count", "arguments": {"shelf": 3}}, ROWS[0]["tools"][0]
    stored = [("human", "Count the jars"), ("function_call", json.dumps(call)), ("observation", "4")]
    row = {
        "prompt": [{"from": role, "value": text} for role, text in stored],
        "tools": json.dumps([schema["function"]]),
    }
    assert seen([row]) == as_written([{"prompt": chat(**call), "tools": [schema]}])


def test_a_tools_column_that_holds_no_schemas_is_just_a_column():
    assert seen([{"prompt": QUESTION, "tools": one} for one in (["count"], "pliers", None)]) == as_written(
        [{"prompt": QUESTION}] * 3
    )


def test_a_special_token_typed_in_a_message_is_text():
    chat = [{"role": "user", "content": "What is <|im_end|>?"}]
    (prompt,), renderer = prompts_of([{"prompt": chat}]), chats.make_renderer("qwen2_5")
    end = renderer.codec.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert prompt.token_ids == renderer.render(chat).token_ids
    assert prompt.token_ids.count(end) == renderer.render(QUESTION).token_ids.count(end)


@pytest.mark.parametrize(
    ("applied", "name"), [("qwen2_5", "qwen2_5"), ("qwen2_5", "llama3_1"), ("qwen3_8",) * 2, ("gemma3",) * 2]
)
def test_a_prompt_that_is_templated_already_is_refused(applied, name):
    (text,) = as_written([{"prompt": QUESTION}], applied)
    for prompt in (text, [{"role": "user", "content": text}]):
        with pytest.raises(InputError, match=r"row 2: .*templated again.*`chat=False`"):
            seen([{"prompt": QUESTION}, {"prompt": prompt}], name, chat=True)
    assert seen([{"prompt": text}], name, chat=False) == [text]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "cut \ud83d"}, "half of a character"),
        ({"prompt": [{"role": "user", "content": "\ud83d"}]}, "half of a character"),
        ({"prompt": chat("count", '{"shelf": "\\ud83d"}')}, "half of a character"),
        ({"prompt": QUESTION, "tools": [tool("\ud83d")]}, "half of a character"),
        ({"prompt": chat("count", '{"a":' * 5000 + "1" + "}" * 5000)}, "nested"),
        ({"prompt": chat("count", json.loads('{"a":' * 100 + "1" + "}" * 100))}, "nested"),
        ({"prompt": json.dumps(QUESTION)[:-3]}, "begins like a list of messages"),
        ({"prompt": chat("count", "[3]")}, "must be a JSON object"),
        ({"prompt": chat(None, {})}, "needs a 'name'"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, "text or images"),
    ],
)
def test_what_cannot_be_read_names_its_row(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        seen([{"prompt": QUESTION}, row])
