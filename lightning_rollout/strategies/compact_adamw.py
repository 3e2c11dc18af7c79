"""AdamW whose state takes little room between steps.

A step widens a few rows at a time to fp32, runs torch's AdamW on them, and stores them again:

- The two moments go into 8 bits each, by bitsandbytes' blockwise quantiser. The second is stored as its root, which has
  the range of the first. As a square, it would round to zero beside a large neighbour, and the step would explode.
- A bf16 weight keeps what rounding took from it in a 16-bit remainder, so the two together are an fp32 weight.

Nothing is random, and no block spans two rows, so the result does not depend on how rows are divided among ranks.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import zeros as sharded_zeros
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from typing_extensions import override

from lightning_rollout.errors import InputError
from lightning_rollout.strategies.offload import local

Tensors = dict[str, Tensor]

_BLOCK = 64  # numbers that share a scale
_LEAST_SHARE = 5e-5  # of its block's scale, for a first moment to count
_AT_A_TIME = {"cpu": 1 << 18, "cuda": 1 << 24}  # numbers; on a CPU, what stays in its caches


def compact_bytes(shape: torch.Size, dtype: torch.dtype) -> int:
    """Of a weight's state."""
    return sum(tensor.nbytes for tensor in _state_shapes(shape, dtype).values())


def _state_shapes(shape: torch.Size, dtype: torch.dtype) -> Tensors:
    """A weight's state, as tensors without memory. Each has the weight's rows."""

    def empty(size: tuple[int, ...], kind: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=kind, device="meta")

    state = {}
    row = shape[1:].numel()
    for moment in ("first", "second"):
        if row % _BLOCK == 0:
            state[moment] = empty(shape, torch.uint8)
            state[f"{moment}_scales"] = empty((shape[0], row // _BLOCK), torch.float32)
        else:  # such as a bias or a norm
            state[moment] = empty(shape, torch.float32)
    if dtype == torch.bfloat16:
        state["remainder"] = empty(shape, torch.int16)
    return state


class CompactAdamW(Optimizer):
    """For weights in bf16 or fp32, whole or under FSDP2."""

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay})

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
        return loss

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch would cast the state to its weight's type."""
        super().load_state_dict(state_dict | {"state": {}})
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if saved := state_dict["state"].get(key):
                    self.state[parameter] = _restored(saved, parameter)

    @torch.no_grad()
    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(_first_state(parameter))
        tensors = state | {"weight": parameter, "gradient": parameter.grad}
        step = float(tensors.pop("step"))
        own = {name: torch.atleast_1d(local(tensor)) for name, tensor in tensors.items()}
        count = math.ceil(_AT_A_TIME[parameter.device.type] / parameter.shape[1:].numel())
        for start in range(0, len(own["weight"]), count):
            _update_rows({name: tensor[start : start + count] for name, tensor in own.items()}, step, group)
        state["step"] += 1


def _first_state(parameter: Tensor) -> Tensors:
    state = {"step": torch.zeros((), device="cpu")}
    for name, like in _state_shapes(parameter.shape, parameter.dtype).items():
        if isinstance(parameter, DTensor):
            state[name] = sharded_zeros(
                like.shape, dtype=like.dtype, device_mesh=parameter.device_mesh, placements=parameter.placements
            )
        else:
            state[name] = torch.zeros_like(like, device=parameter.device)
    return state


def _restored(saved: Tensors, parameter: Tensor) -> Tensors:
    shapes = _state_shapes(parameter.shape, parameter.dtype)
    if ("remainder" in saved) != ("remainder" in shapes):
        raise InputError("With `optimizer='adamw_8bit'`, a run must resume in the checkpoint's `precision`.")
    return {"step": saved["step"].cpu()} | {name: saved[name].to(parameter.device) for name in shapes}


def _update_rows(rows: Tensors, steps_before: float, group: dict[str, Any]) -> None:
    weight = full_weight(rows["weight"], rows.get("remainder"))
    first = _load_moment(rows, "first")
    second = _load_moment(rows, "second").square_()
    adamw(
        params=[weight],
        grads=[rows["gradient"].float().contiguous()],
        exp_avgs=[first],
        exp_avg_sqs=[second],
        max_exp_avg_sqs=[],
        state_steps=[weight.new_full((), steps_before)],
        fused=True,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=False,
    )
    _store_moment(rows, "first", first)
    _store_moment(rows, "second", second.sqrt_())
    rows["weight"].copy_(weight)
    if "remainder" in rows:
        lost = weight.view(torch.int32) - rows["weight"].float().view(torch.int32)
        rows["remainder"].copy_(lost.clamp_(max=torch.iinfo(torch.int16).max))  # a tie is one more than that


def full_weight(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """In fp32. The remainder counts the fp32 numbers that lie between this and the rounded weight."""
    full = weight.float().contiguous()
    if remainder is not None:
        # A callback may have set the weight to zero, and the bits below zero's are a NaN's.
        full.view(torch.int32).add_(remainder.masked_fill(weight == 0, 0))
    return full


def _load_moment(rows: Tensors, moment: str) -> Tensor:
    from bitsandbytes.functional import dequantize_blockwise

    stored = rows[moment]
    if stored.dtype == torch.float32:
        return stored
    levels = _levels_when_read(moment, stored.device)
    return dequantize_blockwise(stored, absmax=rows[f"{moment}_scales"].view(-1), code=levels, blocksize=_BLOCK)


def _store_moment(rows: Tensors, moment: str, values: Tensor) -> None:
    from bitsandbytes.functional import quantize_blockwise

    stored = rows[moment]
    if stored.dtype == torch.float32:  # it was updated in place
        return
    levels = _levels(moment, stored.device)
    quantize_blockwise(values, levels, absmax=rows[f"{moment}_scales"].view(-1), out=stored, blocksize=_BLOCK)


@cache
def _levels(moment: str, device: torch.device) -> Tensor:
    """The 256 values that a byte stands for, as shares of its block's scale."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=moment == "first").to(device, torch.float32)


@cache
def _levels_when_read(moment: str, device: torch.device) -> Tensor:
    """On a CPU the quantiser stores a zero as 1.5e-5, and Adam would make a full step of that."""
    levels = _levels(moment, device)
    return levels.masked_fill(levels.abs() < _LEAST_SHARE, 0) if moment == "first" else levels
