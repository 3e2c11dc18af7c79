"""A colocated engine that is killed or hangs."""

import signal
from contextlib import closing
from itertools import count

import psutil
import pytest
import torch

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.engines.process.client import EngineProcess
from lightning_rollout.errors import EngineError
from lightning_rollout.records import Sampling
from tests import tiny
from tests.runs import fit

CALLS = {"generation": ("generate", 20), "sync": ("load_weights", 1), "sleep": ("sleep", 1)}


def signal_at(monkeypatch, plan, victim=lambda descendants: descendants[0]):
    """`plan` has a signal for the nth call of a method. Returns the list to which each that is sent is added."""
    enqueue, counts, sent = EngineProcess._enqueue, {method: count() for method, _ in plan}, []

    def signalling(process, method, args):
        if method in counts and (number := plan.get((method, next(counts[method])))):
            victim(psutil.Process(process.pid).children(recursive=True)).send_signal(number)
            sent.append(number)
        return enqueue(process, method, args)

    monkeypatch.setattr(EngineProcess, "_enqueue", signalling)
    return sent


def assert_same_run(run, unbroken):
    assert [episode.token_ids for episode in run.episodes] == [episode.token_ids for episode in unbroken.episodes]
    torch.testing.assert_close(run.gradients, unbroken.gradients, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def impatient_engine():
    with closing(
        TransformersEngine(health_timeout=3, max_restarts=1, max_batch_tokens=1 << 20, buffer_bytes=5000)
    ) as engine:
        engine.start(tiny.make_model(), 512)
        yield engine


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
@pytest.mark.parametrize("during", CALLS)
def test_it_is_restarted_with_current_weights_and_the_run_is_unchanged(impatient_engine, during, number, monkeypatch):
    unbroken = fit(impatient_engine, max_steps=3)
    sent = signal_at(monkeypatch, {CALLS[during]: number})
    with pytest.warns(UserWarning, match="is gone" if number == signal.SIGKILL else "no sign of life for 3 s"):
        assert_same_run(fit(impatient_engine, max_steps=3), unbroken)
    assert sent == [number]


def test_prompts_that_are_ahead_of_the_trainer_outlive_the_engine(impatient_engine, monkeypatch):
    signal_at(monkeypatch, {("generate", 40): signal.SIGKILL})
    with pytest.warns(UserWarning, match="started again"):
        run = fit(
            impatient_engine,
            data={"train": tiny.make_rows(40), "shuffle": False},
            rollout={"max_staleness": 2},
            max_steps=5,
        )
    trained = [row for rows in run.rows for row in rows]
    assert len(set(trained)) == 20 and set(range(12)) <= set(trained)


def test_a_generation_that_takes_longer_than_the_limit_is_no_hang(impatient_engine):
    tiny.wake(impatient_engine, tiny.make_model())
    pid = impatient_engine.process.pid
    # They end together, so no result arrives for seconds.
    completions = tiny.generate(impatient_engine, [[2]] * 512, Sampling(500, top_p=0.9))
    assert {len(one.token_ids) for one in completions} == {500} and impatient_engine.process.pid == pid


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_vllm_is_restarted_when_only_its_core_fails(vllm_engine, number, monkeypatch):
    def core(descendants):
        return next(one for one in descendants if "EngineCor" in one.name())

    unbroken = fit(vllm_engine, max_steps=3)
    monkeypatch.setattr(vllm_engine.process, "patience", 10)
    signal_at(monkeypatch, {CALLS["generation"]: number}, core)
    with pytest.warns(UserWarning, match="is gone" if number == signal.SIGKILL else "no sign of life"):
        assert_same_run(fit(vllm_engine, max_steps=3), unbroken)


def test_an_engine_that_keeps_dying_ends_the_run_with_the_cause_and_its_log(monkeypatch):
    sent, before = (
        signal_at(monkeypatch, {("load_weights", n): signal.SIGKILL for n in range(9)}),
        psutil.Process().children(),
    )
    with pytest.warns(UserWarning), pytest.raises(EngineError, match=r"(?s)after 1 restarts.*engine-0.log.*status -9"):
        fit(TransformersEngine(max_restarts=1))
    assert len(sent) == 2 and psutil.Process().children() == before


def test_the_limits_reach_vllms_engine_and_not_vllm():
    engine = VLLMEngine(max_restarts=7, health_timeout=9)
    assert (engine.max_restarts, engine.health_timeout, engine.engine_args) == (7, 9, {})
