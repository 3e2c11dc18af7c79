"""Partial rollouts on a colocated engine, and the window that they share with asynchronous training."""

import asyncio
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rollout import make_algorithm
from lightning_rollout.errors import InputError, LogprobGapError
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.weights.export import Export
from tests import tiny
from tests.runs import Recorder, fit, make_module


class TimedWake:
    """Each prompt takes as long as it is told to."""

    def __init__(self, durations):
        self._durations = durations
        self.now, self.rollout, self.begun = 0, 0, {}

    def start(self, prompts):
        self.begun |= dict.fromkeys(prompts, self.rollout)
        return {place: self.now + self._durations[place % len(self._durations)] for place in prompts}

    def finish(self, running, choose):
        while (chosen := choose({place for place, end in running.items() if end <= self.now})) is None:
            self.now = min(end for end in running.values() if end > self.now)
        return chosen, {}


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.sampled_from([1, 2, 3, 50, 1000]), min_size=1, max_size=20),
    st.integers(1, 4),
    st.none() | st.integers(0, 30),
    st.lists(st.integers(1, 6), min_size=1, max_size=2),
    st.booleans(),
)
def test_no_prompt_is_too_old_dropped_or_trained_twice(durations, bound, ahead, sizes, overlaps):
    window, turn, trained = StalenessScheduler(bound, ahead, overlaps), TimedWake(durations), []
    for turn.rollout in range(12):
        size = sizes[turn.rollout % len(sizes)]
        taken, _ = window.take(turn, list, 0, size)
        assert len(taken) == size or (len(taken) > size and len(set(sizes)) > 1)
        trained += taken
        assert {place for place, begun in turn.begun.items() if turn.rollout - begun >= bound} <= set(trained)
    assert len(set(trained)) == len(trained) and sorted(turn.begun) == list(range(len(turn.begun)))


def test_a_slow_prompt_does_not_hold_up_the_rollouts_that_can_do_without_it():
    window, turn = StalenessScheduler(2, None, overlaps=False), TimedWake([1000, *[1] * 99])
    for turn.rollout, expected in enumerate([[1, 2], [3, 4], [0, 5]]):
        assert window.take(turn, list, 0, 2)[0] == expected
        assert (turn.now < 1000) == (0 not in expected)


class Snapshots(Recorder):
    def on_train_batch_start(self, trainer, module, *_):
        self.batches.append({name: tensor.clone() for name, tensor in module.model.state_dict().items()})


def test_a_long_answer_goes_on_under_new_weights_and_each_token_keeps_its_own_logprob(engine, monkeypatch):
    async def long_for_some(request, watch):
        long = request.sampling.max_tokens > 4 and request.prompt_ids[1] % 4 == 0
        return await generate(replace(request, sampling=replace(request.sampling, stop_ids=() if long else ALL)), watch)

    generate, ALL, snapshots = engine.generate, tuple(range(tiny.VOCABULARY)), Snapshots()
    monkeypatch.setattr(engine, "generate", long_for_some)
    rollout = {"max_staleness": 3, "max_completion_length": 230, "num_generations": 2}
    data = {"train": tiny.make_rows(40), "prompts_per_step": 2}
    run = fit(engine, make_module(learning_rate=0.02), data, rollout, [snapshots], max_steps=8)
    spanning = [episode.turns[0] for episode in run.episodes if episode.turns[0].resumed]
    assert spanning and max(metrics["weights/staleness"] for metrics in run.metrics) in (1, 2, 3)
    model = tiny.make_model()
    for turn in spanning:
        assert len(turn.token_ids) in range(226, 231) or turn.finish_reason == "stop"
        for version in set(turn.token_versions.tolist()):
            model.load_state_dict(snapshots.batches[version])
            (logprobs,), own = tiny.padded_logprobs(model, [turn]), turn.token_versions == version
            assert (logprobs.detach().numpy() - turn.logprobs)[own] == pytest.approx(0, abs=0.01)


def test_a_resumed_run_trains_every_prompt_once(transformers_engine, monkeypatch):
    async def out_of_order(request, watch):
        await asyncio.sleep(0.5 * (list(request.prompt_ids) == slow))
        return await generate(request, watch)

    generate, slow = transformers_engine.generate, tiny.make_tokenizer().encode(tiny.make_rows(2)[1]["prompt"])
    monkeypatch.setattr(transformers_engine, "generate", out_of_order)
    options = {"data": {"train": tiny.make_rows(60), "shuffle": False}, "rollout": {"max_staleness": 2}}
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    first = fit(transformers_engine, callbacks=[saver], enable_checkpointing=True, max_steps=2, **options)
    second = fit(transformers_engine, ckpt_path="step=1.ckpt", max_steps=6, **options)
    rows = [row for step in first.rows[:1] + second.rows for row in step]
    assert first.rows[0] != [0, 1, 2, 3] and len(set(rows)) == len(rows) == 24 and set(range(20)) <= set(rows)


def test_wrong_weights_are_found_even_when_every_trained_token_is_stale(transformers_engine, monkeypatch):
    def scrambled_later(*args, **kwargs):
        syncs.append(None)
        return (one._replace(values=one.values.flip(0)) if len(syncs) > 1 else one for one in weights(*args, **kwargs))

    def slow(completions):  # so that all that is ahead finishes under the first weights
        time.sleep(0.05)
        return list(range(len(completions)))

    syncs, weights, seen = [], Export.weights, Recorder()
    monkeypatch.setattr(Export, "weights", scrambled_later)
    with pytest.raises(LogprobGapError, match="After 1 steps"):
        fit(
            transformers_engine,
            rollout={"max_staleness": 1, "prompts_ahead": 4, "reward_funcs": slow},
            callbacks=[seen],
        )
    assert {turn.version for episode in seen.episodes for turn in episode.turns} == {0}


def test_stale_tokens_need_a_correction(transformers_engine):
    module = make_module(algorithm=make_algorithm("grpo", importance_sampling_mode=None))
    with pytest.raises(InputError, match="importance_sampling_mode"):
        fit(transformers_engine, module, rollout={"max_staleness": 1})
