"""Calls each reward once, on made-up completions of a real row."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import torch

from lightning_rollout.chat.codec import Codec, encode_rendered
from lightning_rollout.records import Completion, Episode, Group, Prompt
from lightning_rollout.rewards.answers import answer_of
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.services import RunContext, Service
from lightning_rollout.utils.background import BackgroundLoop

_WRONG = "I do not know."


def try_rewards(scorer: Scorer, prompt: Prompt, codec: Codec, has_environments: bool) -> list[str]:
    """Scores the row's own answer and a wrong one, and returns a line for each reward. Raises if a reward fails."""
    answer = answer_of(prompt.columns)
    texts = [_WRONG]
    if answer is not None:
        right = answer[0] if isinstance(answer, list) and answer else answer
        texts = [str(right), _WRONG]
    turns = [
        Completion(prompt.token_ids, list(ids), logprobs=[], finish_reason="stop", version=0)
        for ids in encode_rendered(codec.tokenizer, texts)
    ]
    group = Group(prompt, [Episode([turn], text) for turn, text in zip(turns, texts, strict=True)])
    rewards = [reward for reward in scorer.rewards if reward.applies_to(prompt.source)]
    if has_environments:
        return [f"{reward.name}: not called, since it may need a played episode's environment" for reward in rewards]
    state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0, num_train_epochs=1)
    cpu = torch.device("cpu")
    with ExitStack() as cleanup:
        loop = cleanup.enter_context(closing(BackgroundLoop()))
        cleanup.callback(loop.call, scorer.close)
        for reward in rewards:
            if isinstance(reward.func, Service):
                cleanup.enter_context(closing(reward.func)).start(RunContext(cpu, [cpu], loop, None, codec.tokenizer))
        loop.run(scorer.score(group, state, loop.run_in_caller))
    scorer.review()
    lines = []
    for reward in rewards:
        isolated = scorer.is_isolated(reward)
        scores = ", ".join(f"{_shown(one.scores[reward.name])} for {one.text[-60:]!r}" for one in group.episodes)
        lines.append(f"{reward.name}, in {'a worker process' if isolated else 'the trainer'}: {scores}")
    return lines


def _shown(score: float | None) -> str:
    return "no score" if score is None else f"{score:.3g}"
