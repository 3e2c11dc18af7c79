"""Moves finished groups between ranks, so that each has about as many tokens to train on."""

import heapq
from collections.abc import Sequence

from lightning_rollout.records import Group, Prompt
from lightning_rollout.utils.ranks import Ranks


def assign(costs: Sequence[int], ranks: int) -> list[int]:
    """A rank for each cost: the largest first, each to the rank that has least."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = [0] * len(costs)
    for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
        load, rank = loads[0]
        owners[place] = rank
        heapq.heapreplace(loads, (load + costs[place], rank))
    return owners


def balance(world: Ranks, prompts: list[Prompt], groups: dict[int, Group], skip_zero_advantage: bool) -> list[Group]:
    """`groups` are those that this rank collected, by their places in `prompts`."""
    if world.size == 1:
        return list(groups.values())
    own = {place: _tokens(group, skip_zero_advantage) for place, group in groups.items()}
    costs = {place: cost for part in world.gather(own) for place, cost in part.items()}
    owners = dict(zip(costs, assign(list(costs.values()), world.size), strict=True))
    # Every rank has the prompts, whose columns need not be picklable.
    parcels = [
        {place: (group.episodes, group.metrics) for place, group in groups.items() if owners[place] == rank}
        for rank in range(world.size)
    ]
    received = {place: contents for parcel in world.exchange(parcels) for place, contents in parcel.items()}
    return [Group(prompts[place], *received[place]) for place in sorted(received)]


def _tokens(group: Group, skip_zero_advantage: bool) -> int:
    sampled = sum(episode.num_tokens for episode in group.episodes if episode.advantage or not skip_zero_advantage)
    return sampled + len(group.prompt.token_ids) if sampled else 0
