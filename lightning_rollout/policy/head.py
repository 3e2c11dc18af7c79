"""The output head, a chunk of tokens at a time: the logits of a whole micro-batch never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lightning_rollout.policy.fusion import fused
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
    """Each target's fp32 logprob under `sampling`, and the entropy there."""
    dtype = compute_dtype(head.weight)
    with torch.autocast(hidden.device.type, enabled=False):
        arguments = (hidden.to(dtype), head.weight, head.bias, targets[:, None], getattr(head, "fused", False))
        logprobs, entropy = _ChunkedHead.apply(*arguments, transform, sampling)
    return logprobs, entropy


def _final_logits(raw: Tensor, targets: Tensor, transform: LogitTransform, sampling: Sampling) -> tuple[Tensor, Any]:
    """The logits that were sampled from, and their slope with respect to the head's output."""
    logits, factor = raw.float(), transform.scale / sampling.temperature
    slope: Tensor | float = factor
    if transform.softcap:
        logits = logits.mul_(transform.scale / transform.softcap).tanh_()
        slope, factor = (1 - logits.square()) * factor, transform.softcap / sampling.temperature
    if factor != 1:
        logits.mul_(factor)
    return truncate_logits(logits, sampling, keep=targets), slope


def _logprob_and_entropy(raw: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    logprobs = _final_logits(raw, targets, *settings)[0].log_softmax(dim=-1)
    return logprobs.gather(1, targets)[:, 0], -logprobs.exp().mul_(logprobs).sum(dim=-1)


def _raw_gradient(raw: Tensor, targets: Tensor, upstream: Tensor, of_entropy: Tensor | None, *settings: Any) -> Tensor:
    logits, slope = _final_logits(raw, targets, *settings)
    gradient = logits.softmax(dim=-1)
    through_entropy = None
    if of_entropy is not None:
        logprobs = logits.log_softmax(dim=-1)
        through_entropy = gradient * ((gradient * logprobs).sum(dim=-1, keepdim=True) - logprobs) * of_entropy[:, None]
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, where a scatter would not
        gradient = torch.where(torch.arange(raw.shape[1], device=raw.device) == targets, gradient - 1, gradient)
    else:
        gradient.scatter_(1, targets, gradient.gather(1, targets) - 1)
    gradient = gradient.mul_(-upstream[:, None] * slope)
    return (gradient if through_entropy is None else gradient + through_entropy * slope).to(raw.dtype)


def _chunks(hidden: Tensor, weight: Tensor, sampling: Sampling) -> list[slice]:
    """Of equal sizes, since a lone last row would be compiled as a case of its own."""
    logits = LOGITS_PER_CHUNK[hidden.device.type] // (4 if sampling.top_p < 1 else 1)  # sorting takes room
    count = -(-len(hidden) // max(1, logits // len(weight)))
    return [slice(len(hidden) * part // count, len(hidden) * (part + 1) // count) for part in range(count)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, fuse: bool, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        score = fused(_logprob_and_entropy) if fuse and any(ctx.needs_input_grad) else _logprob_and_entropy
        for rows in _chunks(hidden, weight, settings[1]):
            chosen[rows], entropy[rows] = score(linear(hidden[rows], weight, bias), targets[rows], *settings)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.fuse, ctx.settings = fuse, settings
        ctx.set_materialize_grads(False)  # an unused entropy then costs nothing
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        of_logprobs, of_entropy = torch.zeros_like(gradients[1]) if gradients[0] is None else gradients[0], gradients[1]
        hidden_grad = torch.empty_like(hidden)
        weight_grad, bias_grad = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        differentiate = fused(_raw_gradient) if ctx.fuse else _raw_gradient
        for rows in _chunks(hidden, weight, ctx.settings[1]):
            upstream = (of_logprobs[rows], None if of_entropy is None else of_entropy[rows])
            grad = differentiate(linear(hidden[rows], weight, bias), targets[rows], *upstream, *ctx.settings)
            hidden_grad[rows] = grad @ weight
            if weight_grad is not None:
                weight_grad += grad.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += grad.sum(dim=0, dtype=torch.float32)
        return hidden_grad, weight_grad, bias_grad, None, None, None, None
