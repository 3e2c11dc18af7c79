"""The Trainer's progress, as TRL gives it to a reward function."""

import math
from types import SimpleNamespace

from lightning.pytorch import Trainer

from lightning_rollout.patches.lightning import batch_progress


def trainer_state(trainer: Trainer) -> SimpleNamespace:
    """`max_steps` is the real total, also under `max_epochs`. It is -1 if the run has no end."""
    max_steps = trainer.max_steps
    epoch = float(trainer.current_epoch)
    epochs = trainer.max_epochs
    if trainer.state.fn == "fit":
        total = trainer.estimated_stepping_batches
        max_steps = int(total) if math.isfinite(total) else -1
        batches = trainer.num_training_batches
        if 0 < batches < math.inf:  # it may not be known in the sanity check
            epoch += batch_progress(trainer).current.completed / batches
            steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
            epochs = math.ceil(max_steps / steps_per_epoch) if max_steps > 0 else -1
    return SimpleNamespace(global_step=trainer.global_step, max_steps=max_steps, epoch=epoch, num_train_epochs=epochs)
