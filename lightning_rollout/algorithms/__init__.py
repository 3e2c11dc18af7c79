"""An algorithm turns a group's rewards into advantages, and logprobs into a loss."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lightning_rollout.algorithms.policy_gradient import PolicyGradient
from lightning_rollout.errors import InputError, did_you_mean
from lightning_rollout.records import MicroBatch
from lightning_rollout.utils.lookup import find

__all__ = ["PRESETS", "Algorithm", "PolicyGradient", "make_algorithm", "settings_of"]

_KL_IN_REWARD = {"kl_in": "reward", "kl_estimator": "k1"}
_PER_TOKEN = {"advantage": "raw", "gamma": 1.0, "whiten": True, **_KL_IN_REWARD}
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centred", "aggregation": "constant"},
    "dapo": {"epsilon_high": 0.28, "overlong_buffer": 0.2, "max_resamples": 4},
    "gspo": {"ratio_level": "sequence", "aggregation": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"policy_loss": "cispo", "epsilon_high": 4.0},
    "sapo": {"policy_loss": "sapo", "aggregation": "sequence"},
    "rloo": {
        "advantage": "leave_one_out",
        "ratio_level": "sequence_product",
        "aggregation": "sequence",
        "beta": 0.01,
        **_KL_IN_REWARD,
    },
    "reinforce_pp": _PER_TOKEN | {"beta": 0.01},
    "ppo": _PER_TOKEN | {"beta": 0.01, "critic": True, "lam": 0.95, "num_iterations": 2},
    # Each token's advantage is the teacher's logprob less the student's.
    "distill": {"advantage": "ignored", "gamma": 0.0, "beta": 1.0, **_KL_IN_REWARD},
}


@runtime_checkable
class Algorithm(Protocol):
    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """For one group. A reward of None marks an episode that could not be scored."""

    def loss(self, logprobs: Tensor, microbatch: MicroBatch) -> Tensor:
        """This micro-batch's share of the step's loss."""


def make_algorithm(name: str | Algorithm, **changes: Any) -> Algorithm:
    """A preset, with any of `PolicyGradient`'s settings changed. An algorithm object is returned as it is.

    Example::

        model = PolicyModule("Qwen/Qwen2.5-0.5B-Instruct", algorithm=make_algorithm("dapo", beta=0.01))
    """
    if isinstance(name, Algorithm) and not changes:
        return name
    if not isinstance(name, str) or name not in PRESETS:
        raise InputError(
            f"`algorithm` must be one of {list(PRESETS)} or an object with `advantages` and `loss`, not {name!r}."
        )
    if name == "distill":
        changes["reference"] = changes.pop("teacher", None)
        if changes["reference"] is None:
            raise InputError("Distillation needs a teacher: make_algorithm('distill', teacher=...).")
    known = [field.name for field in fields(PolicyGradient)]
    for key in changes:
        if key not in known:
            raise InputError(f"An algorithm has no setting {key!r}.{did_you_mean(key, known)}")
    changes["group_advantage"] = find(changes.get("group_advantage"), "advantage function")
    return PolicyGradient(**PRESETS[name] | changes)


def settings_of(algorithm: Algorithm) -> PolicyGradient:
    """An object that has only `advantages` and `loss` gets the default for everything else."""
    if isinstance(algorithm, PolicyGradient):
        return algorithm
    return PolicyGradient(advantage=algorithm.advantages)
