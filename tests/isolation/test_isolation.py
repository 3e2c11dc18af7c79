"""Rewards and tools that raise, hang or kill their process."""

import asyncio
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import psutil
import pytest

from lightning_rollout.errors import InputError, RewardError, WorkflowError
from tests.runs import fit
from tests.support import agents
from tests.support.episodes import contents, play
from tests.support.scoring import totals

BONUS = 1


def misbehave(how):
    if how == "raises":
        raise KeyError("broken")
    if how == "exits":
        sys.exit(0)
    if how == "hangs":
        child = subprocess.Popen(["sleep", "600"])
        Path("child").write_text(str(child.pid))
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(600)
    if how == "segfaults":
        ctypes.string_at(0)
    os._exit(3)


FAULTS = {
    "raises": "KeyError: 'broken'",
    "exits": "SystemExit: 0",
    "hangs": "`reward_timeout`|TimeoutError",
    "segfaults": "killed by signal 11",
    "dies": "exited with status 3",
}


@pytest.mark.parametrize("how", FAULTS)
def test_a_reward_that_fails_on_one_row_is_counted_and_never_a_zero(transformers_engine, how):
    def flaky(completions, number):
        return misbehave(how) if number[0] == 1 else [len(text) for text in completions]

    before = psutil.Process().children()
    with pytest.warns(UserWarning, match=f"'flaky' failed.*row 2: .*({FAULTS[how]})"):
        rollout = {"reward_funcs": flaky, "reward_timeout": 1, "isolate": True}
        run = fit(transformers_engine, data={"shuffle": False}, rollout=rollout)
    assert [episode.reward is None for episode in run.episodes] == [False] * 4 + [True] * 4 + [False] * 24
    assert not any(episode.advantage for episode in run.episodes[4:8])
    counted = f"rewards/flaky/{'timeout' if how == 'hangs' else 'error'}_ratio"
    assert [metrics[counted] for metrics in run.metrics] == [0.25, 0]
    assert psutil.Process().children() == before
    if how == "hangs":
        stat = Path(f"/proc/{Path('child').read_text()}/stat")
        assert not stat.exists() or ") Z " in stat.read_text()


@pytest.mark.parametrize("how", ["raises", "dies"])
def test_the_run_stops_when_most_of_a_rewards_calls_fail(transformers_engine, how):
    def flaky(completions, trainer_state):
        return misbehave(how) if trainer_state.global_step else [1] * len(completions)

    with pytest.warns(UserWarning), pytest.raises(RewardError, match=f"8 of 12 calls .*'flaky'.*{FAULTS[how]}"):
        fit(transformers_engine, rollout={"reward_funcs": flaky, "isolate": True}, max_steps=9)


@pytest.mark.parametrize("how", FAULTS)
def test_a_tool_that_fails_once_is_counted_and_the_model_is_told(transformers_engine, how):
    def add(a: int, b: int):
        try:
            Path("once").touch(exist_ok=False)
        except FileExistsError:
            return a + b
        misbehave(how)

    with pytest.warns(UserWarning, match="1 tool calls failed"):
        run = play(transformers_engine, tools=[add], tool_timeout=2, isolate=True)
    results = contents(run, "tool")
    assert len([text for text in results if re.search(FAULTS[how], text)]) == 1 and results.count("3") > 1


def test_the_run_stops_when_most_tool_calls_fail_but_not_for_the_models_own_mistakes(transformers_engine):
    def add(first: int):
        return first

    run = play(transformers_engine, tools=[add], steps=2, num_generations=16)
    assert run.metrics[0]["tools/failure_frequency"] == 1
    with pytest.raises(WorkflowError, match=r"tool calls failed.*'fail' ended with OSError: w7"):
        play(transformers_engine, tools=[agents.fail], steps=9, num_generations=16)


