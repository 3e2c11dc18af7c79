"""Several data sets, evaluation without training, and the files of episodes."""

from collections import Counter

import lightning as L
import pytest
from datasets import Dataset, DatasetDict, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rollout import RolloutCallback, RolloutDataModule, SaveEpisodes, make_algorithm
from lightning_rollout.data.order import PromptOrder
from lightning_rollout.errors import InputError
from lightning_rollout.records import Prompt
from tests import tiny
from tests.runs import fit, make_module

QUESTIONS = [{"question": row["prompt"], "level": 2} for row in tiny.make_rows(3)]
SETS = {"plain": tiny.make_rows(9), "quiz": {"source": QUESTIONS, "prompt_key": "question", "weight": 3}}


def by_level(completions, level):
    return [float(one * (place % 2)) for place, one in enumerate(level)]


REWARDS = {"plain": tiny.low_tokens, "quiz": [by_level]}


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 5)), min_size=1, max_size=4))
def test_sets_mix_by_weight_and_each_goes_through_all_its_rows_in_turn(shapes):
    sets = [[Prompt(row, "", {}, [], source=str(name)) for row in range(size)] for name, (size, _) in enumerate(shapes)]
    weights = [weight for _, weight in shapes]
    order = PromptOrder(sets, weights, shuffle=True)
    stream = [order.at(place, seed=1) for place in range(5 * len(order))]
    for name, (size, weight) in enumerate(shapes):
        rows = [one.index for one in stream if one.source == str(name)]
        assert len(rows) / 5 == pytest.approx(sum(map(len, sets)) * weight / sum(weights), abs=1)
        assert all(len(set(turn)) == len(turn) for at in range(0, len(rows), size) for turn in [rows[at : at + size]])


def test_each_set_has_its_own_rewards_and_metrics(transformers_engine):
    rollout = {"reward_funcs": REWARDS, "reward_weights": {"quiz": [10]}}
    run = fit(transformers_engine, data={"train": SETS, "val": SETS}, rollout=rollout, max_steps=3)
    for _, batch in run.batches:
        assert Counter(group.prompt.source for group in batch.groups) == {"plain": 1, "quiz": 3}
    metrics = run.trainer.callback_metrics
    assert (metrics["quiz/reward"], metrics["rewards/quiz/by_level/mean"], metrics["val/quiz/reward"]) == (10, 1, 0)
    assert metrics["val/reward"] == pytest.approx(metrics["val/plain/reward"] * 9 / 12)


@pytest.mark.parametrize(
    ("data", "rewards", "message"),
    [
        ({"train": SETS}, {"plain": tiny.low_tokens}, "none for 'quiz'"),
        ({"train": SETS}, by_level, "needs 'level'"),
        ({"train": {"a": {"source": QUESTIONS, "weights": 1}}}, by_level, "Did you mean 'weight'"),
        ({"train": DatasetDict(train=Dataset.from_list(QUESTIONS))}, by_level, "Choose one split"),
        ({"train": None, "val": tiny.make_rows(2)}, by_level, "`Trainer.fit` needs the RolloutDataModule's `train`"),
        ({"train": {"train": QUESTIONS, "test": QUESTIONS}}, by_level, "Choose one split"),
        ({}, None, "needs `reward_funcs`"),
    ],
)
def test_a_mistake_is_named(transformers_engine, data, rewards, message):
    with pytest.raises(InputError, match=message):
        fit(transformers_engine, data=data, rollout={"reward_funcs": rewards})


def evaluator(engine, rewards, *callbacks):
    sampling = {"max_completion_length": 6, "val_num_generations": 4, "val_temperature": 1.0, "pass_reward": 2}
    rollout = RolloutCallback(rewards, engine=engine, **sampling)
    return L.Trainer(callbacks=[rollout, *callbacks], accelerator="cpu", logger=False, enable_progress_bar=False)


@pytest.mark.parametrize(("entry_point", "stage"), [("validate", "val"), ("test", "test")])
def test_named_sets_are_scored_without_training(transformers_engine, entry_point, stage):
    trainer, data = evaluator(transformers_engine, REWARDS), RolloutDataModule(**{stage: SETS}, chat=False)
    (metrics,) = getattr(trainer, entry_point)(make_module(algorithm="ppo"), datamodule=data)
    # Two of four pass.
    assert [metrics[f"{stage}/quiz/pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 / 2, 5 / 6, 1])
    assert metrics[f"{stage}/plain/pass@4"] == 0


def test_predict_returns_groups_and_needs_no_reward(transformers_engine):
    data = RolloutDataModule(test=tiny.make_rows(5), prompts_per_step=2, chat=False)
    batches = evaluator(transformers_engine, None, SaveEpisodes("out")).predict(make_module(), datamodule=data)
    assert [[group.prompt.index for group in batch.groups] for batch in batches] == [[0, 1], [2, 3], [4]]
    texts = [episode.text for batch in batches for group in batch.groups for episode in group.episodes]
    assert list(load_dataset("out/predict", split="train", cache_dir="cache")["completion"]) == texts


def test_episodes_are_written_once_and_datasets_opens_them(transformers_engine):
    module = make_module(algorithm=make_algorithm("grpo", num_iterations=2))
    data = {"train": SETS, "prompts_per_step": 1}
    run = fit(transformers_engine, module, data, {"reward_funcs": REWARDS}, [SaveEpisodes("out")], max_steps=8)
    saved = load_dataset("out/train", split="train", cache_dir="cache").to_list()
    episodes = [episode for _, batch in run.batches[::2] for episode in batch.groups[0].episodes]
    assert [(row["completion_ids"], row["reward"]) for row in saved] == [
        (one.token_ids, one.reward) for one in episodes
    ]
    assert {(row["set"], row["rewards/quiz/by_level"] is None) for row in saved} == {("plain", True), ("quiz", False)}
