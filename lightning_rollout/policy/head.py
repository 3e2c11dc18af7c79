"""The output head, in bounded memory: a slab of tokens at a time, and in fp32 only a block of that.

The last slab's logits are overwritten with their gradient and kept, so usually the backward pass is just two products.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from lightning_rollout.policy.compiling import compiled
from lightning_rollout.policy.truncation import truncate_logits
from lightning_rollout.records import Chunking, Sampling

SLAB_BYTES = {"cpu": 1 << 28, "cuda": 1 << 31}
BLOCK_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 26}  # on a CPU, what stays in its caches
_GRADIENT_BLOCK = 1 << 24  # numbers of the weight


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to the head's output: Cohere and Granite scale it, and Gemma caps it."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        config = config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1.0)
        scale = multiplier / getattr(config, "logits_scaling", 1.0)
        return cls(scale, softcap=getattr(config, "final_logit_softcapping", None))


def compute_dtype(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def slab_tokens(device: torch.device, token_bytes: int, chunking: Chunking | None) -> int:
    """The head takes no more at once than the layers do."""
    most = SLAB_BYTES[device.type] // token_bytes
    return min(most, chunking.tokens) if chunking else most


def head_logprobs(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    transform: LogitTransform,
    sampling: Sampling,
    chunking: Chunking | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's fp32 logprob under `sampling`, and the entropy there."""
    dtype = compute_dtype(head.weight)
    slabs = _parts(len(hidden), slab_tokens(hidden.device, len(head.weight) * dtype.itemsize, chunking))
    with torch.autocast(hidden.device.type, enabled=False):
        training = torch.is_grad_enabled()
        fuse = getattr(head, "fused", False) and (training or hidden.is_cuda)
        logprobs, entropy = _BoundedHead.apply(
            hidden.to(dtype), head.weight, head.bias, targets[:, None], slabs, training, fuse, transform, sampling
        )
    return logprobs, entropy


def _final_logits(raw: Tensor, targets: Tensor, transform: LogitTransform, sampling: Sampling) -> tuple[Tensor, Any]:
    """The logits that were sampled from, and their slope with respect to the head's output."""
    logits = raw.float()
    factor = transform.scale / sampling.temperature
    slope: Tensor | float = factor
    if transform.softcap:
        logits = logits.mul_(transform.scale / transform.softcap).tanh_()
        slope = (1 - logits.square()) * factor
        factor = transform.softcap / sampling.temperature
    if factor != 1:
        logits.mul_(factor)
    return truncate_logits(logits, sampling, keep=targets), slope


def _descent(probabilities: Tensor, targets: Tensor, slope: Tensor | float) -> Tensor:
    """In place, the gradient of minus the targets' logprobs."""
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, where a scatter would not
        is_target = torch.arange(probabilities.shape[1], device=targets.device) == targets
        probabilities = torch.where(is_target, probabilities - 1, probabilities)
    else:
        probabilities.scatter_(1, targets, probabilities.gather(1, targets) - 1)
    return probabilities.mul_(slope) if torch.is_tensor(slope) or slope != 1 else probabilities


def _score(raw: Tensor, targets: Tensor, keep: bool, *settings: Any) -> tuple[Tensor, Tensor]:
    """The logprobs and the entropy. With `keep`, `raw` becomes its own `_descent`."""
    logits, slope = _final_logits(raw, targets, *settings)
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs.gather(1, targets)[:, 0]
    probabilities = logprobs.exp()
    entropy = -logprobs.mul_(probabilities).sum(dim=-1)
    if keep:
        raw.copy_(_descent(probabilities, targets, slope))
    return chosen, entropy


def _differentiate(raw: Tensor, targets: Tensor, of_logprobs: Tensor, of_entropy: Any, *settings: Any) -> None:
    """`raw` becomes its own gradient."""
    logits, slope = _final_logits(raw, targets, *settings)
    probabilities = logits.softmax(dim=-1)
    through_entropy = None
    if of_entropy is not None:
        logprobs = logits.log_softmax(dim=-1)
        centred = (probabilities * logprobs).sum(dim=-1, keepdim=True) - logprobs
        through_entropy = probabilities * centred * of_entropy[:, None] * slope
    gradient = _descent(probabilities, targets, slope).mul_(-of_logprobs[:, None])
    raw.copy_(gradient if through_entropy is None else gradient + through_entropy)


def _parts(rows: int, most: int) -> list[slice]:
    """Of equal sizes, since a lone last row would be compiled as a case of its own."""
    count = math.ceil(rows / max(1, most))
    return [slice(rows * part // count, rows * (part + 1) // count) for part in range(count)]


def _blocks(raw: Tensor) -> list[slice]:
    return _parts(len(raw), max(4, BLOCK_LOGITS[raw.device.type] // raw.shape[1]))


class _BoundedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Any,
        targets: Tensor,
        slabs: list[slice],
        training: bool,
        fuse: bool,
        *settings: Any,
    ) -> tuple[Tensor, Tensor]:
        weight = weight.to(hidden.dtype)
        if bias is not None:
            bias = bias.to(hidden.dtype)
        chosen = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        score = compiled(_score, dynamic=True) if fuse else _score
        for slab in slabs:
            raw = linear(hidden[slab], weight, bias)
            keep = training and slab is slabs[-1]
            for rows in _blocks(raw):
                chosen[slab][rows], entropy[slab][rows] = score(raw[rows], targets[slab][rows], keep, *settings)
            ctx.kept = raw if keep else None
            del raw
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.slabs = slabs
        ctx.fuse = fuse
        ctx.settings = settings
        ctx.set_materialize_grads(False)  # an unused entropy then costs nothing
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        of_logprobs, of_entropy = gradients
        if of_logprobs is None:
            of_logprobs = torch.zeros_like(of_entropy)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        differentiate = compiled(_differentiate, dynamic=True) if ctx.fuse else _differentiate
        grad = ctx.kept if of_entropy is None else None  # what was kept leaves the entropy out
        ctx.kept = None
        for slab in reversed(ctx.slabs):
            scale = -of_logprobs[slab, None]  # of each row, and applied on the narrow side of the products
            if grad is None:
                grad = linear(hidden[slab], weight, bias)
                scale = torch.ones_like(scale)
                for rows in _blocks(grad):
                    of_their_entropy = None if of_entropy is None else of_entropy[slab][rows]
                    differentiate(
                        grad[rows], targets[slab][rows], of_logprobs[slab][rows], of_their_entropy, *ctx.settings
                    )
            hidden_grad[slab] = (grad @ weight) * scale
            if weight_grad is not None:
                _add_product(weight_grad, grad.T, (hidden[slab] * scale).to(grad.dtype))
            if bias_grad is not None:
                bias_grad += grad.T @ scale[:, 0].to(grad.dtype)
            grad = None
        return hidden_grad, weight_grad, bias_grad, None, None, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """A block at a time, since the whole product would be as large as the head."""
    for rows in _parts(len(total), _GRADIENT_BLOCK // total.shape[1]):
        total[rows] += left[rows] @ right
