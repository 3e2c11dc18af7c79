"""Tests that a gradient would reach every part of a model.

A kernel without a backward pass gives the right logprobs and the wrong gradient, so no other check can see it. This one
reads the graph of a forward pass. It runs no backward pass, which sharding and DDP would take for a training step's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rollout.errors import InputError
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.logprobs import in_place_of_head, model_inputs
from lightning_rollout.records import MicroBatch
from lightning_rollout.weights.export import unwrap


def check_gradient_flow(model: nn.Module, microbatch: MicroBatch) -> None:
    base = unwrap(model)
    outputs: dict[Any, str] = {}  # the graph's node for each module's output
    blocking: list[str] = []

    def note(name: str, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        if not (torch.is_grad_enabled() and torch.is_tensor(output) and output.is_floating_point()):
            return None
        if not output.requires_grad:
            if any(_carries_on(argument, output) for argument in arguments):
                blocking.append(name)
            return None
        output = output.clone()  # a node of its own, which no later change in place takes out of the graph
        outputs[output.grad_fn] = name
        return output

    _switch_modes_as_a_validation_does(model)
    with ExitStack() as hooks, tracing_a_training_pass(model):
        for layer_name, layer in decoder_layers(base).items():
            for name, module in layer.named_modules(prefix=layer_name):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        hidden = in_place_of_head(model, model_inputs(model, microbatch), lambda _, states: states)
    reached = _reached_from(hidden.grad_fn)
    cut_off = [name for node, name in outputs.items() if node not in reached]
    if blocking or cut_off or not hidden.requires_grad:
        where = f"through {blocking[0]}" if blocking else f"to {cut_off[-1] if cut_off else 'any layer'}"
        raise InputError(
            f"No gradient flows {where} in {type(base).__name__}, so training would be wrong. The usual cause is a "
            "kernel that has no backward pass. Load the model with `use_kernels=False`, and without other patches."
        )


@contextmanager
def tracing_a_training_pass(model: nn.Module) -> Iterator[None]:
    """A pass in the block builds its whole graph, through frozen and checkpointed layers too, and keeps no tensor."""

    def needing_a_gradient(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        return embedded.detach().requires_grad_().clone()

    embedding = unwrap(model).get_input_embeddings()
    checkpointed: list[Any] = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
    try:
        for module in checkpointed:
            module.gradient_checkpointing = False
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda packed: packed),
            embedding.register_forward_hook(needing_a_gradient),
        ):
            yield
    finally:
        for module in checkpointed:
            module.gradient_checkpointing = True


def _switch_modes_as_a_validation_does(model: nn.Module) -> None:
    """Lightning calls `eval`, and afterwards only assigns the flags."""
    model.eval()
    for module in model.modules():
        module.training = True


def _carries_on(argument: Any, output: Tensor) -> bool:
    """Whether the output is this argument's tokens, transformed. A table of positions only takes its device."""
    return torch.is_tensor(argument) and argument.requires_grad and argument.shape[:-1] == output.shape[:-1]


def _reached_from(root: Any) -> set[Any]:
    reached, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        # Torch gives such a node to an operator that has no backward pass.
        if node is not None and node not in reached and "NotImplemented" not in node.name():
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return reached
