"""What built-in rewards, verl's scorers and reward models read of an episode."""

from functools import partial
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification

from lightning_rollout import RewardModel
from lightning_rollout.rewards import exact_match, format_reward
from tests import tiny
from tests.support import chats
from tests.support.agents import add
from tests.support.replies import CALL, END, LOOKS, Pantry
from tests.support.scoring import score, totals

JARS = "Count the jars"
HARMONY = "<|channel|>analysis<|message|>So 15?<|end|><|start|>assistant<|channel|>final<|message|>12<|return|>"


@pytest.mark.parametrize("prompt", [JARS, [{"role": "user", "content": JARS}]])
@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen3_5_think", f"sum</think>\n\n12{END}", 1),
        ("qwen3_5_think", "12", 0),  # thinking that is cut off
        ("qwen2_5", f"<think>\\boxed{{15}}</think>12{END}", 1),
        ("gptoss", HARMONY, 1),
    ],
)
def test_built_in_rewards_know_where_the_thinking_is(scripted_engine, prompt, name, reply, expected):
    names = ["math", "exact_match", "similarity", "format"]
    data = {"train": [{"prompt": prompt, "answer": 12}], "chat": True}
    run = scripted_engine.run(chats.make_tokenizer(name), [reply], data, {"reward_funcs": names})
    assert run.episodes[0].scores == dict.fromkeys(names, expected)


def test_a_format_is_matched_to_the_character_and_a_plain_prompt_can_open_the_thinking(scripted_engine):
    strict = partial(format_reward, format_pattern="<think> sum</think>4")
    data = {"train": [{"prompt": "Add. <think>"}], "chat": False}
    run = scripted_engine.run(chats.make_tokenizer("qwen2_5"), [f" sum</think>4{END}"], data, {"reward_funcs": strict})
    assert (run.episodes[0].reward, run.episodes[0].text) == (1, " sum</think>4")


def test_a_whole_number_from_a_column_with_a_gap_matches_exactly():
    assert exact_match(["72", "72.0", "72", "nan"], [72.0, 72.0, 72.5, float("nan")]) == [1, 1, 0, None]


def test_a_rows_tools_are_offered_and_its_calls_read(scripted_engine):
    def called(completions):
        return [len(one[0]["tool_calls"]) for one in completions]

    async def workflow(row, generate):
        await generate(generate.opening)

    tokenizer = chats.make_tokenizer("qwen2_5")
    data = {
        "train": [{"prompt": [{"role": "user", "content": JARS}], "tools": [{"name": "add", "description": "Sums."}]}]
    }
    for rollout in ({}, {"workflow": workflow}):
        (episode, _) = scripted_engine.run(tokenizer, [CALL + END], data, {"reward_funcs": called} | rollout).episodes
        assert episode.reward == 1 and "Sums." in tokenizer.decode(list(episode.turns[0].prompt_ids))
    with pytest.raises(ValueError, match=r"row 1: Its `tools` has 'add'"):
        scripted_engine.run(tokenizer, [END], data, {"environment_factory": Pantry})


async def asks_again(row, generate):
    chat = generate.opening
    chat += [await generate(chat), {"role": "user", "content": "Sure?"}]
    await generate(chat)


@pytest.mark.parametrize(
    ("rollout", "replies", "between"),
    [
        (
            {"tools": [add]},
            [f"Adding.\n{CALL}", "It is 3."],
            "\nuser\n<tool_response>\n3\n</tool_response>\nassistant\n",
        ),
        (
            {"workflow": asks_again},
            ["<think>\nHm.\n</think>\n\n4", "3"],
            "\nuser\nSure?\nassistant\n",
        ),  # it is rewritten
    ],
)
def test_a_verl_scorer_gets_the_whole_response(scripted_engine, rollout, replies, between):
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        seen.append((solution_str, extra_info["num_turns"]))
        return 1

    seen, data = [], {"train": [{"prompt": JARS, "answer": "3"}]}
    rollout = rollout | {"reward_funcs": compute_score}
    scripted_engine.run(chats.make_tokenizer("qwen3"), [one + END for one in replies], data, rollout)
    assert seen == [(between.join(replies), 4)] * 2


def test_verls_batch_scorers_and_tuples():
    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, ground_truths, extra_infos[1]["num_turns"]) == (["set"] * 2, ["bb"] * 2, 2)
        return [{"score": len(text), "acc": 0.5} for text in solution_strs]

    def with_details(model_output, ground_truth):
        return model_output == ground_truth, "why"

    group = score([batched, with_details], data_source="set", reward_model={"ground_truth": "bb"})
    assert [episode.reward for episode in group.episodes] == [1, 3]
    assert group.metrics["rewards/batched/acc"] == [0.5, 0.5]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_reward_file_can_import_its_neighbours(isolate):
    Path("scores").mkdir()
    Path(f"scores/near_{isolate}.py").write_text("ONE = 1")
    Path("scores/tens.py").write_text("def ten():\n    return 10")
    Path("scores/mine.py").write_text(
        f"from .tens import ten\ndef f(solution_str):\n    import near_{isolate}\n    return near_{isolate}.ONE + ten()"
    )
    assert totals("scores/mine.py:f", isolate=isolate) == [11, 11]


