"""Scores texts with reward functions, without a model."""

from contextlib import closing

from lightning_rollout.records import Completion, Episode, Group, Prompt
from lightning_rollout.rewards.functions import make_rewards
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.utils.background import BackgroundLoop


def score(
    funcs, texts=("a", "bb"), weights=None, timeout=None, content="?", isolate=None, max_failure_ratio=0.5, **columns
):
    episodes = [Episode([Completion([0], [7] * len(text), [], "stop", 0)], text) for text in texts]
    group, rewards = Group(Prompt(4, content, columns, [0]), episodes), make_rewards(funcs, weights)
    for reward in rewards:
        reward.check(list(columns), "the data")
    scorer = Scorer(rewards, timeout, isolate, max_failure_ratio)
    with closing(BackgroundLoop()) as loop:
        try:
            loop.run(scorer.score(group, None, loop.run_in_caller))
        finally:
            loop.call(scorer.close)
    scorer.review()
    return group


def totals(*args, **kwargs):
    return [episode.reward for episode in score(*args, **kwargs).episodes]


def length(completions, **_):
    return [len(completion) for completion in completions]
