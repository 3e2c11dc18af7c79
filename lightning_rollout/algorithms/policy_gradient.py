"""One algorithm whose parts are settings. The presets only choose them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_rollout.algorithms import losses
from lightning_rollout.algorithms.advantages import ESTIMATORS, Estimator, Rewards, overlong_penalty
from lightning_rollout.algorithms.aggregation import AGGREGATIONS, Aggregation, Totals
from lightning_rollout.algorithms.kl import KL_ESTIMATORS, KLEstimator
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.records import Episode, Group, MicroBatch

GroupAdvantage = Callable[[Group, Rewards], Sequence[float]]
_NEED_A_GROUP = ("standardised", "centred", "leave_one_out")
_NOT_NEGATIVE = (
    "epsilon",
    "epsilon_high",
    "beta",
    "entropy_coef",
    "importance_sampling_clip_min",
    "vf_coef",
    "cliprange_value",
)
_SHARES = ("gamma", "lam", "overlong_buffer")
_POSITIVE = ("kl_target", "sapo_temperature_pos", "sapo_temperature_neg")


@dataclass(frozen=True, kw_only=True)
class PolicyGradient:
    """A policy-gradient algorithm. docs/algorithms.md describes the settings.

    A part is a name, or a function of your own.

    Example::

        algorithm = PolicyGradient(advantage="leave_one_out", epsilon_high=0.28, beta=0.01)
        model = PolicyModule("Qwen/Qwen2.5-0.5B-Instruct", algorithm=algorithm)
    """

    advantage: str | Estimator = "standardised"
    group_advantage: GroupAdvantage | None = None  # takes the place of `advantage`
    overlong_buffer: float = 0.0
    mask_truncated_completions: bool = False
    max_resamples: int = 0
    # With a `gamma`, the group's estimate becomes the last token's reward, and each token gets its own advantage.
    gamma: float | None = None
    lam: float = 1.0
    whiten: bool = False
    critic: Any = False  # True starts it from the policy; or a name or a model
    vf_coef: float = 0.5
    cliprange_value: float = 0.2

    policy_loss: str | losses.PolicyLoss = "clipped"
    ratio_level: str = "token"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    aggregation: str | Aggregation = "token"
    entropy_coef: float = 0.0
    num_iterations: int = 1
    num_minibatches: int = 1

    beta: float = 0.0
    kl_in: str = "loss"
    kl_estimator: str | KLEstimator = "k3"
    use_bias_correction_kl: bool = True
    kl_target: float | None = None
    kl_horizon: int = 10_000
    reference: Any = None  # a name or a model; by default the policy before training

    importance_sampling_mode: str | None = "token_truncate"
    importance_sampling_clip_min: float = 0.0
    importance_sampling_clip_max: float = 3.0

    def __post_init__(self) -> None:
        self._choose("advantage", ESTIMATORS, or_function=True)
        self._choose("policy_loss", ("clipped", "cispo", "sapo"), or_function=True)
        self._choose("aggregation", AGGREGATIONS, or_function=True)
        self._choose("kl_estimator", KL_ESTIMATORS, or_function=True)
        self._choose("ratio_level", losses.RATIO_LEVELS)
        self._choose("importance_sampling_mode", losses.CORRECTIONS)
        self._choose("kl_in", ("loss", "reward"))
        for name in ("num_iterations", "num_minibatches", "kl_horizon"):
            require_count(name, getattr(self, name))
        require_count("max_resamples", self.max_resamples, minimum=0)
        self._require(_NOT_NEGATIVE, "at least 0", lambda value: value >= 0)
        self._require(_SHARES, "from 0 to 1", lambda value: 0 <= value <= 1)
        self._require(_POSITIVE, "above 0", lambda value: value > 0)
        self._require(["importance_sampling_clip_max"], "at least 1", lambda value: value >= 1)
        if self.group_advantage is not None and not callable(self.group_advantage):
            raise InputError(f"`group_advantage` must be a function, not {self.group_advantage!r}.")
        has_own_estimator = callable(self.advantage) or type(self).advantages is not PolicyGradient.advantages
        if self.group_advantage and has_own_estimator:
            raise InputError("`group_advantage` takes the place of an `advantage` function. Give only one.")
        if self.gamma is None and (self.critic or self.lam != 1):
            raise InputError("A `critic` and `lam` need a `gamma`.")
        if (self.kl_in, self.kl_estimator, self.use_bias_correction_kl) == ("loss", "k1", False):
            raise InputError("k1 in the loss has no gradient on average without `use_bias_correction_kl`.")
        if not self.beta and (self.kl_target is not None or self.reference is not None):
            raise InputError("`kl_target` and `reference` need a `beta` above 0.")

    @property
    def updates_per_rollout(self) -> int:
        return self.num_iterations * self.num_minibatches

    @property
    def advantages_are_final(self) -> bool:
        """Whether a group's rewards alone decide them."""
        return self.gamma is None and not self.whiten and not (self.beta and self.kl_in == "reward")

    @property
    def kl_enters_baseline(self) -> bool:
        """Whether an episode's KL penalty joins its reward before the group's rewards are compared."""
        return self.gamma is None and bool(self.beta) and self.kl_in == "reward"

    @property
    def estimator(self) -> str | None:
        """The name of the advantage estimator, or None for a user's function."""
        return self.advantage if isinstance(self.advantage, str) and not self.group_advantage else None

    @property
    def uses_rewards(self) -> bool:
        return self.estimator != "ignored"

    @property
    def zero_advantage_is_idle(self) -> bool:
        """Whether a sample without an advantage adds nothing to the gradient."""
        known_loss = type(self).loss is PolicyGradient.loss and isinstance(self.policy_loss, str)
        return known_loss and self.advantages_are_final and not self.beta and not self.entropy_coef

    @property
    def compares_samples(self) -> bool:
        return self.estimator in _NEED_A_GROUP or bool(self.max_resamples)

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether a token's loss depends on the other tokens of its episode."""
        by_sequence = self.ratio_level != "token" or str(self.importance_sampling_mode).startswith("sequence")
        return by_sequence or type(self).loss is not PolicyGradient.loss

    def check_run(self, has_rewards: bool, num_generations: int, prompts_per_step: int) -> None:
        if not has_rewards and self.uses_rewards:
            raise InputError("Training needs `reward_funcs`, or a workflow or environment that gives rewards.")
        if num_generations < 2 and self.compares_samples:
            raise InputError("The algorithm compares the samples of a prompt, so `num_generations` must be at least 2.")
        if prompts_per_step < self.num_minibatches:
            raise InputError(f"{prompts_per_step} prompts a step cannot fill {self.num_minibatches} minibatches.")

    def shaped_reward(self, episode: Episode, max_length: int) -> float | None:
        if episode.reward is None:
            return None
        longest = max((len(turn.token_ids) for turn in episode.turns), default=0)
        return episode.reward + overlong_penalty(longest, max_length, self.overlong_buffer)

    def advantages(self, rewards: Rewards) -> list[float]:
        return list(_part(self.advantage, ESTIMATORS)(rewards))

    def assign_advantages(self, group: Group, rewards: Rewards) -> None:
        """Sets each episode's. `rewards` are the episodes' own, with the algorithm's penalties."""
        estimates = self.group_advantage(group, rewards) if self.group_advantage else self.advantages(rewards)
        try:
            advantages = [float(estimate) for estimate in estimates]
        except (TypeError, ValueError):
            advantages = []
        if len(advantages) != len(group.episodes) or not all(map(math.isfinite, advantages)):
            raise InputError(
                f"An advantage function must return a finite number for each of the {len(rewards)} episodes. "
                f"For the rewards {rewards!r:.200} it returned {estimates!r:.200}."
            )
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            episode.advantage = advantage

    def trains_on(self, episode: Episode) -> bool:
        """Without a baseline in its group, an unscored episode would count as a reward of 0."""
        unscored = episode.reward is None and not self.advantages_are_final and self.uses_rewards
        masked = self.mask_truncated_completions and episode.finish_reason == "length"
        return bool(episode.turns) and episode.failure is None and not unscored and not masked

    def token_weight(self, length: int, totals: Totals) -> float:
        return float(_part(self.aggregation, AGGREGATIONS)(length, totals))

    def kl(self, log_ratio: Tensor) -> Tensor:
        return _part(self.kl_estimator, KL_ESTIMATORS)(log_ratio)

    def loss(self, logprobs: Tensor, microbatch: MicroBatch) -> Tensor:
        """This micro-batch's share of the update's loss."""
        # With one update for each rollout, the weights that sampled are these, and need no pass of their own.
        old = logprobs.detach() if microbatch.old_logprobs is None else microbatch.old_logprobs
        samples = microbatch.sample_index
        advantages = microbatch.advantages
        ratio = losses.policy_ratio(logprobs - old, samples, self.ratio_level)
        per_token = self._policy_loss()(ratio, logprobs, advantages)
        if mode := self.importance_sampling_mode:
            per_token = per_token * losses.mismatch_weights(
                old,
                microbatch.sampling_logprobs,
                samples,
                mode,
                low=self.importance_sampling_clip_min,
                high=self.importance_sampling_clip_max,
            )
        if self.updates_per_rollout > 1 and self.policy_loss == "clipped":
            beyond = torch.where(advantages > 0, ratio > 1 + self._epsilon_high, ratio < 1 - self.epsilon)
            microbatch.metrics["clip_ratio/region_mean"] = beyond & (advantages != 0)
        if microbatch.ref_logprobs is not None:
            kl = self.kl(logprobs - microbatch.ref_logprobs)
            if self.kl_in == "loss":
                if self.use_bias_correction_kl:
                    kl = kl * losses.policy_ratio(logprobs - old, samples, "token")
                per_token = per_token + microbatch.kl_coef * kl
            microbatch.metrics["kl"] = kl.detach()
        if self.entropy_coef:
            assert microbatch.entropy is not None
            per_token = per_token - self.entropy_coef * microbatch.entropy
        return (per_token * microbatch.loss_weights).sum()

    def critic_loss(self, values: Tensor, microbatch: MicroBatch) -> Tensor:
        assert microbatch.values is not None and microbatch.returns is not None
        per_token = losses.value_loss(values, microbatch.values, microbatch.returns, self.cliprange_value)
        microbatch.metrics |= {"critic/loss": per_token.detach(), "critic/value": values.detach()}
        return self.vf_coef * (per_token * microbatch.loss_weights).sum()

    @property
    def _epsilon_high(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    def _policy_loss(self) -> losses.PolicyLoss:
        named = {
            "clipped": partial(losses.clipped, low=self.epsilon, high=self._epsilon_high),
            "cispo": partial(losses.cispo, high=self._epsilon_high),
            "sapo": partial(losses.sapo, positive=self.sapo_temperature_pos, negative=self.sapo_temperature_neg),
        }
        return _part(self.policy_loss, named)

    def _choose(self, name: str, choices: Collection[Any], or_function: bool = False) -> None:
        value = getattr(self, name)
        if value in list(choices) or (or_function and callable(value)):
            return
        alternative = " or a function" if or_function else ""
        raise InputError(f"`{name}` must be one of {list(choices)}{alternative}, not {value!r}.")

    def _require(self, names: Sequence[str], wording: str, holds: Callable[[float], bool]) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and holds(value)):
                raise InputError(f"`{name}` must be {wording}, not {value!r}.")


def _part(choice: Any, named: dict[str, Any]) -> Callable[..., Any]:
    return choice if callable(choice) else named[choice]
