"""The forward pass: a micro-batch in, the logprobs of its sampled tokens out."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import lora_scalings, without_adapter
from lightning_rollout.patches.transformers import attention_implementation
from lightning_rollout.policy import router_loss
from lightning_rollout.policy.attention import TREE_ATTENTION, TREE_ATTENTION_WITH_SINKS, TokenForest
from lightning_rollout.policy.context_parallel import gather_shares, group_of, share_of
from lightning_rollout.policy.head import LogitTransform, head_logprobs
from lightning_rollout.policy.image_layout import image_blocks, layout_of, rotary_positions, vision_arguments
from lightning_rollout.policy.mixers import TreeMixing, is_connected
from lightning_rollout.policy.walk import Walk
from lightning_rollout.records import Chunking, MicroBatch, Sampling
from lightning_rollout.weights.export import unwrap


class Inputs(NamedTuple):
    arguments: dict[str, Any]  # for the model
    sources: Tensor  # for each sampled token, the place of the one before it among the model's flattened rows
    walk: Walk | None = None


def token_logprobs(model: nn.Module, microbatch: MicroBatch) -> Tensor:
    """The fp32 logprob of each of `microbatch.target_ids`, under the settings that it was sampled with.

    With gradients on, it leaves each token's `entropy` on the micro-batch. The first such call also scores the
    micro-batch's supervised tokens in the same pass, for `accumulate_gradients` to add their loss.

    Args:
        model: A Hugging Face causal language model, which may be wrapped or sharded.
        microbatch: On the model's device.

    Example::

        def loss(self, microbatch):
            logprobs = token_logprobs(self.model, microbatch)
            return -(logprobs * microbatch.advantages * microbatch.loss_weights).sum()
    """
    scored = partial(_scored, LogitTransform.of(unwrap(model).config), microbatch.chunking)
    sampled = len(microbatch.target_ids)
    sources = microbatch.supervised_source_index
    if not torch.is_grad_enabled() or microbatch.supervised_logprobs is not None:
        sources = None

    def score(head: nn.Module, hidden: Tensor) -> Tensor:
        if sources is None:
            logprobs, entropy = scored(hidden, head, microbatch.target_ids, microbatch.sampling)
        else:
            logprobs, entropy = _score_with_supervised(hidden, head, microbatch, scored)
        if logprobs.requires_grad:
            microbatch.entropy = entropy
            if microbatch.logprobs is None:
                microbatch.logprobs = logprobs.detach()[:sampled]
        return logprobs

    if sources is None:
        return _policy_pass(model, microbatch, model_inputs(model, microbatch), score)
    # One tensor leaves the head, so that a gradient of either part makes a sharded model gather its weights.
    both = replace(microbatch, source_index=torch.cat([microbatch.source_index, sources]))
    logprobs = _policy_pass(model, microbatch, model_inputs(model, both), score)
    if logprobs.requires_grad:
        microbatch.supervised_logprobs = logprobs[sampled:]
    return logprobs[:sampled]


def _policy_pass(
    model: nn.Module, microbatch: MicroBatch, inputs: Inputs, score: Callable[[nn.Module, Tensor], Tensor]
) -> Tensor:
    """The first with gradients also leaves the routers' loss on the micro-batch, if the model is to have one."""
    base = unwrap(model)
    setting = router_loss.setting_of(base)
    if setting is None or not torch.is_grad_enabled() or microbatch.router_loss is not None:
        return in_place_of_head(model, inputs, score)
    with router_loss.recording(base) as calls:
        logprobs = in_place_of_head(model, inputs, score)
    rows = None if uses_trees(model) else len(inputs.arguments["input_ids"])
    by_chunk = router_loss.usage(setting, calls)
    usage = inputs.walk.joined(by_chunk) if inputs.walk else by_chunk[0]
    microbatch.router_loss = router_loss.imbalance(usage, microbatch, inputs.sources, rows)
    return logprobs


def _scored(
    transform: LogitTransform,
    chunking: Chunking | None,
    hidden: Tensor,
    head: nn.Module,
    targets: Tensor,
    sampling: Sampling,
) -> tuple[Tensor, Tensor]:
    """Ranks that share the micro-batch each score a part of its tokens."""
    group = group_of(chunking)
    own = share_of(len(targets), group)
    logprobs, entropy = head_logprobs(hidden[own], head, targets[own], transform, sampling, chunking)
    return gather_shares(logprobs, 0, len(targets), group), gather_shares(entropy, 0, len(targets), group)


