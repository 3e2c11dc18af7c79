"""Packs a rank's samples within the budget, into as many micro-batches as every other rank has."""

from dataclasses import replace

from lightning.pytorch import Trainer

from lightning_rollout.data.packing import Sample, filler, pack
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.policy.segments import SCAN_CHUNK
from lightning_rollout.records import NO_ENGINE, MicroBatch, Sampling
from lightning_rollout.strategies.kinds import world
from lightning_rollout.training.fitting import Fitting
from lightning_rollout.training.pieces import credit_fields
from lightning_rollout.training.policy import Policy
from lightning_rollout.utils.ranks import Ranks

_ENOUGH_FOR_A_CPU = 1000  # tokens in a pass: more would only spill out of its caches


class Packer:
    def __init__(self, trainer: Trainer, policy: Policy, sampling: Sampling, fitting: Fitting) -> None:
        self._trainer = trainer
        self._policy = policy
        self._sampling = sampling
        self._fitting = fitting
        self._team_size = fitting.demand.context_parallel_size

    def pack(self, samples: list[Sample], kl_coef: float) -> list[MicroBatch]:
        """All ranks must call it."""
        trainer = self._trainer
        budget = self._fitting.budget
        with_image = self._blank_image(samples)
        max_tokens = budget.tokens * self._team_size
        on_cpu = trainer.strategy.root_device.type == "cpu"
        microbatches = pack(
            self._of_the_team(samples),
            self._sampling,
            # Lightning divides by the accumulation steps, and every strategy by the ranks. A team's all have the loss.
            loss_weight=trainer.accumulate_grad_batches * trainer.world_size / self._team_size,
            max_tokens=max_tokens,
            padded=self._is_padded,
            with_image=with_image,
            enough=_ENOUGH_FOR_A_CPU * self._team_size if on_cpu else max_tokens,
            overhead=self._overhead,
            grow_to=budget.most_tokens,
        )
        most = max(world(trainer).gather(len(microbatches)))
        while len(microbatches) < max(1, most):
            microbatches.append(filler(self._sampling, with_image))
        self._choose_chunking(microbatches)
        vision = self._policy.codec.vision
        for microbatch in microbatches:
            assert microbatch.versions is not None
            microbatch.staleness = trainer.global_step - microbatch.versions
            microbatch.kl_coef = kl_coef
            if vision and microbatch.images:
                microbatch.vision = vision.arguments(microbatch.images)
                microbatch.images = []
        return microbatches

    def share_credit(self, microbatches: list[MicroBatch]) -> None:
        """Under context parallelism, each rank has given credit to its own samples, and zeros to its neighbours'."""
        team = Ranks.in_teams(self._team_size)
        if team.size == 1:
            return
        own = [{field: getattr(one, field) for field in credit_fields(one)} for one in microbatches]
        for microbatch, *by_rank in zip(microbatches, *team.gather(own), strict=True):
            for field in credit_fields(microbatch):
                setattr(microbatch, field, sum(credit[field] for credit in by_rank))

    @property
    def _is_padded(self) -> bool:
        return not all(uses_trees(model) for model in self._policy.models)

    @property
    def _overhead(self) -> int:
        """A scan rounds each branch of a tree up to whole chunks."""
        return SCAN_CHUNK if self._policy.is_hybrid and not self._is_padded else 0

    def _blank_image(self, samples: list[Sample]) -> Sample | None:
        """Ranks must all run the same layers, those that read images too."""
        vision = self._policy.codec.vision
        if not vision or self._trainer.world_size == 1:
            return None
        has_images = any(turn.images for sample in samples for turn in sample.turns)
        if self._policy.trains_on_images or any(world(self._trainer).gather(has_images)):
            return Sample([vision.blank()], advantage=0.0, weight=0.0)
        return None

    def _of_the_team(self, samples: list[Sample]) -> list[Sample]:
        """Under context parallelism, neighbours hold all of each other's."""
        team = Ranks.in_teams(self._team_size)
        return [
            sample if rank == team.rank else _borrowed(sample)
            for rank, own in enumerate(team.gather(samples))
            for sample in own
        ]

    def _choose_chunking(self, microbatches: list[MicroBatch]) -> None:
        """The same on every rank, since a sharded model's calls between ranks depend on it."""
        budget = self._fitting.budget
        if budget.chunking is None:
            return
        always = self._team_size > 1 or self._fitting.demand.offload_activations
        own = [len(one.input_ids) + self._overhead * one.measure_paths()[0] for one in microbatches]
        for microbatch, *sizes in zip(microbatches, *world(self._trainer).gather(own), strict=True):
            if always or max(sizes) > budget.tokens:
                microbatch.chunking = budget.chunking


def _borrowed(sample: Sample) -> Sample:
    """Only its own rank gives it credit, and counts it in the logprob check."""
    return sample._replace(number=-1, turns=[replace(turn, engine=NO_ENGINE) for turn in sample.turns])
