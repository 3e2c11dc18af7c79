"""Prompts as people store them, and mistakes that must be named before an engine starts."""

import json
from pathlib import Path

import datasets
import lightning as L
import pytest
from peft import KasaConfig, LoraConfig

from lightning_rollout import PolicyModule, RolloutDataModule, TransformersEngine
from lightning_rollout.chat.codec import Codec
from lightning_rollout.data.tasks import last_word
from lightning_rollout.errors import InputError
from tests import tiny
from tests.runs import fit, make_module

ROWS = [{"prompt": 'say "é",\u2028twice', "answer": "007"}, {"prompt": "two\nlines", "answer": "1,200"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"say ""é"",\u2028twice",007\n"two\nlines","1,200"\n'


def rows_of(source, stage="train", **options):
    return list(RolloutDataModule(source, **options).tables[stage][""].rows.values())


def tokens_of(prompt, room=100, **options):
    data, tokenizer = RolloutDataModule([{"prompt": prompt}], **options), tiny.make_tokenizer()
    data.tokenize(Codec(tokenizer, tiny.make_model()), room)
    return " ".join(tokenizer.convert_ids_to_tokens(list(data.prompts["train"][0][0].token_ids)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", CSV),
        ("a.csv", "\ufeff\n" + CSV + ",\n\n"),
        ("a.csv", 'prompt ; answer;\r\n"say ""é"",\u2028twice";007;\r\n"two\nlines";1,200;\r\n'),
        ("a.csv", "My prompts\n\n" + CSV),
        ("a.csv", '"Prompts, for May",\n,\n' + CSV),
        ("a.csv", 'sep=|\r\nprompt|answer\r\n"say ""é"",\u2028twice"|007\r\n"two\nlines"|1,200\r\n'),
        ("a.tsv", 'prompt\tanswer\n"say ""é"",\u2028twice"\t007\n"two\nlines"\t1,200'),
    ],
)
def test_files_give_the_same_rows(name, text):
    Path(name).write_bytes(text.encode())
    assert rows_of(name) == ROWS


def test_parquet_a_dataset_and_a_dataset_name_give_the_same_rows():
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("set/train.parquet")
    dataset.select([1]).to_parquet("set/test.parquet")
    assert rows_of(Path("set/train.parquet")) == rows_of(dataset) == rows_of("set") == ROWS
    assert rows_of(ROWS, "val", val="set") == ROWS[1:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"prompt": "x",}\n', "a.jsonl, line 3"),
        ("a.jsonl", JSONL + '{"answer": "x"}\n', "a.jsonl, row 3: 'prompt' must be text"),
        ("a.jsonl", '{"prompt": [{"content": "x"}]}', "list of messages with a 'role'"),
        ("a.jsonl", '"just text"', "expected an object"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "Prompts,answer\nx,y\n", "Did you mean 'Prompts'"),
        ("a.csv", "Prompt,PROMPT\nx,y\n", "no column 'prompt'"),
        ("a.csv", "prompt,answer\nx,1,200\n", "line 2: 3 cells"),
        ("a.csv", 'prompt,answer\n"x,1\ny,2\n', "line 3"),
        ("a.csv", "Title\nprompt,answer\nx,1,200\n", "line 3: 3 cells"),
        ("a.csv", "x,y\nprompt,answer\nx,1\n", "no column 'prompt'"),
        ("a.csv", "prompt,prompt\nx,y\n", "more than once"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.tsv", 'prompt\tanswer\n"Hi\t1\nHow tall is 6"\t2\n', "2 lines up to line 3 may be a row each"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "text", "must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, content, message):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        RolloutDataModule(name)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_folder_of_files_is_not_retyped(suffix):
    rows = [{"prompt": "a", "answer": "007", "day": "2020-01-01", "other": "NA"}]
    Path("set").mkdir()
    Path(f"set/train.{suffix}").write_text(
        json.dumps(*rows) if suffix == "jsonl" else "prompt,answer,day,other\na,007,2020-01-01,NA"
    )
    assert rows_of("set") == rows


def test_a_data_set_that_was_saved_to_disk():
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk("one")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk("splits")
    assert rows_of("one") == rows_of("splits") == ROWS and rows_of(ROWS, "val", val="splits") == ROWS[1:]


CHAT = [{"role": "user", "content": "w1"}]
LAYOUTS = {
    "trl": ({"prompt": CHAT, "solution": "w2 w3"}, {}),
    "verl": (
        {
            "data_source": "set",
            "prompt": CHAT,
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": "w2 w3"},
            "extra_info": {"split": "train", "index": 0},
        },
        {},
    ),
    "openrlhf": ({"context_messages": CHAT, "label": "w2 w3"}, {"prompt_key": "context_messages"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_trainers_data_sets_give_the_clean_files_run(transformers_engine, layout):
    def rewards(row, **options):
        datasets.Dataset.from_list([row]).to_parquet("a.parquet")
        run = fit(transformers_engine, data={"train": "a.parquet"} | options, rollout={"reward_funcs": "similarity"})
        return [episode.reward for episode in run.episodes]

    row, options = LAYOUTS[layout]
    assert rewards(row, **options) == (clean := rewards({"prompt": CHAT, "answer": "w2 w3"})) and len(set(clean)) > 1


def test_a_header_in_another_case_and_spaces_after_commas():
    Path("a.csv").write_text('Prompt, ANSWER\nx, "1,200"\n')
    (row,) = rows_of("a.csv")
    assert (row["prompt"], row["answer"]) == ("x", "1,200")


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="There is no file"):
        RolloutDataModule("data/train.jsonl")


def test_columns_that_some_rows_lack_are_none_and_answer_key_names_the_answer():
    rows = rows_of([{"prompt": "a", "solution": 1}, {"prompt": "b"}], answer_key="solution")
    assert [(row["solution"], row["answer"]) for row in rows] == [(1, 1), (None, None)]


def split(rows, val, **options):
    tables = RolloutDataModule(rows, val=val, **options).tables
    return [
        {str(row.get("prompt", row)) for table in tables[stage].values() for row in table.rows.values()}
        for stage in ("train", "val")
    ]


@pytest.mark.parametrize(("val", "counts"), [(40, [10]), (0.25, range(35, 66)), (0.00001, [1])])
def test_held_out_prompts_are_never_trained_on_though_each_is_there_four_times(val, counts):
    train, held = split(last_word(200) * 4, val)
    assert len(held) in counts and len(train | held) == 200 and not train & held


def test_a_prompt_that_two_sets_have_is_held_out_of_both():
    train, held = split({"all": last_word(200), "some": last_word(50)}, 10)
    assert held and not train & held


@pytest.mark.parametrize("prompt_key", ["prompt", None])
def test_the_split_follows_the_prompts_through_edits(prompt_key):
    rows = last_word(300)
    train, held = split(rows[:200], 0.1, prompt_key=prompt_key)
    new_train, new_held = split(rows[:0:-1], 0.1, prompt_key=prompt_key)
    assert held & new_held and not (train & new_held or held & new_train)


def test_rows_with_one_prompt_are_split_by_their_other_columns_or_refused():
    assert len(rows_of([{"prompt": "Play.", "seed": seed} for seed in range(20)], "val", val=5)) == 5
    with pytest.raises(InputError, match="1 different prompts"):
        RolloutDataModule([{"prompt": "Play."}] * 20, val=5)


def test_a_folders_files_are_all_read_or_named():
    Path("set").mkdir()
    for name in ("train", "more", "hard"):
        Path(f"set/{name}.jsonl").write_text(JSONL)
    with pytest.raises(InputError, match=r"\['hard.jsonl', 'more.jsonl'\] in set belong to no split"):
        rows_of("set")
    Path("set/train.jsonl").rename("set/easy.jsonl")
    assert rows_of("set") == ROWS * 3


def test_a_column_may_change_its_case_from_row_to_row():
    rows = rows_of([{"prompt": "a", "answer": 1}, {"Prompt": "b", "Answer": 2}])
    assert [(row["prompt"], row["answer"]) for row in rows] == [("a", 1), ("b", 2)]


def test_every_kind_of_prompt_has_one_bos():
    chat = "<s> <user> w1 </s> <assistant>"
    assert tokens_of("w1", chat=False) == tokens_of("<s> w1", chat=False) == "<s> w1"
    assert tokens_of([{"role": "user", "content": "w1"}]) == tokens_of("w1", chat=True) == tokens_of(chat) == chat
    assert tokens_of("w1", system_prompt="w2") == "<s> <system> w2 </s> <user> w1 </s> <assistant>"
    assert tokens_of([{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w3"}]) == f"{chat} w3"


def test_plain_text_for_a_chat_model_draws_a_warning():
    with pytest.warns(UserWarning, match="chat=True"):
        tokens_of("w1")


def test_prompts_are_measured_after_templating_and_long_ones_are_named(transformers_engine):
    data = {"train": [{"prompt": "w1"}, {"prompt": "w1 w2 w3"}, {"prompt": "w2"}], "chat": True, "max_prompt_length": 6}
    with pytest.warns(UserWarning, match=r"1 of 3 prompts .* over 6 tokens.*row 2 \(7\)"):
        assert sorted(fit(transformers_engine, data=data, max_steps=1).rows[0]) == [0, 2]


def test_a_prompt_too_long_for_a_running_engine_does_not_end_the_run(transformers_engine):
    with pytest.warns(UserWarning, match="over 248 tokens"):
        assert fit(transformers_engine, data={"train": [{"prompt": "w1 " * 300}, {"prompt": "w1"}]}).rows == [[1], [1]]


def test_the_final_eos_is_in_the_loss_though_it_is_the_padding_token(transformers_engine):
    run = fit(transformers_engine, rollout={"max_completion_length": 60}, max_steps=1)
    stopped = [episode for episode in run.episodes if episode.turns[0].finish_reason == "stop"]
    assert sum((batch.target_ids == tiny.EOS).sum() for batch in run.batches[0][1]) == len(stopped) > 0
    assert not any("</s>" in episode.text for episode in stopped)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rollout": {"reward_funcs": lambda completions, answers: []}}, "needs 'answers'.*Did you mean 'answer'"),
        ({"rollout": {"reward_funcs": lambda completion: 0}}, "Did you mean 'completions'"),
        ({"rollout": {"reward_funcs": "math"}, "data": {"val": [{"prompt": "w1"}]}}, "validation data.*answer_key"),
        (
            {"rollout": {"reward_funcs": lambda solution_str, ground_truth: 0}, "data": {"train": [{"prompt": "w1"}]}},
            "reward_model",
        ),
        (
            {"rollout": {"reward_funcs": "math"}, "data": {"train": [{"prompt": "w1", "label": 1, "solution": "2"}]}},
            "answer_key",
        ),
        ({"rollout": {"max_failure_ratio": 50}}, "max_failure_ratio"),
        ({"rollout": {"reward_weights": [1, 2]}}, "reward_weights"),
        ({"rollout": {"num_generations": 1}}, "at least 2"),
        ({"rollout": {"temperature": 0}}, "temperature"),
        ({"rollout": {"top_p": 95}}, "top_p"),
        ({"rollout": {"engine": "sglang"}}, "sglang"),
        ({"rollout": {"max_completion_length": 512}}, "no room in a context of 512"),
        ({"data": {"max_prompt_length": 1}}, "12 of 12 prompts"),
        ({"data": {"prompt_key": "question"}}, "no column 'question'"),
        ({"data": {"prompts_per_step": 0}}, "prompts_per_step"),
        ({"data": {"val": 12}}, "not all"),
    ],
)
def test_a_mistake_is_named_before_an_engine_starts(arguments, message, monkeypatch):
    monkeypatch.setattr(TransformersEngine, "start", lambda *_: pytest.fail("an engine started"))
    with pytest.raises(InputError, match=message):
        fit("transformers", **arguments)


def test_mistakes_about_the_model_are_named():
    with pytest.raises(InputError, match="'/no/such/model' could not be loaded"):
        PolicyModule("/no/such/model")
    with pytest.raises(InputError, match="`tokenizer`"):
        PolicyModule(tiny.make_model())
    tiny.make_model("qwen2").save_pretrained("bare")
    with pytest.raises(InputError, match="`tokenizer`"):
        PolicyModule("bare")
    with pytest.raises(InputError, match="lora_bias"):
        fit("transformers", make_module(peft_config=LoraConfig(lora_bias=True)))
    for name, value in {"layer_replication": [(0, 2), (1, 2)], "kasa_config": KasaConfig()}.items():
        with pytest.raises(InputError, match=name):
            fit("transformers", make_module(peft_config=LoraConfig(**{name: value})))


def test_the_datamodule_without_the_callback_says_so():
    with pytest.raises(InputError, match="needs a RolloutCallback"):
        L.Trainer(accelerator="cpu", max_steps=1).fit(make_module(), RolloutDataModule(ROWS))
