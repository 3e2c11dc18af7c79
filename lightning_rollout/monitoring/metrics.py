"""A step's metrics, under TRL's names where it has them, over the episodes of all ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import comb

import numpy as np
from lightning.pytorch import Trainer

from lightning_rollout.data.supervised import supervised_loss_totals
from lightning_rollout.records import Group, MicroBatch
from lightning_rollout.strategies.kinds import world

Observations = defaultdict[str, list[float]]


def episode_metrics(trainer: Trainer, groups: Iterable[Group], pass_reward: float | None = None) -> dict[str, float]:
    """With `pass_reward`, also pass@k, where an episode passes by earning at least that."""
    merged: Observations = defaultdict(list)
    for observations in world(trainer).gather(_observe(groups, pass_reward)):
        for name, values in observations.items():
            merged[name] += values
    if not merged:
        return {}
    metrics = {name: float(np.mean(values)) for name, values in merged.items()}
    for name, values in merged.items():
        if name == "reward" or (name.startswith("rewards/") and name.endswith("/mean")):
            spread = "reward_std" if name == "reward" else name.removesuffix("mean") + "std"
            metrics[spread] = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
    lengths = merged["completions/mean_length"]
    return metrics | {"completions/min_length": float(min(lengths)), "completions/max_length": float(max(lengths))}


def metrics_by_set(trainer: Trainer, groups: list[Group], pass_reward: float | None = None) -> dict[str, float]:
    """Those of all the groups, and under its name those of each named data set."""
    metrics = episode_metrics(trainer, groups, pass_reward)
    own = {group.prompt.source for group in groups}
    for source in sorted(set().union(*world(trainer).gather(own)) - {""}):
        of_set = episode_metrics(trainer, [group for group in groups if group.prompt.source == source], pass_reward)
        metrics |= {f"{source}/{name}": value for name, value in of_set.items()}
    return metrics


def token_metrics(trainer: Trainer, microbatches: Sequence[MicroBatch]) -> dict[str, float]:
    """The means over all ranks' trained tokens of what the loss noted."""
    own: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for microbatch in microbatches:
        for name, values in microbatch.metrics.items():
            counted = values.detach()[microbatch.loss_weights > 0]
            own[name].append((counted.sum().item(), len(counted)))
    own["supervised/loss"].append(supervised_loss_totals(microbatches))
    ranks = world(trainer).gather(own)
    sums = {name: np.sum([part for rank in ranks for part in rank[name]], axis=0) for name in set().union(*ranks)}
    return {name: float(total / count) for name, (total, count) in sorted(sums.items()) if count}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _observe(groups: Iterable[Group], pass_reward: float | None) -> Observations:
    seen: Observations = defaultdict(list)
    for group in groups:
        for name, values in group.metrics.items():
            seen[name] += values
        for episode in group.episodes:
            scores = {f"rewards/{name}/mean": score for name, score in episode.scores.items()}
            scores["reward"] = episode.reward
            for name, score in scores.items():
                if score is not None:
                    seen[name].append(score)
            seen["frac_unscored"].append(episode.reward is None)
            seen["completions/mean_length"].append(episode.num_tokens)
            seen["completions/clipped_ratio"].append(episode.finish_reason == "length")
        if pass_reward is None:
            seen["frac_reward_zero_std"].append(not group.varies)
        elif any(episode.scores for episode in group.episodes):
            samples = len(group.episodes)
            passed = sum(one.outcome is not None and one.outcome >= pass_reward for one in group.episodes)
            powers_of_two = [2**power for power in range(samples.bit_length())]
            for k in {samples, *powers_of_two}:
                seen[f"pass@{k}"].append(pass_at_k(samples, passed, k))
    return seen
