"""Torch in place of the four C++ kernels around vLLM's Triton experts. Each writes into its arguments."""

import warnings

import torch
from torch.nn.functional import silu


def topk_softmax(weights, ids, token_expert_indices, logits, renormalize=False, bias=None, is_padding=None):
    assert bias is None
    best = logits.float().softmax(dim=-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(dim=-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def moe_align_block_size(ids, experts, block, sorted_ids, block_experts, total, expert_map=None, scatter_idx=None):
    """Lists each expert's places in `ids`, padded to whole blocks with a place that does not exist."""
    assert expert_map is None and scatter_idx is None
    sorted_ids.fill_(ids.numel())
    block_experts.fill_(-1)
    first_block = 0
    for expert in range(experts):
        places = (ids.flatten() == expert).nonzero()[:, 0]
        blocks = -(-len(places) // block)
        sorted_ids[first_block * block :][: len(places)] = places
        block_experts[first_block : first_block + blocks] = expert
        first_block += blocks
    total.fill_(first_block * block)


def silu_and_mul(output, both):
    gate, up = both.chunk(2, dim=-1)
    output.copy_(silu(gate) * up)


def moe_sum(by_expert, output, ids=None, expert_map=None):
    assert expert_map is None
    output.copy_(by_expert.sum(dim=1))


STAND_INS = {"_moe_C": (topk_softmax, moe_align_block_size, moe_sum), "_C": (silu_and_mul,)}
libraries = []  # whose kernels last as long as they do


def stand_in(_):
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        for namespace, functions in STAND_INS.items():
            libraries.append(library := torch.library.Library(namespace, "IMPL"))
            for function in functions:
                library.impl(function.__name__, function, "CUDA", allow_override=True)
