"""The output head, a chunk of tokens at a time: the logits of a whole micro-batch never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lightning_rollout.policy.truncation import truncate_logits
from lightning_rollout.records import Sampling

LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the head's output: Cohere and Granite scale it, and Gemma caps it."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        config = config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1.0)
        return cls(
            multiplier / getattr(config, "logits_scaling", 1.0), getattr(config, "final_logit_softcapping", None)
        )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def head_logprobs(
    hidden: Tensor, head: Any, targets: Tensor, transform: LogitTransform, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """Each target's fp32 logprob under `sampling`, and the entropy there, which has no gradient."""
    dtype = compute_dtype(head.weight)
    with torch.autocast(hidden.device.type, enabled=False):
        arguments = (hidden.to(dtype), head.weight, head.bias, targets[:, None], transform, sampling)
        logprobs, entropy = _ChunkedHead.apply(*arguments)
    return logprobs, entropy


def _chunk_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, sampling: Sampling
) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
    """Yields each chunk's rows, its final logits, and their slope with respect to the head's output."""
    size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = linear(hidden[rows], weight, bias).float()
        factor = transform.scale / sampling.temperature
        slope: Tensor | float = factor
        if transform.softcap:
            logits = logits.mul_(transform.scale / transform.softcap).tanh_()
            slope, factor = (1 - logits.square()) * factor, transform.softcap / sampling.temperature
        if factor != 1:
            logits.mul_(factor)
        yield rows, truncate_logits(logits, sampling, keep=targets[rows]), slope


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows, logits, _ in _chunk_logits(hidden, weight, bias, targets, *settings):
            logprobs = logits.log_softmax(dim=-1)
            chosen[rows] = logprobs.gather(1, targets[rows])[:, 0]
            entropy[rows] = -torch.exp(logprobs, out=logits).mul_(logprobs).sum(dim=-1)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings = settings
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        weight_grad, bias_grad = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        for rows, logits, slope in _chunk_logits(hidden, weight, bias, targets, *ctx.settings):
            grad = logits.softmax(dim=-1)
            grad.scatter_(1, targets[rows], grad.gather(1, targets[rows]) - 1)
            grad = grad.mul_(-gradients[0][rows, None] * slope).to(hidden.dtype)
            hidden_grad[rows] = grad @ weight
            if weight_grad is not None:
                weight_grad += grad.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += grad.sum(dim=0, dtype=torch.float32)
        return hidden_grad, weight_grad, bias_grad, None, None, None
