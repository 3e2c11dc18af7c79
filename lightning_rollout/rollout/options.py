"""The callback's arguments, checked and made into the objects that last from one run to the next."""

from dataclasses import dataclass

from lightning_rollout.engines import Engine
from lightning_rollout.errors import InputError, require_count, require_optional_count, require_positive
from lightning_rollout.records import Sampling
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.rollout.transforms import GroupTransform
from lightning_rollout.workflows.episode_runner import EpisodeRunner


@dataclass(kw_only=True)
class RolloutOptions:
    """RolloutCallback describes the fields."""

    engine: Engine
    runner: EpisodeRunner
    scorer: Scorer
    sampling: Sampling
    val_sampling: Sampling
    num_generations: int
    val_num_generations: int
    group_transform: GroupTransform | None
    max_staleness: int
    prompts_ahead: int | None
    max_requests: int | None
    val_max_requests: int | None
    max_logprob_gap: float | None
    offload: str | None
    offload_activations: bool | None
    context_parallel_size: int
    replay_routing: bool
    seed: int | None

    def __post_init__(self) -> None:
        require_count("num_generations", self.num_generations)
        require_count("val_num_generations", self.val_num_generations)
        require_count("max_staleness", self.max_staleness, minimum=0)
        require_count("context_parallel_size", self.context_parallel_size)
        require_optional_count("seed", self.seed, minimum=0)
        require_optional_count("prompts_ahead", self.prompts_ahead, minimum=0)
        require_optional_count("max_requests", self.max_requests)
        require_optional_count("val_max_requests", self.val_max_requests)
        require_positive("max_logprob_gap", self.max_logprob_gap)
        if self.sampling.temperature == 0:
            raise InputError("`temperature` must be above 0: greedy samples are all alike, and teach nothing.")
        if self.val_sampling.temperature == 0 and self.val_num_generations > 1:
            raise InputError("`val_num_generations` above 1 needs a `val_temperature` above 0.")
        if self.prompts_ahead and not self.max_staleness:
            raise InputError("`prompts_ahead` needs a `max_staleness` above 0.")
        if self.offload not in ("auto", None, "optimizer", "all"):
            raise InputError(f"`offload` must be 'auto', None, 'optimizer' or 'all', not {self.offload!r}.")
        if not isinstance(self.offload_activations, bool | None):
            raise InputError(f"`offload_activations` must be True, False or None, not {self.offload_activations!r}.")
        if self.group_transform is not None and not callable(self.group_transform):
            raise InputError(f"`group_transform` must be a function of a group, not {self.group_transform!r}.")

    @property
    def offloads_frozen_models(self) -> bool:
        """Whether a reference and reward models are on the GPU only while they are used."""
        return self.offload in ("optimizer", "all")
