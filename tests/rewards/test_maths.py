"""The `math` reward, on gold answers in the forms that public sets store."""

import asyncio
import random
import subprocess
import sys

import numpy as np
import pytest

from lightning_rollout import TransformersEngine
from lightning_rollout.rewards import math_answer
from tests.runs import fit
from tests.support.scoring import score

# A gold answer, what is right for it in a box, and what is wrong.
BOXED = [
    (
        "48 + 24 = 72\n#### 72",
        ["72", "72.0", "x = 72", r"72 \text{ clips}", r"\textbf{72}"],
        ["48", "-72", "72x", "72t"],
    ),
    ("#### 60", [r"60\%", "60%", r"60 \text{ percent}", r"\$60", r"\$60.00"], [r"61\%", r"0.6\%"]),
    ("60%", [r"60\%", "60", "0.6", r"\frac{3}{5}"], [r"0.6\%", "6"]),
    (r"14.29\%", [r"14.29\%", "0.1429"], [r"14.3\%"]),
    (r"33\frac{1}{3}\%", [r"\frac{100}{3}\%", r"\frac{1}{3}"], [r"33\%"]),
    (r"\$36", [r"\$36", "36", r"36 \text{ dollars}"], [r"\$37"]),
    ("$18", ["18"], ["180"]),
    (r"\$32,\!348", ["32348", "32,348", "32{,}348", r"32\,348"], ["32", "348"]),
    ("#### 1,200", ["1200", r"\$1,200"], ["1.2"]),
    ("1e-5", ["0.00001", r"10^{-5}", r"1 \times 10^{-5}", "1e-05", r"\frac{1}{100000}"], ["0", "0.0000101", "e - 5"]),
    (1e-05, ["0.00001"], ["0.000011"]),
    ("6.02E23", [r"6.02 \times 10^{23}", r"6.02 \cdot 10^{23}", r"602 \cdot 10^{21}"], [r"6.03 \times 10^{23}"]),
    (
        r"1.6 \times 10^{-19}",
        ["1.6e-19", r"16 \cdot 10^{-20}", r"1.6 \times 10^{-19} \text{ C}"],
        [r"3.2 \times 10^{-19}", "0"],
    ),
    (r"q = 1.6 \cdot 10^{-19}", [r"1.6 \times 10^{-19}"], [r"3.2 \cdot 10^{-19}", r"q = 3.2 \cdot 10^{-19}"]),
    ("(1e-9, 2)", [r"(10^{-9}, 2)"], ["(2e-9, 2)"]),
    ("1 / 2004!", [r"\frac{1}{2004!}"], [r"\frac{1}{2005!}", "0"]),
    ("0.0000001", ["1e-7"], ["0.0000002", "0"]),
    ("1.5^2 x", ["2.25x", r"\frac{9}{4} x"], ["2.26x"]),
    ("x^{0.5}", [r"\sqrt{x}"], ["x^{0.6}"]),
    ("1234567.5", [r"\frac{2469135}{2}"], ["1234568"]),
    (r"\frac{1}{3}", ["1/3", "0.333333", "0.33333333", r"\dfrac{2}{6}"], ["0.33", "0.333335"]),
    (r"\sqrt{2}", ["1.414214", "√2", "sqrt(2)", "2^{1/2}"], ["1.41"]),
    ("18 dollars", ["18", r"\$18"], ["19", r"18 \text{ cents}"]),
    ("60 km/h", ["60", r"60 \, \mathrm{km/h}", r"60 \text{ km}/\text{h}"], ["61", "60 mph"]),
    (r"15\mbox{ cm}^2", ["15", "15 cm²", "15 square centimeters"], ["225", r"15 \text{ m}^2", r"15 \text{ cm}^3"]),
    ("5 m", ["5", r"5 \text{ meters}"], [r"5 \text{ cm}"]),
    ("90°", ["90", r"90^\circ", r"90^{\circ}", "90 degrees"], ["91"]),
    ("1.5 million", ["1500000", r"1.5 \text{ million}"], ["1.5", "1.5 billion"]),
    ("52_8", ["52", "52_{8}"], ["52_9"]),
    (["3", "three"], ["3", r"\text{Three}"], ["4", "there"]),
    ('["3", "three"]', ["3"], ["4"]),
    (np.array(["3"]), ["3"], ["4"]),
    (72.0, ["72"], ["720"]),
    ("025", ["25"], ["250"]),
    (r"\text{(B)}", ["B", "(B)", r"\textbf{(B)}"], ["C"]),
    ("B", [r"\text{B}", "(B)"], ["C"]),
    (r"\text{east}", ["East", r"\text{east}"], ["seat"]),
    ("2k", ["2 k", r"2 \cdot k"], ["2"]),
    ("2 + 3i", ["3i + 2", r"2 + 3\mathrm{i}"], ["2 + 3", "5"]),
    (r"2 \sin x", [r"2\sin(x)"], ["2"]),
    ("1, -2", ["-2, 1", r"1 \text{ and } -2", r"\{1, -2\}"], ["1", "1, 2"]),
    ("(1, 2]", [r"\left(1, 2\right]", r"1 < x \le 2"], ["[1, 2]"]),
    ("(2, 1, 3)", ["(2,1,3)"], ["(1, 2, 3)"]),
    ("y = 2x + 3", ["2x - y + 3 = 0", "2x + 3"], ["y = 2x + 4"]),
    ("$x^2(y - 6) = 0$", ["x^2 y - 6x^2 = 0"], ["x^3(y - 6) = 0"]),
    ("4:40 a.m.", [r"4:40 \text{ AM}"], ["4:40 p.m."]),
    (
        r"\begin{pmatrix} 1/5 \\ -2 \end{pmatrix}",
        [r"\begin{pmatrix} 0.2 \\ -2 \end{pmatrix}"],
        [r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}"],
    ),
    (r"We add the two, and get $\boxed{\frac{1}{2}}$.", ["0.5"], ["2"]),
    ("Adding 1 and 4 shows that the answer is $5$.", ["5"], ["4"]),
    (r"$x \le -2$ or $x \ge 3$", [r"x \le -2 \text{ or } x \ge 3"], [r"x \ge 3"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), BOXED, ids=lambda value: repr(value)[:24])
def test_a_boxed_answer(gold, right, wrong):
    answers = [*right, *wrong]
    scores = math_answer([rf"From 3 cases, $\boxed{{{one}}}$." for one in answers], [gold] * len(answers))
    assert dict(zip(answers, scores, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("reply", "gold", "expected"),
    [
        (r"<think>\boxed{12}. No.</think>There are 15.", "12", 0),
        (r"<think>\boxed{12}. No", "12", 0),
        (r"<think>\boxed{15}. No.</think>There are 12.", "12", 1),
        (r"\boxed{15}. No.</think>There are 12.", "12", 1),
        ([{"role": "assistant", "reasoning_content": r"\boxed{12}", "content": ""}], "12", 0),
        (r"First \boxed{15}, but that forgets three. So \boxed{12}", "12", 1),
        (r"First \boxed{12}, but that forgets three. So \boxed{15}", "12", 0),
        (r"$\boxed{15}$ or $\boxed{12}$", "12", 0),
        (r"\boxed{15} \boxed{12}", "12", 0),
        (r"$\boxed{1}$ and $\boxed{-2}$", "-2, 1", 1),
        (r"\boxed{12}, \boxed{12}", "12", 1),
        (r"\boxed{12", "13", 0),
        (r"\boxed{}", "12", 0),
        (r"\boxed{" + "(" * 400 + "12" + ")" * 400 + "}", "12", 0),
        (r"\boxed{60}\%", "0.6", 0),
        ("<answer>12</answer> of 15", "12", 1),
        ("<answer>There are 12 of the jars left.</answer>", "12", 1),
        ("She has 48, so the answer is 72.", 72, 1),
        ("The answer is 48 + 24\n#### 72", "72", 1),
        ("\\boxed{72}\n#### Why this works", "72", 1),
        ("#### 1. Add\nSo she has 72 clips.", "72", 1),
        ("She pays $5 for each, and $18 in all.", "18", 1),
        ("The total is **$1,200**.", "1200", 1),
        (r"The answer is $\$18$.", "18", 1),
        (r"So the share is $60\%$.", "0.6", 1),
        ("So the share is 60%.", "60", 1),
        ("So the charge is 1e-5 coulombs.", "0.00001", 1),
        (r"So the answer is $\frac{\sqrt{3}}{2}$.", r"\frac{\sqrt3}{2}", 1),
        ("The answer is 3/4.", "0.75", 1),
        ("Answer: -7", "-7", 1),
        ("48 + 24 = 72", "72", 1),
        ("72 (48 + 24)", "72", 0),
        ("three", ["3", "three"], 1),
        ("", "72", 0),
        ("72", None, None),
        ("72", "", None),
        ("nan", float("nan"), None),
        ("72", [], None),
        ("3", "Suppose that there are 3 such primes, and then argue as before.", None),
    ],
)
def test_the_final_answer_is_found_outside_the_thinking(reply, gold, expected):
    assert math_answer([reply], [gold]) == [expected]


def test_no_reply_is_an_error():
    generator, pieces = random.Random(0), [*"{}$()^_%,. \n5x", r"\boxed{", r"\frac", r"\text{", "####", "1e", " or "]
    replies, failures = ["".join(generator.choices(pieces, k=generator.randint(1, 12))) for _ in range(300)], []
    assert set(math_answer(replies, ["31"] * 300, lambda name, failed: failures.append(failed))) == {0}
    assert not any(failures)


def test_it_works_outside_the_main_thread():
    assert asyncio.run(asyncio.to_thread(math_answer, [r"\boxed{\sqrt{4}}"], ["2"])) == [1]


def test_an_answer_that_cannot_be_verified_in_time_is_counted():
    group = score("math", [r"\boxed{9^{9^{9^{9}}}}", "2"], answer="2")
    assert [episode.reward for episode in group.episodes] == [0, 1]
    assert group.metrics["rewards/math/unverifiable"] == [1, 0]


def test_a_worker_can_run_the_built_in_rewards_without_importing_torch():
    program = "import sys, lightning_rollout.rewards; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_gold_answers_that_cannot_be_read_are_named_before_an_engine_starts(monkeypatch):
    monkeypatch.setattr(TransformersEngine, "start", lambda *_, **__: 1 / 0)
    rows = [{"prompt": "w1", "answer": one} for one in (r"\$3", r"\frac{1}{", r"60\%", float("nan"), "east")]
    with (
        pytest.warns(UserWarning, match=r"2 of 5 answers .* row 2 \('\\\\frac\{1\}\{'\), row 4 \(nan\)"),
        pytest.raises(ZeroDivisionError),
    ):
        fit("transformers", data={"train": rows}, rollout={"reward_funcs": "math"})