def _score_with_supervised(
    hidden: Tensor, head: nn.Module, microbatch: MicroBatch, scored: Callable[..., tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The logprobs of the sampled tokens followed by those of the supervised ones, and the entropy of the former."""
    assert microbatch.supervised_target_ids is not None
    sampled = len(microbatch.target_ids)
    plain = microbatch.sampling.plain()
    if microbatch.sampling == plain:  # each call of the head keeps logits and a copy of its weights
        targets = torch.cat([microbatch.target_ids, microbatch.supervised_target_ids])
        logprobs, entropy = scored(hidden, head, targets, plain)
        return logprobs, entropy[:sampled]
    logprobs, entropy = scored(hidden[:sampled], head, microbatch.target_ids, microbatch.sampling)
    supervised, _ = scored(hidden[sampled:], head, microbatch.supervised_target_ids, plain)
    return torch.cat([logprobs, supervised]), entropy


def token_values(critic: nn.Module, microbatch: MicroBatch) -> Tensor:
    """In fp32, the critic's value of the state in which each token was sampled."""

    def value(head: Any, hidden: Tensor) -> Tensor:
        return (hidden.float() * head.weight.float()).sum(dim=1) + head.bias.float()

    return in_place_of_head(critic, model_inputs(critic, microbatch), value)


@torch.no_grad()
def reference_logprobs(model: nn.Module, microbatch: MicroBatch) -> Tensor:
    """`token_logprobs` of a LoRA model's base, which needs no second copy of the weights.

    Args:
        model: A model with PEFT's LoRA layers.
        microbatch: On the model's device.

    Example::

        log_ratio = token_logprobs(self.model, microbatch) - reference_logprobs(self.model, microbatch)
    """
    if not lora_scalings(model):
        raise InputError("Only a model with a `peft_config` has its reference inside it.")
    try:
        with without_adapter(model):
            return token_logprobs(model, microbatch)
    finally:
        torch.clear_autocast_cache()  # its casts of the weights have no gradient, and the next pass would use them


def uses_trees(model: nn.Module) -> bool:
    base = unwrap(model)
    return attention_implementation(base) in (TREE_ATTENTION, TREE_ATTENTION_WITH_SINKS) and is_connected(base)


def model_inputs(model: nn.Module, microbatch: MicroBatch) -> Inputs:
    if not uses_trees(model):
        return padded_inputs(microbatch)
    inputs = tree_inputs(model, microbatch)
    if microbatch.chunking is None:
        return inputs
    forest = inputs.arguments["token_forest"]
    return inputs._replace(walk=Walk(forest, microbatch.depths_on_host(), microbatch.chunking))


def tree_inputs(model: nn.Module, microbatch: MicroBatch) -> Inputs:
    positions = microbatch.position_ids[None]
    blocks = None
    if microbatch.vision:
        base = unwrap(model)
        layout = layout_of(base)
        if layout is None:
            raise InputError("The micro-batch has images, so `enable_trees` must be given the model's `vision`.")
        positions = rotary_positions(base, layout, microbatch)
        blocks = image_blocks(layout, microbatch)
    mixing = TreeMixing(microbatch.depths_on_host(), microbatch.input_ids.device)
    arguments: dict[str, Any] = {
        "input_ids": microbatch.input_ids[None],
        "position_ids": positions,
        # Transformers passes a 4D mask through untouched, and would otherwise build one of tokens x tokens.
        "attention_mask": microbatch.input_ids.new_zeros((1, 1, 1, 1), dtype=torch.bool),
        "token_forest": TokenForest(microbatch.position_ids, microbatch.subtree_ends, mixing, blocks),
    }
    if microbatch.routed_experts is not None:
        arguments["routed_experts"] = microbatch.routed_experts
    return Inputs(arguments | vision_arguments(microbatch.vision, arguments["input_ids"]), microbatch.source_index)


def padded_inputs(microbatch: MicroBatch) -> Inputs:
    """One right-padded row for each path through the trees, which is right for any causal model."""
    positions = microbatch.position_ids
    sources = microbatch.source_index
    tokens = len(positions)
    count, longest = microbatch.padded_shape or microbatch.measure_paths()
    places = torch.arange(tokens, device=positions.device)
    leaves = (microbatch.subtree_ends == places + 1).nonzero_static(size=count)[:, 0]
    # In depth-first order, a leaf's ancestor at some depth is the last token of that depth up to it.
    by_depth, order = (positions * tokens + places).sort()
    depths = torch.arange(longest, device=positions.device)
    ancestors = order[torch.searchsorted(by_depth, depths * tokens + leaves[:, None], right=True) - 1]
    rows = ancestors.masked_fill(depths > positions[leaves, None], -1)
    arguments = {"input_ids": microbatch.input_ids[rows], "attention_mask": (rows >= 0).long()}
    arguments |= vision_arguments(microbatch.vision, arguments["input_ids"])
    if microbatch.routed_experts is not None:
        arguments["routed_experts"] = microbatch.routed_experts[rows.flatten()]
    # And the first leaf at or after a token lies below it.
    return Inputs(arguments, torch.searchsorted(leaves, sources) * longest + positions[sources])


def in_place_of_head(model: nn.Module, inputs: Inputs, compute: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
    """Runs the model through its own `forward`, wrappers and all, with `compute(head, hidden)` for its output head.

    That happens within the head's call, which is the only time that a sharded head has its weights.
    """
    head = unwrap(model).get_output_embeddings()
    states: list[Tensor] = []
    results: list[Tensor] = []

    @torch.compiler.disable
    def take_states(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        states.append(arguments[0].flatten(0, 1).index_select(0, inputs.sources))
        return arguments[0].detach()[:, :0]  # no tokens, so that the head's own product costs nothing

    @torch.compiler.disable
    def replace_logits(*_: Any) -> Tensor:
        results.append(compute(head, states.pop()))
        return results[0].flatten()[None, :1, None].clone()

    with (
        head.register_forward_pre_hook(take_states),
        head.register_forward_hook(replace_logits, prepend=True),
        inputs.walk.through(model) if inputs.walk else nullcontext(),
    ):
        logits = model(**inputs.arguments, use_cache=False).logits
    # Adds nothing, but FSDP and ZeRO gather weights for the backward pass when a gradient reaches the model's output.
    return results[0] + logits[:, :0].sum()
