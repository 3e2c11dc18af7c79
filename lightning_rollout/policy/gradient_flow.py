"""Tests that a gradient would flow through every layer of a model.

A kernel without a backward pass gives the right logprobs and the wrong gradient, so no other check can see it. This one
reads the graph of a forward pass. It runs no backward pass, which sharding and DDP would take for a training step's.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import is_lora_weight
from lightning_rollout.patches.torch import stands_for_no_backward
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.logprobs import in_place_of_head, model_inputs
from lightning_rollout.policy.tracing import trace_layers
from lightning_rollout.records import MicroBatch
from lightning_rollout.weights.export import unwrap


def check_gradient_flow(model: nn.Module, microbatch: MicroBatch) -> None:
    """It leaves the model in train mode."""
    base = unwrap(model)
    names = {module: name for name, module in base.named_modules()}
    outputs: dict[Any, nn.Module] = {}  # by their nodes in the present layer's graph
    unreached: list[nn.Module] = []

    def refuse(place: str) -> None:
        raise InputError(
            f"No gradient flows {place} in {type(base).__name__}, so training would be wrong. The usual cause is a "
            "kernel that has no backward pass. Load the model with `use_kernels=False`, and without other patches."
        )

    def note_output(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        if not (torch.is_grad_enabled() and torch.is_tensor(output) and output.is_floating_point()):
            return None
        if any(_carries_on(argument, output) for argument in arguments) and not _has_backward(output.grad_fn):
            refuse(f"through {names[module]}")
        if not output.requires_grad:
            return None
        output = output.clone()  # a node of its own, which no later change in place takes out of the graph
        outputs[output.grad_fn] = module
        return output

    def check_layer(layer: nn.Module, output: Tensor) -> None:
        if not _has_backward(output.grad_fn):
            refuse(f"through {names[layer]}")
        reached = _reached_from(output.grad_fn)
        # DoRA also calls its factors for a length that is meant to get no gradient.
        trained = {module for node, module in outputs.items() if node in reached and is_lora_weight(names[module])}
        unreached.extend(one for node, one in reversed(outputs.items()) if node not in reached and one not in trained)
        outputs.clear()

    layers = [*decoder_layers(base).values(), *_outer_norms(base)]
    _switch_modes_as_a_validation_does(model)
    with ExitStack() as hooks:
        for part in {module for layer in layers for module in layer.modules()} - set(layers):
            hooks.enter_context(part.register_forward_hook(note_output))
        trace_layers(model, microbatch, layers, on_output=check_layer)
    if unreached and _values_matter(model, microbatch, set(unreached)):
        refuse(f"back to {names[unreached[0]]}")


@torch.no_grad()
def _values_matter(model: nn.Module, microbatch: MicroBatch, modules: set[nn.Module]) -> bool:
    """Scores that only rank experts or keys rightly get no gradient. Scaling those changes nothing."""

    def final_states() -> Tensor:
        return in_place_of_head(model, model_inputs(model, microbatch), lambda _, states: states).float()

    plain = final_states()
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: output * 16))
        scaled = final_states()
    return not (scaled - plain).norm() <= 0.02 * plain.norm()


def _outer_norms(model: nn.Module) -> list[nn.Module]:
    """Such as the one before the head. Outside the layers, they are all that kernels replace."""
    inner = {module for layer in decoder_layers(model).values() for module in layer.modules()}
    return [module for module in model.modules() if type(module).__name__.endswith("Norm") and module not in inner]


def _switch_modes_as_a_validation_does(model: nn.Module) -> None:
    """Lightning calls `eval`, and afterwards only assigns the flags."""
    model.eval()
    for module in model.modules():
        module.training = True


def _carries_on(argument: Any, output: Tensor) -> bool:
    """Whether the output is this argument's tokens, transformed."""
    return torch.is_tensor(argument) and argument.requires_grad and argument.shape[:-1] == output.shape[:-1]


def _has_backward(node: Any) -> bool:
    return node is not None and not stands_for_no_backward(node)


def _reached_from(root: Any) -> set[Any]:
    reached = set()
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if _has_backward(node) and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return reached
