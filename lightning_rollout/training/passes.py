"""The passes without gradients that come before a rollout's first update: old logprobs, values and the reference."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rollout.policy.logprobs import token_logprobs, token_values
from lightning_rollout.records import MicroBatch, Sampling
from lightning_rollout.training.policy import Policy


def run_passes(trainer: Trainer, policy: Policy, sampling: Sampling, microbatches: list[MicroBatch]) -> None:
    """Fills in `old_logprobs`, `values` and `ref_logprobs`, where the algorithm needs them."""
    fill = partial(_fill, trainer, microbatches)
    algorithm = policy.algorithm
    kl_in_reward = algorithm.beta and algorithm.kl_in == "reward"
    if algorithm.updates_per_rollout > 1 or algorithm.kl_target or kl_in_reward:
        fill("old_logprobs", partial(token_logprobs, policy.model))
    if policy.critic is not None:
        fill("values", partial(token_values, policy.critic))

    # The reference's own top-k might leave out the very tokens that were sampled.
    whole = sampling.untruncated()
    if policy.reference is not None:
        with policy.reference.present() as logprobs:
            fill("ref_logprobs", lambda microbatch: logprobs(replace(microbatch, sampling=whole)))
    if policy.reference_service:
        for microbatch in microbatches:
            if microbatch.ref_logprobs is None:  # none of its calls is trained on
                microbatch.ref_logprobs = torch.zeros_like(microbatch.advantages)
    if (policy.reference is not None or policy.reference_service) and whole != sampling:
        fill("ref_logprobs", partial(_renormalised_reference, policy.model, whole))


def _fill(
    trainer: Trainer, microbatches: list[MicroBatch], field: str, compute: Callable[[MicroBatch], Tensor]
) -> None:
    with torch.no_grad(), trainer.precision_plugin.forward_context():
        results = [compute(microbatch.to(trainer.strategy.root_device)) for microbatch in microbatches]
    for microbatch, result in zip(microbatches, results, strict=True):  # afterwards, since each waits for a GPU
        setattr(microbatch, field, result.cpu())


def _renormalised_reference(model: Any, whole: Sampling, microbatch: MicroBatch) -> Tensor:
    """Top-k and top-p raise the policy's logprobs. The reference's rise as much, or equal models would have a KL."""
    assert microbatch.ref_logprobs is not None
    truncated = microbatch.old_logprobs
    if truncated is None:
        truncated = token_logprobs(model, microbatch)
    untruncated = token_logprobs(model, replace(microbatch, sampling=whole))
    return truncated + (microbatch.ref_logprobs - untruncated)
