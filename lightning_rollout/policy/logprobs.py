"""The forward pass: a micro-batch in, the logprobs of its sampled tokens out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_rollout.policy.attention import TREE_ATTENTION, TokenForest
from lightning_rollout.policy.head import LogitTransform, head_logprobs
from lightning_rollout.records import MicroBatch
from lightning_rollout.weights.export import unwrap


def token_logprobs(model: nn.Module, microbatch: MicroBatch) -> Tensor:
    """The fp32 logprob of each of `microbatch.target_ids`, under the settings that it was sampled with."""
    if uses_trees(model):
        hidden = tree_states(model, microbatch, TokenForest(microbatch.position_ids, microbatch.subtree_ends))
    else:
        hidden = padded_states(model, microbatch)
    base = unwrap(model)
    logprobs, entropy = head_logprobs(
        hidden, base.get_output_embeddings(), microbatch.target_ids, LogitTransform.of(base.config), microbatch.sampling
    )
    if logprobs.requires_grad and microbatch.logprobs is None:
        microbatch.logprobs, microbatch.entropy = logprobs.detach(), entropy
    return logprobs


def uses_trees(model: nn.Module) -> bool:
    return bool(unwrap(model).config.get_text_config()._attn_implementation == TREE_ATTENTION)


def tree_states(model: nn.Module, microbatch: MicroBatch, forest: TokenForest) -> Tensor:
    states = head_input(
        model,
        input_ids=microbatch.input_ids[None],
        position_ids=microbatch.position_ids[None],
        # Transformers passes a 4D mask through untouched, and would otherwise build one of tokens x tokens.
        attention_mask=microbatch.input_ids.new_zeros((1, 1, 1, 1), dtype=torch.bool),
        token_forest=forest,
    )
    return states[0].index_select(0, microbatch.source_index)


def padded_states(model: nn.Module, microbatch: MicroBatch) -> Tensor:
    """One right-padded row for each path through the trees, which is right for any causal model."""
    ends = microbatch.subtree_ends
    leaves = (ends == torch.arange(1, len(ends) + 1, device=ends.device)).nonzero()[:, 0]
    paths = [microbatch.input_ids[: leaf + 1][ends[: leaf + 1] > leaf] for leaf in leaves.tolist()]
    rows = pad_sequence(paths, batch_first=True, padding_value=-1)
    states = head_input(model, input_ids=rows.clamp(min=0), attention_mask=(rows >= 0).long())
    # In depth-first order, the first leaf at or after a token lies below it.
    return states[torch.searchsorted(leaves, microbatch.source_index), microbatch.position_ids[microbatch.source_index]]


def head_input(model: nn.Module, **inputs: Any) -> Tensor:
    """Runs the model through its own `forward`, wrappers and all, and takes what would have entered its head."""
    taken = []

    def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        taken.append(arguments[0])
        return arguments[0][:, :0]

    with unwrap(model).get_output_embeddings().register_forward_pre_hook(take):
        model(**inputs, use_cache=False)
    return taken[0]
