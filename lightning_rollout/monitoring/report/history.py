"""What the report remembers of a run: every step's figures, and the episodes of a bounded number of steps."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_rollout.chat.formats import THINK_TAGS
from lightning_rollout.chat.messages import thinking_of
from lightning_rollout.records import Episode, Group, as_json

PHASES = ("wake", "sync", "generate", "reward", "sleep", "experience", "train")
_STAGES = ("", "val/", "test/")
_CURVES = {
    *(stage + name for stage in _STAGES for name in ("reward", "completions/mean_length")),
    *(f"time/{phase}" for phase in PHASES),
    "sampling/sampling_logp_difference/mean",
}
# The most that is kept.
_STEPS = 16  # of a stage
_GROUPS = 4  # of a step
_EPISODES = 8  # of a group
_MESSAGES = 40  # of a transcript
_CHARACTERS = 6000  # of a transcript


class Said(NamedTuple):
    """One message of a transcript, as text."""

    role: str
    text: str


class ShownEpisode(NamedTuple):
    reward: float | None
    scores: dict[str, float | None]
    tokens: int
    finish_reason: str
    messages: list[Said]


class ShownGroup(NamedTuple):
    row: int  # from 1
    source: str
    prompt: list[Said]
    episodes: list[ShownEpisode]


@dataclass
class History:
    """The curves and the sample episodes that the report shows."""

    curves: dict[str, tuple[list[int], list[float]]] = field(default_factory=dict)  # steps and values
    rollouts: dict[str, dict[int, list[ShownGroup]]] = field(default_factory=dict)  # by stage, and then by step

    def add_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Adds a step to the curves. A step that is trained again replaces itself and all after it."""
        for name in sorted(name for name in _CURVES & metrics.keys() if math.isfinite(metrics[name])):
            steps, values = self.curves.setdefault(name, ([], []))
            place = bisect_left(steps, step)
            steps[place:] = [step]
            values[place:] = [metrics[name]]

    def add_groups(self, stage: str, step: int, groups: list[Group]) -> None:
        """Keeps a step's first groups. The first and the latest step always stay, and the others stay evenly spread."""
        kept = {before: shown for before, shown in self.rollouts.get(stage, {}).items() if before < step}
        kept[step] = [_shown_group(group) for group in groups[:_GROUPS]]
        steps = list(kept)
        if len(steps) > _STEPS:
            # Drop the step whose neighbours are closest together.
            crowded = min(range(1, _STEPS), key=lambda place: steps[place + 1] - steps[place - 1])
            del kept[steps[crowded]]
        self.rollouts[stage] = kept


def _shown_group(group: Group) -> ShownGroup:
    prompt = group.prompt
    episodes = [_shown_episode(episode) for episode in group.episodes[:_EPISODES]]
    episodes.sort(key=lambda one: float("inf") if one.reward is None else -one.reward)
    content = prompt.content or repr(prompt.columns)
    said = _transcript([{"role": "prompt", "content": content}] if isinstance(content, str) else content)
    return ShownGroup(prompt.index + 1, prompt.source, said, episodes)


def _shown_episode(episode: Episode) -> ShownEpisode:
    messages = episode.messages or [{"role": "assistant", "content": episode.text}]
    failure = [{"role": "error", "content": episode.failure}] if episode.failure else []
    said = _transcript([*messages, *failure])
    return ShownEpisode(episode.reward, dict(episode.scores), episode.num_tokens, episode.finish_reason, said)


def _transcript(messages: list[dict[str, Any]]) -> list[Said]:
    said = [Said(str(message["role"]), _text(message)) for message in messages]
    surplus = len(said) - _MESSAGES
    if surplus > 0:
        said[_MESSAGES // 2 : -_MESSAGES // 2] = [Said("", f"[{surplus} messages left out]")]
    room = _CHARACTERS if sum(len(one.text) for one in said) <= _CHARACTERS else _CHARACTERS // len(said)
    return [Said(role, _shortened(text, room)) for role, text in said]


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    parts = [part.get("text") or "[image]" for part in content] if isinstance(content, list) else [str(content)]
    calls = [as_json(call.get("function", call)) for call in message.get("tool_calls") or ()]
    return THINK_TAGS.write(thinking_of(message)) + "\n".join(filter(None, [*parts, *calls]))


def _shortened(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return f"{text[: room // 2]}\n[{len(text) - room} characters left out]\n{text[-room // 2 :]}"
