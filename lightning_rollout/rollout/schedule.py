"""Which prompts each of Lightning's batches holds, also after a resume with other sizes."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    prompts_per_epoch: int
    prompts_per_step: int
    updates_per_rollout: int
    accumulation: int
    is_padded: bool  # under DeepSpeed, Lightning makes no update at an epoch's end, so empty batches complete the last

    @property
    def steps_per_epoch(self) -> int:
        """A step is one batch of prompts."""
        count = self.steps_for(self.prompts_per_epoch)
        if self.is_padded:
            return math.ceil(count / self.accumulation) * self.accumulation
        return count

    def steps_for(self, prompts: int) -> int:
        return math.ceil(prompts / self.prompts_per_step)


@dataclass
class Schedule:
    """A prompt is known by its place over all epochs. Lightning's batch `first_batch` begins at `first_prompt`."""

    shape: Shape
    first_batch: int = 0
    first_prompt: int = 0
    # After a change of seed, the epoch that was under way keeps its order.
    earlier_seed: int = 0
    earlier_seed_until: int = 0

    @property
    def first_step_in_epoch(self) -> int:
        """Such that the steps from there on cover just the rest of the epoch."""
        shape = self.shape
        left = shape.prompts_per_epoch - self.first_prompt % shape.prompts_per_epoch
        return shape.steps_for(shape.prompts_per_epoch) - shape.steps_for(left)

    def locate(self, batches: int) -> tuple[int, int]:
        """After so many of Lightning's batches: the step over all epochs, and the updates that it has had."""
        steps, updates = divmod(batches - self.first_batch, self.shape.updates_per_rollout)
        epoch = self.first_prompt // self.shape.prompts_per_epoch
        return epoch * self.shape.steps_per_epoch + self.first_step_in_epoch + steps, updates

    def places(self, step: int) -> range:
        """An epoch's last step may have fewer, and any after it have none."""
        total = self.shape.prompts_per_epoch
        size = self.shape.prompts_per_step
        epoch, step = divmod(step, self.shape.steps_per_epoch)
        if epoch == self.first_prompt // total:
            start = self.first_prompt + (step - self.first_step_in_epoch) * size
        else:
            start = epoch * total + step * size
        end = (epoch + 1) * total
        return range(min(start, end), min(start + size, end))

    def prompts_seen(self, batches: int) -> int:
        step, updates = self.locate(batches)
        return self.places(step).stop if updates else self.places(step).start

    def seed_at(self, place: int, seed: int) -> int:
        return self.earlier_seed if place < self.earlier_seed_until else seed

    def keep_order(self, place: int, seed: int) -> None:
        """Until the end of the epoch that `place` is in."""
        self.earlier_seed = self.seed_at(place, seed)
        self.earlier_seed_until = math.ceil(place / self.shape.prompts_per_epoch) * self.shape.prompts_per_epoch
