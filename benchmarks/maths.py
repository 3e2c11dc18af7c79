"""How well `math` grades the gold answers of real sets: each boxed as a model would write it, and then altered.

`python -m benchmarks.maths FILE...` takes JSONL files with an `answer`, and JSON files of answers by the set's name.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rollout.rewards import math_answer
from lightning_rollout.rewards.maths import unreadable_answers

REPLY = "First we note that $2 + 3 = 5$, so there are 7 cases.\n\nThe final answer is $\\boxed{%s}$."
RESPELLINGS = (
    (r"\\[dt]?frac(?![a-z])", r"\\dfrac"),
    (r"frac ?(\d)(\d)", r"frac{\1}{\2}"),
    (r"\A(-?)(\d+)/(\d+)\Z", r"\1\\frac{\2}{\3}"),
    (r"\\sqrt ?(\d)", r"\\sqrt{\1}"),
    (r" ?\\(sqrt|pi) ?(?![a-z])", r"\\\1"),
    (r"\\left|\\right", ""),
    (r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3})", ""),
    (r"\A(\d{1,3}),(\d{3})\Z", r"\1\2"),
    (r"\A(?:\\\$)?(\d+)\.0+\Z", r"\1"),
    (r"\A\\\$", ""),
    (r"\A\.", "0."),
    (r"\^\\circ", r"^{\\circ}"),
    (r"(?<=[\d}]) ?\\(?:text|mbox)\{ [a-z]+\}(\^\d)?\Z", ""),
    (r"\A\\text\{\(([A-E])\)\}\Z", r"\1"),
    (r"(?<=\S) ?([+=]) ?", r" \1 "),
    (r",(?=[-\d\\])(?!\d{3}|\\!)", ", "),
)


def as_stored(gold: Any) -> str:
    """Without a worked solution or math delimiters."""
    text = str(gold).rpartition("####")[2].strip()
    return re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", text).strip()


def respelt(answer: str) -> str:
    """As models tend to write it, where sets differ."""
    for pattern, replacement in RESPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer


def altered(answer: str) -> set[str]:
    """With the first or the last number one higher, with the other sign, and ten times as large."""
    numbers, found = list(re.finditer(r"\d+", answer)), set()
    for number in numbers[:1] + numbers[-1:]:
        higher = str(int(number[0]) + 1).zfill(len(number[0]))
        found.add(answer[: number.start()] + higher + answer[number.end() :])
    if re.fullmatch(r"-?[\d.]+|-?\\dfrac\{\d+\}\{\d+\}", answer) and re.search("[1-9]", answer):
        found |= {answer[1:] if answer.startswith("-") else f"-{answer}", rf"{answer} \times 10"}
    return found or {"17"}


def sets_in(file: Path) -> Iterator[tuple[str, list[Any]]]:
    if file.suffix == ".jsonl":
        yield f"{file.parent.name}/{file.stem}", [json.loads(line)["answer"] for line in file.read_text().splitlines()]
    else:
        yield from json.loads(file.read_text()).items()


def measure(name: str, golds: list[Any]) -> None:
    def scored(pairs: list[tuple[Any, str]], right: bool) -> str:
        scores = math_answer([REPLY % answer for _, answer in pairs], [gold for gold, _ in pairs])
        for (gold, answer), score in zip(pairs, scores, strict=True):
            if (score == 1) != right:
                print(f"  {answer!r} scores {score} against {str(gold)[-80:]!r}")
        return f"{scores.count(1)} of {len(pairs)}"

    began = time.perf_counter()
    unreadable = unreadable_answers(dict(enumerate(golds)))
    checked = time.perf_counter()
    stored = scored([(gold, as_stored(gold)) for gold in golds], True)
    usual = scored([(gold, respelt(as_stored(gold))) for gold in golds], True)
    wrong = scored([(gold, one) for gold in golds for one in sorted(altered(respelt(as_stored(gold))))], False)
    seconds = time.perf_counter() - checked
    print(f"{name}: 1 for {stored} as stored, {usual} respelt and {wrong} altered, in {seconds:.1f} s")
    print(f"  Named as unreadable, in {checked - began:.1f} s: {[golds[index] for index in unreadable]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    for path in parser.parse_args().files:
        for named_set in sets_in(path):
            measure(*named_set)