def test_a_reward_file_that_is_named_like_a_library_and_spawns_processes():
    """As verl's math_verify.py is, and does."""
    Path("math_verify.py").write_text(
        "import multiprocessing\n"
        "from math_verify import parse\n"
        "def count(text):\n"
        "    return len(parse(text))\n"
        "def compute_score(model_output, ground_truth):\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.apply_async(count, [model_output]).get(60)\n"
    )
    assert totals("math_verify.py:compute_score", ["It is 3."], answer="3") == [2]


def reward_model(folder, name="llama3", **changes):
    """With the list of the texts that it reads."""
    config, tokenizer, read = chats.make_model().config.to_dict(), chats.make_tokenizer(name), []
    config = AutoConfig.for_model(**config | {"num_labels": 1, "id2label": None, "label2id": None} | changes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model = RewardModel(folder)
    model.model.register_forward_pre_hook(
        lambda _, __, inputs: read.extend(inputs["input_ids"].tolist()), with_kwargs=True
    )
    return model, tokenizer, read


def said(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]


PARTS = [{"type": "text", "text": "Count "}, {"type": "text", "text": "the jars"}]
FOUR = "Four jars."


@pytest.mark.parametrize(
    ("name", "data", "reply", "expected"),
    [
        ("qwen2_5", {"prompt": JARS, "chat": True}, FOUR, said(JARS, FOUR)),
        ("qwen2_5", {"prompt": said(PARTS)}, FOUR, said(JARS, FOUR)),
        (
            "qwen2_5",
            {"prompt": JARS, "system_prompt": "Be brief."},
            FOUR,
            [{"role": "system", "content": "Be brief."}, *said(JARS, FOUR)],
        ),
        ("qwen2_5", {"prompt": said(JARS, "Fo")}, "ur jars.", said(JARS, FOUR)),
        ("qwen2_5", {"prompt": said(JARS)}, "<think>a</think>  4", said(JARS, "<think>a</think>  4")),
        ("qwen3_5_think", {"prompt": said(JARS)}, "a</think>4", said(JARS, "<think>\na</think>4")),
    ],
)
def test_a_reward_model_reads_the_policys_conversation_in_its_own_template(
    scripted_engine, tmp_path, name, data, reply, expected
):
    model, tokenizer, read = reward_model(tmp_path)
    data = {"train": [{"prompt": data["prompt"]}]} | {key: value for key, value in data.items() if key != "prompt"}
    scripted_engine.run(chats.make_tokenizer(name), [reply + END], data, {"reward_funcs": model})
    assert list(map(tokenizer.decode, read)) == [tokenizer.apply_chat_template(expected, tokenize=False)] * 2


def test_a_reward_model_reads_the_environments_question_the_tools_and_the_calls(scripted_engine, tmp_path):
    model, tokenizer, read = reward_model(tmp_path, "qwen3")
    rollout = {"reward_funcs": model, "environment_factory": Pantry}
    run = scripted_engine.run(
        chats.make_tokenizer("qwen3_5_think"), LOOKS, {"train": [{}], "prompt_key": None}, rollout
    )
    call = {"type": "function", "function": {"name": "look", "arguments": {"shelf": 3}}}
    expected = [
        *said(JARS),
        {"role": "assistant", "reasoning_content": "Look first.", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": FOUR},
        {"role": "assistant", "reasoning_content": "So four.", "content": "4"},
    ]
    second_prompt = chats.make_tokenizer("qwen3_5_think").decode(list(run.episodes[0].turns[1].prompt_ids))
    assert f"<tool_response>\n{FOUR}\n</tool_response>" in second_prompt  # the tool returned a list of parts
    assert tokenizer.decode(read[0]) == tokenizer.apply_chat_template(expected, run.episodes[0].tools, tokenize=False)


def test_a_reply_cannot_end_its_turn_in_the_reward_models_template_and_a_long_one_keeps_its_end(tmp_path):
    model, tokenizer, read = reward_model(tmp_path, max_position_embeddings=64)
    model([said(JARS)], [[{"role": "assistant", "content": "x" * 99 + "<|eot_id|>"}]])
    assert len(read[0]) == 64 and read[0].count(tokenizer.convert_tokens_to_ids("<|eot_id|>")) == 1
    assert tokenizer.decode(read[0]) == "<bos>" + "x" * 52 + "<|eot_id|>" * 2


def test_a_reward_model_whose_positions_begin_after_its_padding(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 34}
    config = AutoConfig.for_model("roberta", vocab_size=tiny.VOCABULARY, num_labels=1, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    long, cut = RewardModel(tmp_path)(["w1 " * 99, "w1 " * 30], ["w2"] * 2)
    assert long == pytest.approx(cut)
