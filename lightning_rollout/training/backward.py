"""Back-propagates a batch one micro-batch at a time, inside Lightning's automatic optimization."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_rollout.errors import InputError
from lightning_rollout.patches.lightning import batch_index, zero_gradients_before_the_step
from lightning_rollout.policy import router_loss
from lightning_rollout.records import ExperienceBatch, MicroBatch
from lightning_rollout.strategies.kinds import uses_deepspeed
from lightning_rollout.training.module_protocol import ModuleSettings


def accumulate_gradients(
    module: LightningModule, batch: ExperienceBatch, loss_fn: Callable[[MicroBatch], Tensor]
) -> Tensor:
    """The sum of `loss_fn` over the micro-batches, with one's activations in memory at a time.

    Return it from `training_step` as it is: all but the last micro-batch have already been back-propagated.
    The loss of the DataModule's `supervised` rows, and that of a mixture's routers, are added to `loss_fn`'s.

    Args:
        module: The LightningModule, under automatic optimization.
        batch: As `training_step` received it.
        loss_fn: From a micro-batch to its share of the update's loss.

    Example::

        def training_step(self, batch):
            return accumulate_gradients(self, batch, self.loss)
    """
    if not module.automatic_optimization:
        raise InputError("Under manual optimization, loop over the batch and call `manual_backward`.")
    trainer = module.trainer
    accumulation = trainer.accumulate_grad_batches
    place = batch_index(trainer)
    deepspeed: Any = trainer.model if uses_deepspeed(trainer) else None
    if place % accumulation == 0:
        zero_gradients_before_the_step(module, place)  # after it, the earlier micro-batches would be lost
    if deepspeed:
        deepspeed.set_gradient_accumulation_boundary(False)
    router_coef = ModuleSettings.of(module).router_aux_loss_coef

    def whole_loss(microbatch: MicroBatch) -> Tensor:
        return _with_router_loss(_with_supervised_loss(loss_fn(microbatch), microbatch), microbatch, router_coef)

    *earlier, last = batch
    total = torch.zeros((), device=module.device)
    for microbatch in earlier:
        loss = whole_loss(microbatch)
        with torch.autocast(module.device.type, enabled=False):
            trainer.strategy.backward(loss if deepspeed else loss / accumulation, None)
        total += loss.detach()
    loss = whole_loss(last)
    if deepspeed:
        deepspeed.set_gradient_accumulation_boundary((place + 1) % accumulation == 0)
        loss.register_hook(lambda gradient: gradient * accumulation)  # Lightning divides by it, and DeepSpeed again
    return loss + total


def _with_router_loss(loss: Tensor, microbatch: MicroBatch, coefficient: float) -> Tensor:
    by_token = microbatch.router_loss
    if by_token is None:
        return loss
    microbatch.router_loss = None
    microbatch.metrics[router_loss.METRIC] = by_token.detach()
    return loss + coefficient * (by_token * microbatch.loss_weights).sum()


def _with_supervised_loss(loss: Tensor, microbatch: MicroBatch) -> Tensor:
    """If the loss did not call `token_logprobs`, there is nothing to add, and the run stops before the update."""
    logprobs = microbatch.supervised_logprobs
    if logprobs is None or microbatch.supervised_weights is None:
        return loss
    microbatch.supervised_logprobs = logprobs.detach()
    microbatch.supervised_loss_added = True
    return loss - (logprobs * microbatch.supervised_weights).sum()
