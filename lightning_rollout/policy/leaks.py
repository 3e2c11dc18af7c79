"""Tests that a model's tokens meet only in the functions that know the trees.

With stand-ins for those, no token can affect another. So a NaN in one must stay there, which rounding cannot hide.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rollout.policy import layer_inputs
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.logprobs import Inputs, in_place_of_head, tree_inputs
from lightning_rollout.policy.mixers import Scan
from lightning_rollout.records import MicroBatch
from lightning_rollout.weights.export import unwrap

_POISONED = 2  # the token, with others before and after it


class ForestOfLoneTokens:
    """For a pass in which each token sees only itself. An output is NaN wherever one of its inputs is.

    It is no dataclass, since FSDP would give the layers a copy of one.
    """

    def __init__(self) -> None:
        self.windows_used: list[int | None] = []
        self.has_sinks = False

    @property
    def mixing(self) -> "ForestOfLoneTokens":
        return self

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, _: Any, sinks: Tensor | None
    ) -> Tensor:
        self.windows_used.append(window)
        self.has_sinks |= sinks is not None
        output = value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])
        return _with_nans_of([states.transpose(1, 2) for states in (query, key, value)], output)

    def convolve(self, convolve: Callable[[Tensor], Tensor], hidden: Tensor, reach: int) -> Tensor:
        return hidden

    def scan(self, scan: Scan, tensors: list[Tensor]) -> Tensor:
        return _with_nans_of(tensors, tensors[0])


class _ForestThatTriesScans(ForestOfLoneTokens):
    def __init__(self) -> None:
        super().__init__()
        self.carries_states: dict[tuple[torch.Size, ...], bool] = {}  # by the shapes of a scan

    def scan(self, scan: Scan, tensors: list[Tensor]) -> Tensor:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self.carries_states:
            self.carries_states[shapes] = _carries_states(scan, tensors)
        return super().scan(scan, tensors)


def why_tokens_leak(model: nn.Module, microbatch: MicroBatch) -> str | None:
    """In train mode and in eval mode, since a layer may take a fused path in only one of them."""
    with ExitStack() as modes:
        for module in model.modules():
            modes.callback(setattr, module, "training", module.training)
        given = []
        for training in (False, True):
            for module in model.modules():
                module.training = training
            forest = _ForestThatTriesScans()
            with layer_inputs.recording(model) as calls:
                poisoned = _poisoned_tokens(model, microbatch, forest)
            if poisoned != [_POISONED]:
                return "a layer mixes its tokens in a way that does not follow trees"
            if not all(forest.carries_states.values()):
                return "its scan's kernel does not carry a state and its gradient from one call to the next"
            given.append([tensor for call in calls for tensor in call.others])
            microbatch = replace(microbatch, input_ids=microbatch.input_ids.roll(1))
    # Such as embeddings of n-grams, which the NaN does not pass through.
    if not all(torch.equal(first, second) for first, second in zip(*given, strict=True)):
        return "its layers read the tokens by another way than their hidden states"
    return None


def _poisoned_tokens(model: nn.Module, microbatch: MicroBatch, forest: ForestOfLoneTokens) -> list[int]:
    def poison(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        hidden[:, _POISONED] = torch.nan

    arguments = tree_inputs(model, microbatch).arguments | {"token_forest": forest}
    every_token = torch.arange(len(microbatch.input_ids), device=microbatch.input_ids.device)
    first_layer = next(iter(decoder_layers(unwrap(model).get_decoder()).values()))
    with first_layer.register_forward_pre_hook(poison, with_kwargs=True):
        states = in_place_of_head(model, Inputs(arguments, every_token), lambda _, hidden: hidden)
    return states.isnan().any(dim=1).nonzero()[:, 0].tolist()


def _with_nans_of(tensors: list[Tensor], output: Tensor) -> Tensor:
    """All are [1, tokens, ...]."""
    has_nan = torch.cat([tensor.isnan().flatten(2) for tensor in tensors], dim=2).any(dim=2)
    return output.flatten(2).masked_fill(has_nan[..., None], torch.nan).view(output.shape)


def _carries_states(scan: Scan, like: list[Tensor]) -> bool:
    """The scan may be an installed kernel. Two tokens in two calls must give the gradient that they give in one.

    That of the second's output by the first's value comes through the state alone, so rounding cannot hide its loss.
    """
    with torch.inference_mode(False), torch.enable_grad():
        tensors = [torch.full((1, 2, *one.shape[2:]), 0.1, dtype=one.dtype, device=one.device) for one in like]
        values = tensors[0].requires_grad_()
        together, _ = scan(tensors, None)
        _, states = scan([tensor[:, :1] for tensor in tensors], None)
        apart, _ = scan([tensor[:, 1:] for tensor in tensors], states)
        (expected,) = torch.autograd.grad(together[:, 1].sum(), values)
        (actual,) = torch.autograd.grad(apart.sum(), values)
    return bool((actual - expected)[:, 0].float().norm() < 0.1 * expected[:, 0].float().norm())
