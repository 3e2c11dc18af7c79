import asyncio
import re
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_rollout.errors import InputError, RewardError
from lightning_rollout.rewards import exact_match, format_reward, one_word, similarity
from lightning_rollout.rewards.functions import make_rewards
from tests.runs import fit
from tests.support.scoring import length, score, totals

CHAT = [{"role": "user", "content": "?"}]


def test_trls_own_rewards_run_unchanged():
    from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

    texts = [r"<think>x</think> \boxed{\frac{1}{2}}", r"\boxed{3}"]
    funcs = [accuracy_reward, think_format_reward, get_soft_overlong_punishment(20, 5)]
    assert totals(funcs, texts, [1, 0.5, 0.25], timeout=60, content=CHAT, solution=r"$0.5$") == [1.25, 0]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_trl_reward_gets_lists_and_can_log(isolate):
    def reward(prompts, completions, completion_ids, level, log_metric, log_extra):
        assert (prompts, completion_ids, level) == ([CHAT] * 2, [[7], [7, 7]], [3, 3])
        assert completions[1] == [{"role": "assistant", "content": "bb"}]
        assert threading.current_thread() is threading.main_thread()
        log_metric("mine", 2)
        log_extra("note", ["x", "y"])
        return np.array([1, 2])

    group = score(reward, content=CHAT, isolate=isolate, level=3, unused=0)
    assert [(episode.reward, episode.extras) for episode in group.episodes] == [(1, {"note": "x"}), (2, {"note": "y"})]
    assert group.metrics["mine"] == [2]


def test_async_rewards_run_together_and_may_be_objects():
    class Meets:
        async def __call__(self, completions):
            await barrier.wait()
            return torch.ones(len(completions))

    barrier = asyncio.Barrier(2)
    assert score([Meets(), Meets()], timeout=10).episodes[0].scores == {"Meets": 1, "Meets_2": 1}


@pytest.mark.parametrize(
    "columns", [{"reward_model": {"ground_truth": "bb"}}, {"ground_truth": "bb"}, {"answer": "bb"}]
)
def test_verls_compute_score_runs_unchanged(columns):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("set", {"index": 1, "num_turns": 2, "rollout_reward_scores": {}})
        return {"score": solution_str == ground_truth, "chars": len(solution_str), "pred": solution_str}

    async def async_score(solution_str, ground_truth, **kwargs):
        return 10.0

    group = score([compute_score, async_score], content=CHAT, data_source="set", extra_info={"index": 1}, **columns)
    assert [episode.reward for episode in group.episodes] == [10, 11]
    assert group.metrics["rewards/compute_score/chars"] == [1, 2]


def test_none_means_does_not_apply():
    assert totals([length, lambda completions: [None, 10]]) == [1, 12]
    assert totals(lambda completions: [None, float("nan")]) == [None, None]


@pytest.mark.parametrize("result", [[1], 1.0, None, [1, "1"], [1, float("inf")], [[1], [1]]])
def test_a_result_that_is_not_scores_names_the_function(result):
    def mine(completions):
        return result

    with pytest.raises(RewardError, match="'mine'"):
        score(mine)


def test_an_exception_names_the_function_and_the_row():
    async def judge(completions):
        raise TimeoutError("its own")

    with pytest.raises(RewardError, match=r"'judge' failed.* row 5: TimeoutError: its own"):
        score(judge, timeout=60)


def sleeps(completions):
    time.sleep(600)


def holds_the_gil(completions):
    re.match(r"(a+)+$", "a" * 99 + "b")


def swallows(completions):
    try:
        time.sleep(600)
    except BaseException:
        return [0, 0]


async def waits(completions):
    await asyncio.sleep(600)


@pytest.mark.parametrize("stuck", [sleeps, holds_the_gil, swallows, waits])
@pytest.mark.parametrize("isolate", [False, True])
def test_a_scorer_that_never_returns_is_stopped_counted_and_not_a_zero(stuck, isolate):
    with pytest.warns(UserWarning, match="was stopped"):
        group = score([length, stuck], timeout=0.3, isolate=isolate, max_failure_ratio=1)
    assert [episode.reward for episode in group.episodes] == [None, None]
    assert group.metrics[f"rewards/{stuck.__name__}/timeout_ratio"] == [1]


def test_a_group_is_scored_while_others_are_still_generating(transformers_engine, monkeypatch):
    async def last_waits_for_a_score(*args):
        calls.append(None)
        if len(calls) == 16:
            assert await asyncio.to_thread(scored.wait, 30)
        return await generate(*args)

    def reward(completions, trainer_state):
        scored.set()
        return [trainer_state.max_steps] * len(completions)

    calls, scored, generate = [], threading.Event(), transformers_engine.generate
    monkeypatch.setattr(transformers_engine, "generate", last_waits_for_a_score)
    assert fit(transformers_engine, rollout={"reward_funcs": reward}, max_steps=1).metrics[0]["reward"] == 1


def test_text_rewards():
    assert exact_match([" 007\n", "7", "b", "", "12"], ["007", "007", ["a", "b"], "", 12]) == [1, 0, 1, None, 1]
    assert similarity(["cat", "cart", "dog"], ["cat"] * 3) == [1, pytest.approx(6 / 7), 0]
    texts = ["<think>a\nb</think> 4", "4", "<think>a</think>", "<think><think>a</think> 4"]
    assert format_reward(texts) == [1, 0, 0, 0]
    assert totals(partial(format_reward, format_pattern="b+"), format_pattern="a column") == [0, 1]


def test_rewards_by_name():
    Path("mine.py").write_text("def twice(completions):\n    return [2] * len(completions)\n")
    assert totals(["mine.py:twice", "tests.support.scoring:length"]) == [3, 4]
    for name, message in (("exact", "Did you mean 'exact_match'"), ("mine.py:thrice", "thrice"), ("no.py:f", "no.py")):
        with pytest.raises(InputError, match=message):
            make_rewards(name, None)


def test_one_word_pays_for_no_wrong_answer():
    """A run that is paid for repeating the list learns that, and then its groups have no advantage to leave it by."""
    right = ["rock", " Rock.", '"rock"', "rock is last"]
    wrong = ["road lamp cow rock", "cow rock", "road", "rocket", ""]
    assert one_word(right, ["rock"] * 4) == [1, 1, 1, pytest.approx(1 / 3)]
    assert one_word(wrong, ["rock"] * 5) == [0] * 5
    assert one_word(["New York", "New", "x"], ["new york", "new york", None]) == [1, 0, None]
