"""A user's sampler of prompts."""

import os
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rollout import Endpoint, RolloutDataModule, make_algorithm
from lightning_rollout.errors import InputError
from tests import tiny
from tests.runs import fit, make_module
from tests.support.samplers import Curriculum


def groups_of(run):
    return [group for _, batch in run.batches for group in batch.groups]


def saving(engine, *args, **options):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    return fit(engine, *args, callbacks=[saver], enable_checkpointing=True, **options)


def test_its_choices_are_trained_on_and_it_sees_their_rewards(transformers_engine):
    sampler = Curriculum()
    run = fit(transformers_engine, data={"sampler": sampler, "val": tiny.make_rows(3)}, max_steps=5)
    assert [group.prompt.index for group in groups_of(run)] == sampler.chosen and len(sampler.chosen) == 20
    trained = [(group.prompt.index, [episode.reward for episode in group.episodes]) for group in groups_of(run)]
    assert sampler.observed == trained


def test_a_row_that_is_chosen_twice_gets_other_samples(transformers_engine):
    class Same(Curriculum):
        def next(self, count, rng):
            return [3] * count

    run = fit(transformers_engine, data={"sampler": Same()}, max_steps=1)
    assert run.rows == [[3] * 4]
    assert len({str([episode.token_ids for episode in group.episodes]) for group in groups_of(run)}) == 4


def test_it_replaces_and_observes_the_prompts_of_dynamic_sampling(transformers_engine):
    def varies_on_even_rows(completion_ids, number):
        return [float(place % 2 and row % 2 == 0) for place, row in enumerate(number)]

    sampler = Curriculum()
    module = make_module(algorithm=make_algorithm("grpo", max_resamples=8))
    run = fit(transformers_engine, module, {"sampler": sampler}, {"reward_funcs": varies_on_even_rows})
    assert all(row % 2 == 0 for batch in run.rows for row in batch) and len(sampler.chosen) > 8
    assert [index for index, _ in sampler.observed] == sampler.chosen


@pytest.mark.parametrize("iterations, accumulation", [(1, 1), (1, 2), (2, 1)])
def test_a_resumed_run_is_the_unbroken_one(transformers_engine, iterations, accumulation):
    def run(launch, **options):
        module = make_module(algorithm=make_algorithm("grpo", num_iterations=iterations))
        data = {"sampler": Curriculum(), "train": tiny.make_rows(16)}
        return launch(transformers_engine, module, data, max_steps=4, accumulate_grad_batches=accumulation, **options)

    unbroken = run(saving)
    resumed = run(fit, ckpt_path="step=1.ckpt")
    assert resumed.data.sampler.observed == unbroken.data.sampler.observed
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), atol=0, rtol=0)


def test_a_rollout_that_a_signal_drops_leaves_no_trace_in_the_checkpoint(transformers_engine):
    def ends_the_second_rollout(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return tiny.low_tokens(completion_ids)

    interrupted = Curriculum()
    with pytest.raises(SystemExit):
        fit(
            transformers_engine,
            data={"sampler": interrupted},
            rollout={"reward_funcs": ends_the_second_rollout},
            callbacks=[ModelCheckpoint(".", "stopped", every_n_train_steps=100)],
            enable_checkpointing=True,
        )
    assert len(interrupted.chosen) == 8
    resumed = fit(transformers_engine, data={"sampler": Curriculum()}, ckpt_path="stopped.ckpt").data.sampler
    unbroken = fit(transformers_engine, data={"sampler": Curriculum()}).data.sampler
    assert (resumed.chosen, resumed.observed) == (unbroken.chosen, unbroken.observed)


@pytest.mark.parametrize("staleness_after", [2, 0])
def test_under_staleness_no_choice_is_lost_or_made_twice_across_a_resume(transformers_engine, staleness_after):
    first = saving(transformers_engine, data={"sampler": Curriculum()}, rollout={"max_staleness": 2})
    assert len(first.data.sampler.chosen) > len(first.data.sampler.observed) == 8
    sampler = Curriculum()
    rollout = {"max_staleness": staleness_after}
    second = fit(transformers_engine, data={"sampler": sampler}, rollout=rollout, ckpt_path="step=2.ckpt", max_steps=6)
    trained = groups_of(first) + groups_of(second)
    assert all(group.prompt.index == sampler.chosen[group.prompt.epoch] for group in trained)
    assert len({group.prompt.epoch for group in trained}) == len(trained) == 24
    assert {group.prompt.epoch for group in trained} >= set(range(len(first.data.sampler.chosen)))
    assert Counter(index for index, _ in sampler.observed) == Counter(group.prompt.index for group in trained)


def test_other_data_or_another_class_begins_afresh(transformers_engine):
    class Another(Curriculum):
        pass

    saving(transformers_engine, data={"sampler": Curriculum()}, max_steps=1)
    for data in ({"sampler": Another()}, {"sampler": Curriculum(), "train": tiny.make_rows(5)}):
        assert len(fit(transformers_engine, data=data, ckpt_path="step=1.ckpt").data.sampler.chosen) == 4
    assert len(fit(transformers_engine, ckpt_path="step=1.ckpt").rows) == 1


@pytest.mark.parametrize(
    "method, result, message",
    [
        ("next", [0], "a list of 4 indices"),
        ("next", None, "a list of 4 indices"),
        ("next", [0, 1, 2, 12], "from 0 to 11"),
        ("next", [0, 1, 2, -1], "from 0 to 11"),
        ("next", [0, 1, 2, 0.5], "from 0 to 11"),
        ("state_dict", {"counts": np.zeros(3)}, "holds a ndarray"),
    ],
)
def test_a_wrong_result_is_named(transformers_engine, method, result, message):
    wrong = type("Wrong", (Curriculum,), {method: lambda *_: result})
    with pytest.raises(InputError, match=f"Wrong.{method}.*{message}"):
        fit(transformers_engine, data={"sampler": wrong()})


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"sampler": object()}, "lacks"),
        ({"sampler": Curriculum}, "is a class"),
        ({"shuffle": False}, "leave out `shuffle`"),
        ({"train": {"a": {"source": tiny.make_rows(2), "weight": 2}}}, "`weight`"),
        ({"train": Endpoint()}, "takes no `sampler`"),
    ],
)
def test_settings_that_it_would_overrule_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        RolloutDataModule(**{"train": tiny.make_rows(2), "sampler": Curriculum()} | arguments)
