"""The rewards that have short names. Each is an ordinary TRL reward function.

A worker process imports this module, so nothing that it imports may need torch.
"""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import Any

from lightning_rollout.rewards.answers import accepted_answers, final_text, whole_text
from lightning_rollout.rewards.maths import gold_answers, is_right

THINK_THEN_ANSWER = r"<think>(?:(?!</?think>).)*</think>(?:(?!</?think>).)+"


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the reply is the answer, and otherwise 0. Its short name is "exact_match".

    The thinking and surrounding white space are left out. An answer may be a list of those that are right. The score
    is None where the answer is missing.

    Example::

        exact_match(["<think>Hm.</think> Paris", "paris"], answer=["Paris", "Paris"])  # [1.0, 0.0]
    """
    return _best_match(completions, answer, lambda text, expected: float(text == expected))


def similarity(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """From 0 to 1: the share of characters that the reply and the answer have in common, in order.

    Its short name is "similarity". The thinking is left out. The score is None where the answer is missing.

    Example::

        similarity(["lamp", "lamb"], answer=["lamp", "lamp"])  # [1.0, 0.75]
    """
    return _best_match(completions, answer, lambda text, expected: SequenceMatcher(None, text, expected).ratio())


def one_word(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1/n for a reply of n words that begins with the answer, and otherwise 0. Its short name is "one_word".

    Case, punctuation and the thinking are ignored. An answer of k words gets k/n. The score is None where the answer
    is missing.

    Example::

        one_word(["Red.", "Red, mostly", "It is red"], answer=["red"] * 3)  # [1.0, 0.5, 0.0]
    """

    def score(text: str, expected: str) -> float:
        words = re.findall(r"\w+", text.casefold())
        wanted = re.findall(r"\w+", expected.casefold())
        if not wanted or words[: len(wanted)] != wanted:
            return 0.0
        return len(wanted) / len(words)

    return _best_match(completions, answer, score)


def format_reward(completions: Sequence[Any], format_pattern: str = THINK_THEN_ANSWER, **_: Any) -> list[float]:
    """1 if the whole completion matches a regular expression, and otherwise 0. Its short name is "format".

    By default the completion must be one `<think>` block and then an answer.

    Example::

        format_reward(["<think>Hm.</think> 4", "4"])  # [1.0, 0.0]
        format_reward(["4", "four"], format_pattern="[0-9]+")  # [1.0, 0.0]
    """
    return [float(bool(re.fullmatch(format_pattern, whole_text(one).strip(), re.DOTALL))) for one in completions]


def math_answer(
    completions: Sequence[Any],
    answer: Sequence[Any],
    log_metric: Callable[[str, float], None] = lambda name, value: None,
    **_: Any,
) -> list[float | None]:
    """1 if the reply's final answer is mathematically equal to `answer`, and otherwise 0. Its short name is "math".

    The thinking is left out. The score is None where the answer is missing. A comparison that cannot be decided in
    time scores 0, and counts in the metric `rewards/math/unverifiable`.

    Example::

        math_answer(["<answer>1/2</answer>", "The answer is 3."], answer=["0.5", "4"])  # [1.0, 0.0]
    """
    scores: list[float | None] = []
    for completion, expected in zip(completions, answer, strict=True):
        golds = gold_answers(expected)
        verdict = is_right(final_text(completion), golds) if golds else False
        log_metric("rewards/math/unverifiable", float(verdict is None))
        scores.append(float(bool(verdict)) if golds else None)
    return scores


def _best_match(
    completions: Sequence[Any], answers: Sequence[Any], compare: Callable[[str, str], float]
) -> list[float | None]:
    """For each completion, its highest score against any accepted answer, or None if there is none."""
    return [
        max((compare(final_text(completion), one) for one in accepted_answers(answer)), default=None)
        for completion, answer in zip(completions, answers, strict=True)
    ]


BY_NAME: dict[str, Any] = {
    "math": math_answer,
    "exact_match": exact_match,
    "similarity": similarity,
    "one_word": one_word,
    "format": format_reward,
}
