import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rollout import GRPO
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.training.metrics import pass_at_k

quick = settings(derandomize=True, deadline=None, database=None)
REWARDS = st.floats(-100, 100, width=32)


@quick
@given(REWARDS, st.integers(1, 20))
def test_equal_rewards_give_exactly_zero_advantage(reward, count):
    assert GRPO().advantages([reward / 3] * count + [None]) == [0.0] * (count + 1)


@quick
@given(st.lists(REWARDS, min_size=2, max_size=16))
def test_advantages_are_standardised_and_unscored_episodes_change_nothing(rewards):
    values = torch.tensor(rewards, dtype=torch.float64)
    centred = values - values.mean()
    assert GRPO().advantages([None, *rewards]) == pytest.approx(
        [0, *(centred / (values.std() + 1e-4)).tolist()], abs=1e-6
    )
    assert GRPO(scale_rewards="none").advantages(rewards) == pytest.approx(centred.tolist(), abs=1e-6)


def test_importance_weights_are_truncated_and_a_non_finite_logprob_does_not_spread():
    sampled = [-2.0, -1.5, -9.0, math.nan, -math.inf]
    (microbatch,) = pack([Sample(Completion([0], [1] * 5, sampled, "stop", 0), 2.0)], Sampling(1), 0.25, 10)
    logprobs = torch.full((5,), -2.0, requires_grad=True)
    GRPO(importance_sampling_clip_max=3).loss(logprobs, microbatch).backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5 * weight for weight in (1, math.exp(-0.5), 3, 1, 1)])


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1.0]
    assert pass_at_k(4, 0, 4) == 0
