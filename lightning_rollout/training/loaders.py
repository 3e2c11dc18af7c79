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
from lightning_rollout.errors import InputError
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import ExperienceBatch, Group, Prompt, Sampling
from lightning_rollout.training.balancing import balance
from lightning_rollout.training.strategies import uses_deepspeed, world


@dataclass
class Rollouts:
    """The callback's side of the link to the DataModule."""

    collect: Callable[[list[Prompt]], list[Group]]
    sampling: Sampling
    seed: int
    team_size: int  # ranks that share an engine


@dataclass
class RolloutLoader:
    trainer: Trainer
    rollouts: Rollouts
    prompts: list[Prompt]
    prompts_per_step: int

    def __len__(self) -> int:
        return batches_per_epoch(self.prompts, self.prompts_per_step)

    def _batches(self, first: int, count: int, shuffle_seed: int | None = None) -> list[list[Prompt]]:
        """`first` counts batches since the run began."""
        places = (divmod(number, len(self)) for number in range(first, first + count))
        return [batch_prompts(self.prompts, self.prompts_per_step, *place, shuffle_seed) for place in places]

    def _collect(self, batches: list[list[Prompt]]) -> list[list[Group]]:
        """What this rank's engine makes of its share of each batch, in one wake. A team's first rank gets it all."""
        engine, member = divmod(self.trainer.global_rank, self.rollouts.team_size)
        engines = self.trainer.world_size // self.rollouts.team_size
        shares = [[] if member else batch[engine::engines] for batch in batches]
        groups = iter(self.rollouts.collect([prompt for share in shares for prompt in share]))
        return [list(islice(groups, len(share))) for share in shares]


class ValidationLoader(RolloutLoader):
    def __iter__(self) -> Iterator[ExperienceBatch]:
        trainer = self.trainer
        (count,) = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        yield from map(ExperienceBatch, self._collect(self._batches(0, int(count))))


@dataclass
class TrainingLoader(RolloutLoader):
    shuffle: bool
    max_tokens_per_microbatch: int

    def __len__(self) -> int:
        """Under DeepSpeed, Lightning makes no update at an epoch's end, so empty batches complete the last one."""
        length = super().__len__()
        return length + (-length % self.trainer.accumulate_grad_batches if uses_deepspeed(self.trainer) else 0)

    def __iter__(self) -> Iterator[ExperienceBatch]:
        """Collects all the batches of an optimizer step together, because the loss is a mean over all their tokens."""
        trainer = self.trainer
        if uses_deepspeed(trainer) and trainer.num_training_batches % trainer.accumulate_grad_batches:
            raise InputError("Under DeepSpeed, `limit_train_batches` must be a multiple of `accumulate_grad_batches`.")
        while True:
            progress: Any = trainer.fit_loop.epoch_loop.batch_progress
            place, accumulation = progress.current.ready, trainer.accumulate_grad_batches
            count = int(min(accumulation - place % accumulation, trainer.num_training_batches - place))
            if count <= 0:
                return
            prompts = self._batches(progress.total.processed, count, self.rollouts.seed if self.shuffle else None)
            batches = self._collect(prompts)
            tokens = sum(episode.num_tokens for batch in batches for group in batch for episode in group.episodes)
            # Lightning divides by the accumulation steps, and DDP by the ranks.
            loss_weight = accumulation * trainer.world_size / sum(world(trainer).gather(tokens))
            for whole_batch, collected in zip(prompts, batches, strict=True):
                yield self._pack(whole_batch, collected, loss_weight)

    def _pack(self, prompts: list[Prompt], groups: list[Group], loss_weight: float) -> ExperienceBatch:
        module: Any = self.trainer.lightning_module
        sampling, skip = self.rollouts.sampling, getattr(module, "skip_zero_advantage", False)
        groups = balance(world(self.trainer), prompts, groups, skip)
        samples = [
            Sample(turn, episode.advantage) for group in groups for episode in group.episodes for turn in episode.turns
        ]
        if skip:
            # One of each engine's stays: wrong weights make all rewards equal, and the logprob check must see them.
            witnesses = {sample.completion.engine: sample for sample in reversed(samples)}
            samples = [sample for sample in samples if sample.advantage]
            samples += [witnesses[engine] for engine in witnesses.keys() - {one.completion.engine for one in samples}]
        microbatches = pack(
            samples, sampling, loss_weight, self.max_tokens_per_microbatch, not uses_trees(module.model)
        )
        missing = max(1, *world(self.trainer).gather(len(microbatches))) - len(microbatches)
        return ExperienceBatch(groups, microbatches + [filler(sampling) for _ in range(missing)])

    def state_dict(self) -> dict[str, Any]:
        """Marks the loader as resumable. Its place is the Trainer's count of batches, which checkpoints hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
