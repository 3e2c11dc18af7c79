"""A forward pass that builds each layer's graph for inspection, and that no backward pass will follow.

Gradients are on only within a layer's own hooks. FSDP would otherwise prepare for a backward pass, and lose the next
real one's gradients.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rollout.policy.logprobs import in_place_of_head, model_inputs
from lightning_rollout.records import MicroBatch


def trace_layers(
    model: nn.Module,
    microbatch: MicroBatch,
    layers: Iterable[nn.Module],
    on_saved: Callable[[Tensor], None] = lambda _: None,
    on_output: Callable[[nn.Module, Tensor], None] = lambda *_: None,
) -> None:
    """`on_saved` sees what the backward pass would need, which is then dropped. No layer may hold another."""

    def enter(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        torch.set_grad_enabled(True)
        if arguments:
            return (_needing_a_gradient(arguments[0]), *arguments[1:]), keywords
        return arguments, keywords | {"hidden_states": _needing_a_gradient(keywords["hidden_states"])}

    def leave(layer: nn.Module, _: Any, output: Any) -> Any:
        torch.set_grad_enabled(False)
        hidden = output if torch.is_tensor(output) else output[0]
        on_output(layer, hidden)
        return hidden.detach() if hidden is output else output

    with torch.no_grad(), ExitStack() as hooks:
        for module in model.modules():
            if vars(module).get("gradient_checkpointing"):
                hooks.callback(setattr, module, "gradient_checkpointing", True)
                vars(module)["gradient_checkpointing"] = False
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(leave, prepend=True))
        with torch.autograd.graph.saved_tensors_hooks(on_saved, lambda packed: packed):
            in_place_of_head(model, model_inputs(model, microbatch), lambda _, states: states)


def _needing_a_gradient(hidden: Tensor) -> Tensor:
    """As it does in training, even above frozen layers. A copy, since a layer may change it in place."""
    return hidden.detach().requires_grad_().clone()
