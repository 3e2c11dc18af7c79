"""The rewards that have short names. Each is an ordinary TRL reward function."""

import re
import threading
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import Any

THINK_THEN_ANSWER = r"<think>(?:(?!</?think>).)*</think>(?:(?!</?think>).)+"


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion is the answer, or one of a list of answers, apart from surrounding white space."""
    return _best_match(completions, answer, lambda text, expected: float(text == expected))


def similarity(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """From 0 to 1: the share of characters that the completion and the answer have in common, in order."""
    return _best_match(completions, answer, lambda text, expected: SequenceMatcher(None, text, expected).ratio())


def format_reward(completions: Sequence[Any], format_pattern: str = THINK_THEN_ANSWER, **_: Any) -> list[float]:
    """1 if the whole completion matches the regular expression."""
    return [float(bool(re.fullmatch(format_pattern, _text(completion), re.DOTALL))) for completion in completions]


def math_answer(
    completions: Sequence[Any],
    answer: Sequence[Any],
    log_metric: Callable[[str, float], None] = lambda name, value: None,
    **_: Any,
) -> list[float | None]:
    """1 if math-verify finds the completion's final answer equal to `answer`. None if that is not mathematics."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # Its time limit is an alarm signal, which makes every call fail outside the main thread.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    golds = {str(gold): parse(_as_latex(gold), parsing_timeout=seconds) for gold in answer if gold is not None}
    scores: list[float | None] = []
    for completion, expected in zip(completions, answer, strict=True):
        gold, correct, failed = golds.get(str(expected)), False, False
        # A worked solution ends in "#### 72", and models copy that.
        text = re.sub(r"^####\s*(-?[\d.,]+)\s*\Z", r"\\boxed{\1}", _text(completion), flags=re.MULTILINE)
        try:
            given = parse(text, parsing_timeout=seconds, raise_on_error=True)
            correct = bool(gold) and verify(gold, given, timeout_seconds=seconds, raise_on_error=True)
        except (TimeoutException, Exception):  # such as 9^9^9^9: not shown to be right, and counted
            failed = True
        log_metric("rewards/math/unverifiable", float(failed))
        scores.append(float(correct) if gold else None)
    return scores


def _as_latex(answer: Any) -> str:
    text = str(answer).rpartition("####")[2].strip()
    if isinstance(answer, float):
        text = re.sub(r"e([+-]\d+)$", lambda exponent: rf"\times 10^{{{int(exponent[1])}}}", text)
    return text if not text or "$" in text or "\\boxed" in text else f"\\boxed{{{text}}}"


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"]).strip()


def _best_match(
    completions: Sequence[Any], answers: Sequence[Any], compare: Callable[[str, str], float]
) -> list[float | None]:
    scores = []
    for completion, answer in zip(completions, answers, strict=True):
        accepted = [str(one).strip() for one in (answer if isinstance(answer, list) else [answer]) if one is not None]
        scores.append(max((compare(_text(completion), one) for one in accepted if one), default=None))
    return scores


BY_NAME: dict[str, Any] = {
    "math": math_answer,
    "exact_match": exact_match,
    "similarity": similarity,
    "format": format_reward,
}
