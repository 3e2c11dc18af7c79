"""Records which experts a mixture-of-experts model chose, and makes it choose them again.

Rounding flips near ties in a router, so engine and trainer would otherwise run some tokens through different experts.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_rollout.patches.transformers import forward_through, replace_forward
from lightning_rollout.policy import mixers
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.weights.export import unwrap


def expert_layers(model: nn.Module) -> dict[int, tuple[nn.Module, Any]]:
    """By depth, each layer of the text model that has experts, and the module that holds them."""
    return {
        depth: (layer, module)
        for depth, layer in enumerate(decoder_layers(unwrap(model).get_decoder()).values())
        for name, module in layer.named_modules()
        if name.rpartition(".")[2] == "experts" and hasattr(module, "num_experts")
    }


@contextmanager
def recording(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Yields a dict that holds, by depth, the [tokens, k] choices of the latest forward pass."""
    choices: dict[int, Tensor] = {}

    def note(depth: int, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        choices[depth] = next(value for value in (*arguments, *keywords.values()) if not value.is_floating_point())

    with ExitStack() as hooks:
        for depth, (_, experts) in expert_layers(model).items():
            hooks.enter_context(experts.register_forward_pre_hook(partial(note, depth), with_kwargs=True))
        yield choices


def stacked(choices: dict[int, Tensor]) -> Tensor:
    """[tokens, depth, k] as vLLM gives them, with zeros for dense layers."""
    zeros = torch.zeros_like(choices[max(choices)])
    return torch.stack([choices.get(depth, zeros) for depth in range(max(choices) + 1)], dim=1).short()


def enable_replay(model: nn.Module) -> None:
    """The model then follows a `routed_experts` argument. It travels with the call, so recomputed layers get it."""
    for depth, (layer, experts) in expert_layers(model).items():
        vars(layer)["routing_place"] = (depth, experts.num_experts)
        replace_forward(layer, forward)


def keep_uncompiled(model: nn.Module) -> None:
    """The layers with experts. `fuse` leaves out those that have a `forward` of ours."""
    for layer, _ in expert_layers(model).values():
        replace_forward(layer, forward)


def forward(layer: Any, *args: Any, routed_experts: Tensor | None = None, **kwargs: Any) -> Any:
    if routed_experts is None:
        return mixers.forward(layer, *args, **kwargs)
    return forward_through(partial(_following, routed_experts), layer, *args, **kwargs)


def _following(routed_experts: Tensor, plain: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    depth, num_experts = layer.routing_place
    with _ForcedChoice(routed_experts[:, depth].long(), num_experts):
        return mixers.call_layer(plain, layer, *args, **kwargs)


class _ForcedChoice(TorchFunctionMode):
    """Replaces only the router's top-k, so the model's own code still turns scores into weights, with gradients."""

    def __init__(self, chosen: Tensor, num_experts: int) -> None:
        self._chosen = chosen
        self._num_experts = num_experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        ranks_experts = func in (torch.topk, Tensor.topk) and args[0].shape[-1] == self._num_experts
        if not ranks_experts or result.indices.numel() != self._chosen.numel():
            return result
        chosen = self._chosen.view_as(result.indices)
        return type(result)((args[0].gather(-1, chosen), chosen))
