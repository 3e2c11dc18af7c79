"""The two kernels of tree attention, against a dense mask."""

import pytest
import torch

from lightning_rollout.data.packing import pack
from lightning_rollout.policy import blockwise_attention, flex_attention
from lightning_rollout.policy.attention import TokenForest
from lightning_rollout.policy.sight import BLOCK, ImageBlocks
from lightning_rollout.records import Sampling
from tests import tiny

IMAGE = slice(3, 200)


def make_forest(prompts=3, seed=0, **options):
    (microbatch,) = pack(tiny.make_samples(seed, prompts, longest=400), Sampling(1), 1.0, 10**6)
    return TokenForest(microbatch.position_ids, microbatch.subtree_ends, **options)


def with_an_image(in_full_layers):
    forest = TokenForest(torch.arange(700), torch.full((700,), 700))
    last = torch.arange(700)
    last[IMAGE] = IMAGE.stop - 1
    forest.image_blocks = ImageBlocks(last, in_full_layers)
    return forest


def dense_attention(forest, queries, query, key, value, window, softcap, sinks):
    places = torch.arange(len(forest.position_ids))
    visible = (places <= places[:, None]) & (places[:, None] < forest.subtree_ends)
    if forest.image_blocks and (window or forest.image_blocks.in_full_layers):
        visible[IMAGE, IMAGE] = True
    if window:
        visible &= forest.position_ids[:, None] - forest.position_ids < window
    scores = query @ key.repeat_interleave(2, dim=1).mT * 0.5
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible[queries], -torch.inf)
    total = scores.exp().sum(dim=-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.exp()[:, None, None]
    return (scores.exp() / total @ value.repeat_interleave(2, dim=1)).transpose(1, 2)


def random_states(forest, queries):
    torch.manual_seed(0)
    length = len(forest.position_ids)
    shapes = [(1, 4, len(range(length)[queries]), 16), (1, 2, length, 16), (1, 2, length, 16)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("window", "softcap", "has_sinks"), [(None, None, False), (70, 2.0, False), (None, None, True)]
)
@pytest.mark.parametrize("case", ["trees", "some queries", "image", "image in windows"])
def test_outputs_and_gradients_are_those_of_a_dense_mask(case, window, softcap, has_sinks):
    queries = slice(333, 900) if case == "some queries" else slice(None)
    forest = with_an_image(case == "image") if "image" in case else make_forest(2, queries=queries)
    states = random_states(forest, queries)
    sinks = torch.randn(4, requires_grad=True) if has_sinks else None
    actual = forest.attend(*states, 0.5, window, softcap, sinks)
    expected = dense_attention(forest, queries, *states, window, softcap, sinks)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    inputs = [*states, sinks] if has_sinks else states
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("window", "softcap", "queries"), [(None, None, slice(333, 900)), (70, 2.0, slice(None))])
@torch.no_grad()
def test_the_gpu_kernel_agrees_with_a_dense_mask(window, softcap, queries):
    """Compiled FlexAttention obeys the block mask on a CPU too, though it has no backward pass there."""
    torch.compiler.reset()
    forest = with_an_image(False) if window else make_forest(queries=queries)
    states = [one.detach() for one in random_states(forest, queries)]
    actual, _ = flex_attention.attend(*states, flex_attention.plan(forest.sight(window)), 0.5, softcap, False)
    expected = dense_attention(forest, queries, *states, window, softcap, None)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_the_work_grows_with_the_trees_and_not_with_the_square_of_the_pack():
    def blocks_per_query_block(prompts):
        forest = make_forest(prompts)
        mask = flex_attention.plan(forest.sight(None))
        return (mask.kv_num_blocks + mask.full_kv_num_blocks).sum() / (len(forest.position_ids) / BLOCK)

    assert blocks_per_query_block(100) < 1.5 * blocks_per_query_block(10)


def test_a_long_sequences_masks_grow_only_with_its_length():
    forest = TokenForest(torch.arange(8192), torch.full((8192,), 8192))
    assert sum(block.mask.numel() for block in blockwise_attention.plan(forest.sight(None))) <= 8192 * BLOCK
