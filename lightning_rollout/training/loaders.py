"""Loaders that generate a batch when Lightning asks for it.

Both have a length, because Lightning reads one batch ahead from a loader without, and that batch would be stale.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer

from lightning_rollout.data.order import batch_prompts, batches_per_epoch
from lightning_rollout.data.packing import Sample, filler, pack
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import ExperienceBatch, Group, Prompt, Sampling
from lightning_rollout.training.ranks import gather


@dataclass
class Rollouts:
    """The callback's side of the link to the DataModule."""

    collect: Callable[[list[Prompt]], list[Group]]
    sampling: Sampling
    seed: int


@dataclass
class RolloutLoader:
    trainer: Trainer
    rollouts: Rollouts
    prompts: list[Prompt]
    prompts_per_step: int

    def __len__(self) -> int:
        return batches_per_epoch(self.prompts, self.prompts_per_step)

    def _collect(self, first: int, count: int, shuffle_seed: int | None = None) -> list[list[Group]]:
        """This rank's groups for `count` batches, from one wake of the engine."""
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        batches = [
            batch_prompts(self.prompts, self.prompts_per_step, number, shuffle_seed)[rank::ranks]
            for number in range(first, first + count)
        ]
        groups = iter(self.rollouts.collect([prompt for batch in batches for prompt in batch]))
        return [list(islice(groups, len(batch))) for batch in batches]


class ValidationLoader(RolloutLoader):
    def __iter__(self) -> Iterator[ExperienceBatch]:
        trainer = self.trainer
        (count,) = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        yield from map(ExperienceBatch, self._collect(0, int(count)))


@dataclass
class TrainingLoader(RolloutLoader):
    shuffle: bool
    max_tokens_per_microbatch: int

    def __iter__(self) -> Iterator[ExperienceBatch]:
        """Collects all the batches of an optimizer step together, because the loss is a mean over all their tokens."""
        trainer = self.trainer
        while True:
            progress: Any = trainer.fit_loop.epoch_loop.batch_progress
            place, accumulation = progress.current.ready, trainer.accumulate_grad_batches
            count = int(min(accumulation - place % accumulation, trainer.num_training_batches - place))
            if count <= 0:
                return
            batches = self._collect(progress.total.processed, count, self.rollouts.seed if self.shuffle else None)
            tokens = sum(episode.num_tokens for batch in batches for group in batch for episode in group.episodes)
            # Lightning divides by the accumulation steps, and DDP by the ranks.
            loss_weight = accumulation * trainer.world_size / sum(gather(trainer, tokens))
            for batch in batches:
                yield self._pack(batch, loss_weight)

    def _pack(self, groups: list[Group], loss_weight: float) -> ExperienceBatch:
        module: Any = self.trainer.lightning_module
        sampling = self.rollouts.sampling
        samples = [
            Sample(turn, episode.advantage) for group in groups for episode in group.episodes for turn in episode.turns
        ]
        if getattr(module, "skip_zero_advantage", False):
            # One always stays: wrong weights make all rewards equal, and the logprob check must still see them.
            samples = [sample for sample in samples if sample.advantage] or samples[:1]
        microbatches = pack(
            samples, sampling, loss_weight, self.max_tokens_per_microbatch, not uses_trees(module.model)
        )
        missing = max(1, *gather(self.trainer, len(microbatches))) - len(microbatches)
        return ExperienceBatch(groups, microbatches + [filler(sampling) for _ in range(missing)])

    def state_dict(self) -> dict[str, Any]:
        """Marks the loader as resumable. Its place is the Trainer's count of batches, which checkpoints hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
