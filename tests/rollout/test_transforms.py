"""A user's functions of whole groups: the transform, and the advantages."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from lightning_rollout import make_algorithm
from lightning_rollout.data.packing import Sample
from lightning_rollout.errors import InputError, LogprobGapError
from lightning_rollout.weights.export import Export
from tests import tiny
from tests.runs import fit, make_module


def assert_trains_on_just_its_episodes(run):
    samples = [Sample(episode.turns, episode.advantage) for episode in run.episodes]
    assert tiny.relative_error(run.gradients[0], tiny.padded_gradient(tiny.make_model(), samples)) < 1e-4


def test_what_a_transform_returns_is_trained_on_and_what_was_scored_is_logged(transformers_engine):
    def transform(group):
        group.metrics["seen"] = [len(group.episodes)]
        del group.episodes[3:]
        for place, episode in enumerate(group.episodes):
            episode.reward = 10.0 * place
        return group if group.prompt.index % 2 else None

    options = {"data": {"shuffle": False}, "max_steps": 1}
    plain = fit(transformers_engine, **options)
    run = fit(transformers_engine, rollout={"group_transform": transform}, **options)
    assert run.rows == [[1, 3]]
    assert [episode.advantage for episode in run.episodes] == pytest.approx([-1, 0, 1] * 2, abs=1e-4)
    assert_trains_on_just_its_episodes(run)
    logged = run.metrics[0]
    assert (logged["reward"], logged["frac_groups_dropped"], logged["seen"]) == (plain.metrics[0]["reward"], 0.5, 4)


def test_with_every_group_dropped_nothing_is_learnt_and_wrong_weights_are_still_found(transformers_engine):
    rollout = {"group_transform": lambda group: None}
    run = fit(transformers_engine, rollout=rollout)
    torch.testing.assert_close(run.module.model.state_dict(), tiny.make_model().state_dict(), atol=0, rtol=0)
    weights = Export.weights

    def scrambled(*args, **kwargs):
        return (shard._replace(values=shard.values.flip(0)) for shard in weights(*args, **kwargs))

    with mock.patch.object(Export, "weights", scrambled), pytest.raises(LogprobGapError):
        fit(transformers_engine, rollout=rollout)


@pytest.mark.parametrize(
    "transform, message",
    [
        (lambda group: group.varies, "a group, or None"),
        (lambda group: replace(group, prompt=replace(group.prompt)), "keep a group's prompt"),
        (lambda group: replace(group, episodes=[replace(group.episodes[0], reward=float("nan"))]), "the reward nan"),
        (3, "must be a function"),
        ("missing.py:function", "could not be loaded"),
    ],
)
def test_a_wrong_transform_is_named(transformers_engine, transform, message):
    with pytest.raises(InputError, match=message):
        fit(transformers_engine, rollout={"group_transform": transform})


def test_an_advantage_function_gets_the_whole_group(transformers_engine):
    def by_row_and_length(group, rewards):
        pairs = zip(group.episodes, rewards, strict=True)
        return [group.prompt.columns["number"] + reward - episode.num_tokens for episode, reward in pairs]

    module = make_module(algorithm=make_algorithm("grpo", group_advantage=by_row_and_length))
    run = fit(transformers_engine, module, max_steps=1)
    for group in run.batches[0][1].groups:
        assert all(one.advantage == group.prompt.index + one.reward - one.num_tokens for one in group.episodes)
    assert_trains_on_just_its_episodes(run)


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_pp"])
def test_it_runs_once_for_each_trained_group_and_can_stand_in_for_a_preset(transformers_engine, name):
    preset = make_algorithm(name)
    rows = []

    def as_the_preset(group, rewards):
        rows.append(group.prompt.index)
        return preset.advantages(rewards)

    data = {"val": tiny.make_rows(2)}
    run = fit(transformers_engine, make_module(algorithm=make_algorithm(name, group_advantage=as_the_preset)), data)
    assert rows == [row for batch in run.rows for row in batch]
    expected = fit(transformers_engine, make_module(algorithm=preset), data)
    torch.testing.assert_close(run.module.state_dict(), expected.module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("result", [[0.0], None, [0, 0, 0, None], [0, 0, 0, float("inf")]])
def test_wrong_advantages_are_named(transformers_engine, result):
    module = make_module(algorithm=make_algorithm("grpo", group_advantage=lambda group, rewards: result))
    with pytest.raises(InputError, match="a finite number for each of the 4 episodes"):
        fit(transformers_engine, module)


def test_two_advantage_functions_are_refused():
    with pytest.raises(InputError, match="Give only one"):
        make_algorithm("grpo", advantage=list, group_advantage=max)
