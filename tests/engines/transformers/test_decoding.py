"""The Transformers engine's own sampling and KV cache."""

import pytest
import torch

from lightning_rollout.engines.transformers.decoding import Job, _invert, decode
from lightning_rollout.engines.transformers.kv_cache import group_attention
from lightning_rollout.records import Request, Sampling
from tests import tiny


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_a_draw_finds_its_place_in_the_cumulative_distribution_and_never_an_excluded_token(vocabulary):
    torch.manual_seed(0)
    weights = torch.rand(2000, vocabulary) ** 8 * (torch.arange(vocabulary) % 3 == 1)
    draws, ends = torch.rand(2000, 1, dtype=torch.float64), weights.double().cumsum(dim=1)
    draws[:2, 0] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens = _invert(weights, draws)
    assert (weights.gather(1, tokens) > 0).all()
    assert (tokens == torch.searchsorted(ends, draws * ends[:, -1:], right=True)).float().mean() > 0.998


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
def test_rows_that_end_at_different_times_keep_the_models_own_logprobs(kind):
    """The first row ends at the last position that the model has, and stays in the batch for a while."""
    reference, model = (tiny.make_model(kind, max_position_embeddings=160).eval() for _ in range(2))
    group_attention(model)
    requests = [Request([3] * 158, Sampling(2), 0)]
    requests += [Request([4, 5, 6][: 1 + row % 3], Sampling(12 * row), row) for row in range(1, 13)]
    finished = [pair for step in decode(model, [Job(one, None) for one in requests], {}, False) for pair in step]
    assert [len(result.token_ids) for _, result in finished] == [one.sampling.max_tokens for one in requests]
    assert tiny.logprob_gap(reference, [result.completion(job.request, 0) for job, result in finished]) < 1e-4
