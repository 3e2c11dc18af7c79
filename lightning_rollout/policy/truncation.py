"""Top-k and top-p, for the engine that samples and the trainer that scores the same distribution."""

import torch
from torch import Tensor

from lightning_rollout.records import Sampling

_EXCLUDED = -1e30  # finite, so that probability times logprob is 0 and not NaN


def truncate_logits(logits: Tensor, sampling: Sampling, keep: Tensor | None = None) -> Tensor:
    """Top-k, then top-p of what is left, as in vLLM.

    `keep` [rows, 1] names tokens that stay in any case: rounding can put a sampled token just outside the set.
    """
    use_top_k = 0 < sampling.top_k < logits.shape[-1]
    use_top_p = sampling.top_p < 1
    if not (use_top_k or use_top_p):
        return logits
    excluded = torch.zeros_like(logits, dtype=torch.bool)
    if use_top_k:
        excluded = logits < logits.topk(sampling.top_k).values[:, -1:]
    if use_top_p:
        ranked, order = logits.masked_fill(excluded, _EXCLUDED).softmax(dim=-1).sort(descending=True, stable=True)
        excluded |= excluded.scatter(1, order, ranked.cumsum(dim=-1) - ranked >= sampling.top_p)
    if keep is not None:
        excluded.scatter_(1, keep, False)
    return logits.masked_fill(excluded, _EXCLUDED)