def test_slow_tools_get_a_worker_each(transformers_engine):
    def add(a: int, b: int):
        Path(f"worker-{os.getpid()}").touch()
        while len(list(Path().glob("worker-*"))) < 3:
            time.sleep(0.01)
        return a + b

    run = play(transformers_engine, tools=[add], tool_timeout=30, isolate=True)
    assert contents(run, "tool").count("3") >= 3


async def async_exit(completions):
    sys.exit(0)


@pytest.mark.parametrize("func", [async_exit, lambda completions: sys.exit(0)])
def test_an_exit_in_the_trainers_process_is_a_failure_too(func):
    with pytest.raises(RewardError, match="SystemExit"):
        totals(func)


def test_a_function_with_state_keeps_it_unless_it_is_sent_away():
    def remembers(completions):
        seen.append(len(completions))
        return [os.getpid()] * len(completions)

    seen = []
    assert totals(remembers) == [os.getpid()] * 2 and seen == [2]
    assert totals(remembers, isolate=True) != [os.getpid()] * 2 and seen == [2]
    Path("mine.py").write_text("WORDS = ['a']\ndef count(completions):\n    return [len(WORDS)] * 2\n")
    assert totals("mine.py:count", isolate=True) == [1, 1]


def test_a_constant_that_is_rebound_during_a_run_reaches_the_worker(transformers_engine, monkeypatch):
    class Raises(L.Callback):
        def on_train_batch_end(self, *_):
            monkeypatch.setitem(globals(), "BONUS", BONUS + 1)

    def bonus(completions):
        return [BONUS * (os.getpid() != trainer)] * len(completions)

    trainer = os.getpid()
    run = fit(transformers_engine, rollout={"reward_funcs": bonus, "isolate": True}, callbacks=[Raises()])
    assert [metrics["reward"] for metrics in run.metrics] == [1, 2]


def test_a_row_that_holds_an_object_is_scored_where_the_object_is():
    class Checker:
        calls = 0

        def __call__(self):
            self.calls += 1
            return 1

    assert totals(lambda checker: [one() for one in checker], checker=(own := Checker())) == [1, 1] and own.calls == 2


def test_a_reward_sees_what_its_script_did_to_the_interpreter(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", "7"])
    assert totals(lambda completions: [int(sys.argv[1])] * 2) == [7, 7]


def test_reward_workers_run_that_many_calls_at_once(transformers_engine):
    def meets(completions):
        Path(f"worker-{os.getpid()}").touch()
        while len(list(Path().glob("worker-*"))) < 4:
            time.sleep(0.01)
        return [os.getpid()] * len(completions)

    rollout = {"reward_funcs": meets, "reward_workers": 4, "reward_timeout": 60}
    run = fit(transformers_engine, data={"prompts_per_step": 8}, rollout=rollout, max_steps=1)
    assert len({episode.reward for episode in run.episodes} - {None, os.getpid()}) == 4
    with pytest.raises(InputError, match="forbids"):
        fit(transformers_engine, rollout=rollout | {"isolate": False})


@pytest.mark.parametrize("isolate", [None, True])
def test_a_reward_that_always_hangs_stops_the_run_at_its_third_call(transformers_engine, isolate):
    def hangs(completions):
        time.sleep(600)

    rollout = {"reward_funcs": hangs, "reward_timeout": 0.2, "isolate": isolate}
    with pytest.raises(RewardError, match=r"3 of 3 calls .*`reward_timeout`"):
        fit(transformers_engine, data={"prompts_per_step": 12}, rollout=rollout)


def test_failures_that_come_sooner_than_the_successes_do_not_stop_the_run(transformers_engine):
    async def quick_to_fail(completions, number):
        arrived.append(number[0])
        while len(arrived) < 12 or (number[0] > 3 and len(failed) < 4):
            await asyncio.sleep(0.01)
        if number[0] <= 3:
            failed.append(number[0])
            raise KeyError("broken")
        return [1] * len(completions)

    arrived, failed = [], []
    with pytest.warns(UserWarning, match="4 calls of reward"):
        fit(transformers_engine, None, {"prompts_per_step": 12}, {"reward_funcs": quick_to_fail}, max_steps=1)
