import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rollout import PolicyGradient, make_algorithm
from lightning_rollout.algorithms import PRESETS
from lightning_rollout.algorithms.advantages import gae
from lightning_rollout.algorithms.credit import Trace, assign_credit
from lightning_rollout.algorithms.kl import KL_ESTIMATORS, adapted
from lightning_rollout.algorithms.losses import value_loss
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.monitoring.metrics import pass_at_k
from lightning_rollout.records import Completion, Episode, Group, Sampling

quick = settings(derandomize=True, deadline=None, database=None)
REWARDS = st.floats(-100, 100, width=32)


@quick
@given(REWARDS, st.integers(1, 20))
def test_equal_rewards_give_exactly_zero_advantage(reward, count):
    assert PolicyGradient().advantages([reward / 3] * count + [None]) == [0.0] * (count + 1)


@quick
@given(st.lists(REWARDS, min_size=2, max_size=16))
def test_advantages_are_standardised_and_unscored_episodes_change_nothing(rewards):
    values = torch.tensor(rewards, dtype=torch.float64)
    centred = values - values.mean()
    assert PolicyGradient().advantages([None, *rewards]) == pytest.approx(
        [0, *(centred / (values.std() + 1e-4)).tolist()], abs=1e-6
    )
    assert PolicyGradient(advantage="centred").advantages(rewards) == pytest.approx(centred.tolist(), abs=1e-6)


def test_importance_weights_are_truncated_and_a_non_finite_logprob_does_not_spread():
    sampled = [-2.0, -1.5, -9.0, math.nan, -math.inf]
    (microbatch,) = pack([Sample([Completion([0], [1] * 5, sampled, "stop", 0)], 2.0)], Sampling(1), 0.25, 10)
    logprobs = torch.full((5,), -2.0, requires_grad=True)
    PolicyGradient(importance_sampling_clip_max=3).loss(logprobs, microbatch).backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5 * weight for weight in (1, math.exp(-0.5), 3, 1, 1)])


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1.0]
    assert pass_at_k(4, 0, 4) == 0


def test_leave_one_out():
    assert make_algorithm("rloo").advantages([1.0, None, 2.0, 6.0]) == pytest.approx([1 - 4, 0, 2 - 3.5, 6 - 1.5])


def test_gae_by_hand():
    # The errors are 0 + 0.5 * 2 - 1 = 0, 1 + 0.5 * 3 - 2 = 0.5 and 4 - 3 = 1. Each step back weighs 0.5 * 0.8.
    advantages = gae(torch.tensor([0.0, 1, 4]), torch.tensor([1.0, 2, 3]), gamma=0.5, lam=0.8)
    assert advantages.tolist() == pytest.approx([0.4 * 0.9, 0.5 + 0.4, 1])


def test_the_value_loss_is_the_worse_of_clipped_and_unclipped():
    values = torch.tensor([1.0, -1.0, 0.1], requires_grad=True)
    losses = value_loss(values, torch.zeros(3), torch.full((3,), 2.0), clip=0.2)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([1.8**2 / 2, 3**2 / 2, 1.9**2 / 2])
    assert values.grad.tolist() == pytest.approx([0, -3, -1.9])


def test_the_kl_estimators_average_to_the_kl():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.45, 0.33, 0.22])
    log_ratio = (policy / reference).log()
    k1, k2, k3 = ((policy * estimator(log_ratio)).sum().item() for estimator in KL_ESTIMATORS.values())
    assert [k1, k3] == pytest.approx([0.5 * math.log(0.5 / 0.45) + 0.5 * math.log(0.3 / 0.33)] * 2, rel=1e-3)
    assert k2 == pytest.approx(k1, rel=0.02)


def test_the_kl_coefficient_moves_towards_its_target_by_at_most_a_fifth():
    assert [adapted(1.0, kl, 6.0, 50, 100) for kl in (0, 6.6, 60)] == pytest.approx([0.9, 1.05, 1.1])


def credit(name, values=None, **changes):
    """For two episodes: rewards of 1 and 3, and KLs of (0.5, 1) and (2,) at their tokens."""
    group = []
    for reward, kls in ((1.0, [0.5, 1.0]), (3.0, [2.0])):
        episode = Episode([Completion([0], [1] * len(kls), kls, "stop", 0)], "", reward=reward)
        tokens = {"old_logprobs": torch.tensor(kls), "ref_logprobs": torch.zeros(len(kls))}
        group.append(
            Trace(episode, reward, True, tokens | ({"values": torch.full((len(kls),), values)} if values else {}))
        )
    algorithm = make_algorithm(name, **changes)
    scored = Group(None, [trace.episode for trace in group])
    algorithm.assign_advantages(scored, [trace.reward for trace in group])
    assign_credit(algorithm, scored, group, algorithm.beta)
    return torch.cat([trace.tokens["advantages"] for trace in group]).tolist()


def test_each_way_of_giving_credit_by_hand():
    assert credit("rloo", beta=0.1) == pytest.approx([0.85 - 2.8, 0.85 - 2.8, 2.8 - 0.85])
    assert credit("reinforce_pp", beta=0.1) == pytest.approx([0.85, 0.9, 2.8])
    assert credit("ppo", values=0.5, beta=0.1, lam=0.5) == pytest.approx([-0.05 + 0.5 * 0.4, 0.9 - 0.5, 2.8 - 0.5])
    assert credit("distill", teacher="any") == pytest.approx([-0.5, -1, -2])


@quick
@given(st.sampled_from(list(PRESETS)), st.sampled_from([-1e4, 1e4]), st.floats(-9, 9))
def test_an_extreme_ratio_gives_a_finite_gradient_and_a_masked_token_none(name, old, advantage):
    completion = Completion([0], [1, 1], [-1.0, -1.0], "stop", 0)
    (microbatch,) = pack([Sample([completion], advantage), Sample([completion], 1e9, weight=0.0)], Sampling(2), 0.5, 10)
    microbatch.old_logprobs = microbatch.ref_logprobs = torch.full((4,), old)
    logprobs = torch.full((4,), -1.0, requires_grad=True)
    make_algorithm(name, **{"teacher": "any"} if name == "distill" else {}).loss(logprobs, microbatch).backward()
    assert logprobs.grad.isfinite().all()
    assert not logprobs.grad[2:].any()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("pop", {}, "must be one of"),
        ("grpo", {"epsilon_hi": 1}, "Did you mean 'epsilon_high'"),
        ("grpo", {"beta": "0.1"}, "`beta` must be at least 0"),
        ("grpo", {"kl_target": 6}, "need a `beta`"),
        ("grpo", {"critic": True}, "need a `gamma`"),
        ("grpo", {"beta": 0.1, "kl_estimator": "k1", "use_bias_correction_kl": False}, "no gradient on average"),
        ("grpo", {"aggregation": "mean"}, "`aggregation` must be one of"),
        ("distill", {}, "needs a teacher"),
    ],
)
def test_a_wrong_setting_is_named(name, changes, message):
    with pytest.raises(InputError, match=message):
        make_algorithm(name, **changes)
