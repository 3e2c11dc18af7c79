"""Tells whether a reply's final answer equals a gold answer."""

import re
import threading
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from lightning_rollout.rewards.answers import accepted_answers, final_text
from lightning_rollout.rewards.notation import PERCENT, as_fraction, as_text, as_words, quantity, stated_answer

_SECONDS = 5
_LONGEST_ANSWER = 1000  # characters
_DEEPEST_ANSWER = 16  # brackets
_SEARCHED = 2000  # characters at the end of a reply that marks no answer
_ROUNDING = Fraction(1, 10**5)  # relative
_TINY = 1e-5  # math-verify takes all numbers for equal that are far below this


def gold_answers(answer: Any) -> list[str]:
    """The final answers that count as right. A worked solution is reduced to its final answer."""
    golds = []
    for text in accepted_answers(answer):
        gold = stated_answer(final_text(text)) or text
        if _is_prose(gold):
            gold = _unmarked_answer(gold) if "$" in gold or "answer" in gold.lower() else ""
        if gold and len(gold) <= _LONGEST_ANSWER:
            golds.append(gold)
    return list(dict.fromkeys(golds))


def is_right(reply: str, golds: list[str]) -> bool | None:
    """Whether the reply's final answer equals one of `golds`. None if that cannot be decided, as for 9^9^9^9."""
    from math_verify.errors import TimeoutException

    try:
        given = stated_answer(reply)
        if given is None or _is_prose(given):
            text = reply if given is None else given
            given = text if _is_bare(text) else _unmarked_answer(text)
        return 0 < len(given) <= _LONGEST_ANSWER and any(_equal(gold, given) for gold in golds)
    except (TimeoutException, Exception):
        return None


def unreadable_answers(answers: Mapping[int, Any]) -> list[int]:
    """The keys of the answers that are missing, or are neither mathematics nor words."""
    from math_verify.errors import TimeoutException

    by_shape: dict[str, bool] = {}  # a parse takes milliseconds, and many answers differ only in their digits

    def is_readable(gold: str) -> bool:
        shape = re.sub(r"\d", "1", gold)
        if shape not in by_shape:
            latex = quantity(gold)[0]
            try:
                by_shape[shape] = as_fraction(latex) is not None or bool(as_words(latex)) or _parse(latex) is not None
            except TimeoutException:
                by_shape[shape] = False
        return by_shape[shape]

    return [key for key, answer in answers.items() if not any(map(is_readable, gold_answers(answer)))]


def _is_prose(text: str) -> bool:
    """Whether it is a sentence around a number, and not a bare answer."""
    outside_commands = re.sub(r"\\[a-zA-Z]+(?:\{[^{}]*\})?", "", text[-_SEARCHED:])
    words = re.findall(r"\b[a-zA-Z]{2,}\b", outside_commands)
    return len(words) >= 3 and bool(re.search(r"[a-zA-Z]{2,}:? \W{0,3}[\d$]", outside_commands))


def _is_bare(text: str) -> bool:
    """Whether a reply is nothing but its answer."""
    if len(text) > 100 or "\n" in text:
        return False
    latex = quantity(text)[0]
    return bool(as_words(latex)) or not re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{2}", latex)


def _unmarked_answer(text: str) -> str:
    """Finds an answer in prose by math-verify's search, which prefers what follows "answer", and then the last."""
    from math_verify import ExprExtractionConfig, parse

    text = re.sub(r"(?<![\w.$])-?\d+(?:\.\d+)?[eE][+-]?\d+(?!\w)", r"$\g<0>$", text[-_SEARCHED:])
    # It cannot read these signs between dollars, and drops a percent sign from the text that it returns.
    text = re.sub(r"\\\$|\$(?=\d[\d,.]*(?:\s+[a-zA-Z]{2}|\.?\s*\Z))", "", text)
    text = re.sub(r"\$(-?[\d.]+) ?\\?%\$", r"\1%", text)
    found = parse(text, [_latex_config(), ExprExtractionConfig()], parsing_timeout=_seconds())
    answer = found[-1] if found and isinstance(found[-1], str) else ""
    if answer and re.search(rf"{re.escape(answer)} ?(?:\\?%|percent)\D*\Z", text):
        return answer + PERCENT
    return answer


