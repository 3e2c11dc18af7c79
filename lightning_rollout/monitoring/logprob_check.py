"""Compares the engine's logprobs with those that the training pass computed anyway."""

from collections.abc import Iterable, Sequence

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rollout.errors import LogprobGapError
from lightning_rollout.records import NO_ENGINE, MicroBatch
from lightning_rollout.strategies.kinds import world


def check_logprobs(trainer: Trainer, microbatches: Sequence[MicroBatch], limit: float | None) -> dict[str, float]:
    """Returns the metrics, or raises on every rank if any one engine is further off than `limit`."""
    by_engine: dict[int, list[dict[str, float]]] = {}
    for rank in world(trainer).gather(_totals_by_engine(microbatches)):
        for engine, totals in rank.items():
            by_engine.setdefault(engine, []).append(totals)
    if not by_engine:
        return {}
    # A low temperature magnifies any difference in the logits, rounding too.
    temperature = min([1.0, *(one.sampling.temperature for one in microbatches)])
    engines = [_combined(parts) for parts in by_engine.values()]
    for totals in engines:
        # A mean over few tokens is noisy, so the limit is wider there: twice as wide for 16 tokens.
        allowance = (totals["fresh"] + 4 * totals["fresh"] ** 0.5) / temperature
        if limit is not None and not totals["fresh_gap"] <= limit * allowance:
            raise LogprobGapError(
                f"After {trainer.global_step} steps, the engine's logprobs are a mean of "
                f"{totals['fresh_gap'] / totals['fresh']:.3f} from the trainer's over {totals['fresh']:.0f} tokens. "
                f"Rounding explains about {0.05 / temperature:.2g}, and `max_logprob_gap` allows "
                f"{limit / temperature:.2g}. The engine does not hold the trainer's weights, or runs the model "
                "differently. The optimizer has not stepped on this batch."
            )
        if limit is not None and not totals["compared"]:
            raise LogprobGapError(
                "None of the engine's logprobs is finite. The optimizer has not stepped on this batch."
            )
    total = _combined(engines)
    compared = max(total["compared"], 1)
    return {
        "entropy": total["entropy"] / total["tokens"],
        "sampling/sampling_logp_difference/mean": total["gap"] / compared,
        "sampling/sampling_logp_difference/max": total["largest"],
        "sampling/importance_sampling_ratio/mean": total["ratio"] / compared,
        "sampling/nonfinite_logprobs": total["tokens"] - total["compared"],
    }


def _combined(parts: list[dict[str, float]]) -> dict[str, float]:
    sums = {name: sum(part[name] for part in parts) for name in parts[0]}
    return sums | {"largest": max(part["largest"] for part in parts)}


def _totals_by_engine(microbatches: Iterable[MicroBatch]) -> dict[int, dict[str, float]]:
    columns = []
    for one in microbatches:
        # After a rollout's first update, only the old logprobs are those of the weights that sampled.
        ours = one.logprobs if one.old_logprobs is None else one.old_logprobs
        if ours is not None and one.entropy is not None:
            rows = [one.engine_index, ours, one.sampling_logprobs, one.entropy.detach(), _is_fresh(one)]
            columns.append(torch.stack(rows))
    if not columns:
        return {}
    table = torch.cat(columns, dim=1).cpu()  # in one copy, since each waits for a GPU
    engine_index, values = table[0], table[1:]
    engines = set(engine_index.unique().int().tolist()) - {NO_ENGINE}
    return {engine: _totals(*values[:, engine_index == engine]) for engine in sorted(engines)}


def _is_fresh(microbatch: MicroBatch) -> Tensor:
    return torch.ones_like(microbatch.advantages) if microbatch.staleness is None else microbatch.staleness == 0


def _totals(logprobs: Tensor, sampled: Tensor, entropy: Tensor, fresh: Tensor) -> dict[str, float]:
    """Tokens from earlier weights are in the metrics, and only the fresh ones must agree."""
    difference = (logprobs - sampled)[sampled.isfinite()]
    of_fresh = difference[fresh[sampled.isfinite()] > 0]
    return {
        "fresh": float(len(of_fresh)),
        "fresh_gap": of_fresh.abs().sum().item(),
        "tokens": float(len(logprobs)),
        "compared": float(len(difference)),
        "entropy": entropy.sum().item(),
        "gap": difference.abs().sum().item(),
        "largest": difference.abs().max().item() if len(difference) else 0.0,
        "ratio": difference.exp().sum().item(),
    }
