"""Keeps a gradient that is not finite away from the weights."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.nn.utils import get_total_norm

from lightning_rollout.errors import GradientError
from lightning_rollout.strategies.kinds import uses_deepspeed, world
from lightning_rollout.strategies.offload import local, optimized

_MOST_IN_A_ROW = 3
_REMEDY = "Lower `learning_rate`, look for extreme rewards, or check your loss for a division by zero or a log of zero."


class GradientCheck:
    def __init__(self) -> None:
        self._in_a_row = 0

    def skips(self, trainer: Trainer, optimizer: Any) -> bool:
        """Drops such a gradient on all ranks, so that the optimizer leaves the weights and its state alone."""
        # A loss scaler looks for overflow on purpose, and skips the update itself.
        if uses_deepspeed(trainer) and str(trainer.precision).startswith("16"):
            return any(world(trainer).gather(_overflows(trainer, optimizer)))
        if str(trainer.precision) == "16-mixed":
            return False
        if not any(world(trainer).gather(_overflows(trainer, optimizer))):
            self._in_a_row = 0
            return False
        self._in_a_row += 1
        problem = f"The gradient after {trainer.global_step} steps is not finite"
        if self._in_a_row >= _MOST_IN_A_ROW or uses_deepspeed(trainer):  # which holds its gradients itself
            before = f", nor were the {self._in_a_row - 1} before it" if self._in_a_row > 1 else ""
            raise GradientError(f"{problem}{before}. The weights and the last checkpoint are unharmed. {_REMEDY}")
        rank_zero_warn(f"{problem}, so that update is skipped. {_REMEDY}")
        optimizer.zero_grad(set_to_none=True)
        return True


def _overflows(trainer: Trainer, optimizer: Any) -> bool:
    deepspeed: Any = trainer.model if uses_deepspeed(trainer) else None
    if deepspeed and not deepspeed.is_gradient_accumulation_boundary():
        return False
    if deepspeed and deepspeed.zero_optimization():
        return bool(deepspeed.optimizer.has_overflow())
    parameters = deepspeed.parameters() if deepspeed else optimized(optimizer)
    return not get_total_norm([local(one.grad) for one in parameters if one.grad is not None]).isfinite()