def _equal(gold: str, given: str) -> bool:
    expected, unit = quantity(gold)
    actual, given_unit = quantity(given)
    if unit and given_unit and unit != given_unit:
        return False
    if _same_value(expected, actual):
        return True
    # 60% is right for 60, and for 0.6.
    if unit == PERCENT and not given_unit:
        return _same_value(_hundredth(expected), actual)
    return given_unit == PERCENT and not unit and _same_value(expected, _hundredth(actual))


def _hundredth(latex: str) -> str:
    return rf"{latex} \times 10^{{-2}}" if re.fullmatch(r"-?[\d.]+", latex) else rf"\frac{{{latex}}}{{100}}"


def _same_value(gold: str, given: str) -> bool:
    if as_text(gold) == as_text(given):
        return bool(gold)
    gold_words = as_words(gold)
    given_words = as_words(given)
    if gold_words or given_words:
        return (gold_words or gold.lower()) == (given_words or given.lower())
    tolerance = _ROUNDING if _is_rounded(gold, given) else 0
    first = as_fraction(gold)
    second = as_fraction(given)
    if first is not None and second is not None:
        return abs(first - second) <= tolerance * min(abs(first), Fraction(1, 10))
    if not tolerance:
        # Decimals become exact ratios: math-verify compares floats to six decimals only, and with rounding errors.
        gold = re.sub(r"(\d*)\.(\d+)", _as_ratio, gold)
        given = re.sub(r"(\d*)\.(\d+)", _as_ratio, given)
    return _same_expression(_parse(gold), _parse(given), float(tolerance))


def _as_ratio(decimal: re.Match[str]) -> str:
    return rf"\frac{{{int(decimal[1] + decimal[2])}}}{{{10 ** len(decimal[2])}}}"


def _is_rounded(gold: str, given: str) -> bool:
    """Whether one may be the other to six decimals or more, as 0.333333 is a third."""
    places = [max(map(len, re.findall(r"\.(\d+)", text)), default=0) for text in (gold, given)]
    return places[0] != places[1] and min(filter(None, places)) >= 6


def _same_expression(gold: Any, given: Any, tolerance: float) -> bool:
    from math_verify import verify
    from math_verify.utils import timeout

    if gold is None or given is None:
        return False
    if not verify(gold, given, allow_set_relation_comp=True, timeout_seconds=_seconds(), raise_on_error=True):
        return False
    return bool(timeout(_seconds())(_is_confirmed)(gold, given, tolerance))


def _is_confirmed(gold: Any, given: Any, tolerance: float) -> bool:
    """Catches math-verify's false matches: it accepts any equation with the same solutions, and rounds tiny numbers."""
    if getattr(gold, "is_Equality", False) and getattr(given, "is_Equality", False):
        first = (gold.lhs - gold.rhs).doit()
        second = (given.lhs - given.rhs).doit()
        if not (gold.lhs.is_Symbol or (first / second).simplify().is_number):
            return False
    expected = _tiny_numbers(gold)
    actual = _tiny_numbers(given)
    pairs = zip(expected, actual, strict=False)
    return len(expected) == len(actual) and all(abs(a - b) <= abs(a) * (tolerance or 1e-12) for a, b in pairs)


def _tiny_numbers(expression: Any) -> list[Any]:
    """In order, the parts of an expression that are numbers too small for math-verify to tell apart."""
    if getattr(expression, "is_number", False):
        value = expression.evalf(30)
        return [part for part in value.as_real_imag() if part.is_Float and 0 < abs(part) < _TINY]
    parts = list(expression) if getattr(expression, "is_Matrix", False) else getattr(expression, "args", ())
    return sorted(number for part in parts for number in _tiny_numbers(part))


def _parse(latex: str) -> Any:
    from math_verify import parse

    if _bracket_depth(latex) > _DEEPEST_ANSWER:
        return None
    found = parse(f"$${latex}$$", [_latex_config()], "no_fallback", "first_match", _seconds(), raise_on_error=True)
    return found[0] if found else None


def _bracket_depth(latex: str) -> int:
    depth = 0
    deepest = 0
    for sign in latex:
        if sign in "({[":
            depth += 1
            deepest = max(deepest, depth)
        elif sign in ")}]":
            depth -= 1
    return deepest


def _latex_config() -> Any:
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig

    return LatexExtractionConfig(normalization_config=LatexNormalizationConfig(malformed_operators=True, nits=True))


def _seconds() -> int | None:
    """math-verify's time limit is an alarm signal, which makes every call fail outside the main thread."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
