"""Back-propagates a batch one micro-batch at a time, inside Lightning's automatic optimization."""

from collections.abc import Callable

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_rollout.records import ExperienceBatch, MicroBatch


def accumulate_gradients(
    module: LightningModule, batch: ExperienceBatch, loss_fn: Callable[[MicroBatch], Tensor]
) -> Tensor:
    """The sum of `loss_fn` over the micro-batches, with one's activations in memory at a time.

    Return it from `training_step` as it is: all but the last micro-batch have already been back-propagated.
    """
    trainer = module.trainer
    *earlier, last = batch
    if not earlier:
        return loss_fn(last)
    total = torch.zeros((), device=module.device)
    for microbatch in earlier:
        loss = loss_fn(microbatch)
        with torch.autocast(module.device.type, enabled=False):
            trainer.strategy.backward(loss / trainer.accumulate_grad_batches, None)
        total += loss.detach()
    loss = loss_fn(last) + total

    # Lightning zeroes gradients between `training_step` and its backward pass, so they wait outside until that starts.
    held = {parameter: parameter.grad for parameter in module.parameters() if parameter.grad is not None}
    for parameter in held:
        parameter.grad = None

    def put_back(_: Tensor) -> None:
        while held:
            parameter, gradient = held.popitem()
            parameter.grad = gradient

    loss.register_hook(put_back)
    return loss
