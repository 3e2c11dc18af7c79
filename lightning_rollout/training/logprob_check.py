"""Compares the engine's logprobs with those that the training pass computed anyway."""

from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer

from lightning_rollout.errors import LogprobGapError
from lightning_rollout.records import MicroBatch
from lightning_rollout.training.ranks import gather


def check_logprobs(trainer: Trainer, microbatches: Iterable[MicroBatch], limit: float | None) -> dict[str, float]:
    """Returns the metrics, or raises on every rank if any rank's engine is further off than `limit`."""
    ranks = [totals for totals in gather(trainer, _totals(microbatches)) if totals]
    if not ranks:
        return {}
    for totals in ranks:
        # A mean over few tokens is noisy, so the limit is wider there: twice as wide for 16 tokens.
        if limit is not None and not totals["gap"] <= limit * (totals["compared"] + 4 * totals["compared"] ** 0.5):
            raise LogprobGapError(
                f"After {trainer.global_step} steps, the engine's logprobs are a mean of "
                f"{totals['gap'] / totals['compared']:.3f} from the trainer's over {totals['compared']:.0f} tokens. "
                f"Rounding explains about 0.05, and `max_logprob_gap` is {limit}. The engine does not hold the "
                "trainer's weights, or runs the model differently. The optimizer has not stepped on this batch."
            )
        if limit is not None and not totals["compared"]:
            raise LogprobGapError(
                "None of the engine's logprobs is finite. The optimizer has not stepped on this batch."
            )
    total = {name: sum(totals[name] for totals in ranks) for name in ranks[0]}
    compared = max(total["compared"], 1)
    return {
        "entropy": total["entropy"] / total["tokens"],
        "sampling/sampling_logp_difference/mean": total["gap"] / compared,
        "sampling/sampling_logp_difference/max": max(totals["largest"] for totals in ranks),
        "sampling/importance_sampling_ratio/mean": total["ratio"] / compared,
        "sampling/nonfinite_logprobs": total["tokens"] - total["compared"],
    }


def _totals(microbatches: Iterable[MicroBatch]) -> dict[str, float]:
    columns = [
        torch.stack([batch.logprobs, batch.sampling_logprobs, batch.entropy])[:, batch.loss_weights > 0]
        for batch in microbatches
        if batch.logprobs is not None and batch.entropy is not None
    ]
    if not sum(part.numel() for part in columns):
        return {}
    logprobs, sampled, entropy = torch.cat(columns, dim=1).cpu()
    difference = (logprobs - sampled)[sampled.isfinite()]
    return {
        "tokens": float(len(logprobs)),
        "compared": float(len(difference)),
        "entropy": entropy.sum().item(),
        "gap": difference.abs().sum().item(),
        "largest": difference.abs().max().item() if len(difference) else 0.0,
        "ratio": difference.exp().sum().item(),
    }
