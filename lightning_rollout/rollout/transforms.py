"""Applies a user's function that changes or drops scored groups before they are trained on."""

import math
from collections.abc import Callable
from dataclasses import replace

from lightning_rollout.errors import InputError
from lightning_rollout.records import Group

GroupTransform = Callable[[Group], Group | None]


def transform_groups(transform: GroupTransform, groups: dict[int, Group]) -> dict[int, Group]:
    """The groups that stay, by their places."""
    kept = {}
    for place, group in groups.items():
        result = transform(_copy(group))  # so that the logged rewards stay those that were scored
        _check(result, group)
        if result is not None and result.episodes:
            kept[place] = _copy(result)  # the function may keep its episodes, or list one twice
        group.metrics["frac_groups_dropped"] = [float(place not in kept)]
    return kept


def _copy(group: Group) -> Group:
    episodes = [
        replace(one, turns=list(one.turns), scores=dict(one.scores), step_rewards=dict(one.step_rewards))
        for one in group.episodes
    ]
    return Group(group.prompt, episodes, group.metrics)


def _check(result: object, original: Group) -> None:
    if result is None:
        return
    if not isinstance(result, Group):
        raise InputError(f"`group_transform` must return a group, or None to drop it, not {result!r:.80}.")
    if result.prompt is not original.prompt:
        raise InputError("`group_transform` must keep a group's prompt, after which its episodes were sampled.")
    for episode in result.episodes:
        if episode.reward is not None and not math.isfinite(episode.reward):
            raise InputError(f"`group_transform` gave an episode the reward {episode.reward}. None means unscored.")
    if any(_has_reference(original)) and not all(_has_reference(result)):
        raise InputError("`group_transform` added an episode that the remote reference has not scored.")


def _has_reference(group: Group) -> list[bool]:
    return [turn.ref_logprobs is not None for episode in group.episodes for turn in episode.turns]
