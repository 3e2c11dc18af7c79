"""Generated tasks that a small model learns in minutes."""

import io
import random
from difflib import SequenceMatcher
from itertools import product

from PIL import Image, ImageDraw

from lightning_rollout.errors import InputError

_WORDS = """
apple bear bird boat book bread bridge cake candle car cat chair cloud coat corn cow desk dog door dream duck
egg farm fire fish flag flower forest fox frog garden glass gold grass hat hill horse house ice island key king lake
lamp leaf lemon lion milk moon mouse music night ocean orange paper pen piano rain ring river road rock rose salt sand
school sheep ship shoe silver sky snow song star stone storm street sugar sun table tea tiger tower train tree water
wheel wind window winter wolf wood
""".split()
_REVIEWED = "film plot acting ending script music hotel meal service book sequel show game trip album cast".split()
_OPENINGS = ("The {} was", "I thought the {} was", "Honestly, the {} is", "My problem with the {} is", "Sadly, the {}")
_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black")
_LAST_WORD = "Reply with only the last word of this list: {} {} {} {}"
_MAX_SIZE = 1_000_000


def _limit(size: int) -> None:
    if size > _MAX_SIZE:
        raise InputError(f"A generated task has at most {_MAX_SIZE} rows, not {size}.")


def last_word(size: int = 1024, seed: int = 0, wording: str = _LAST_WORD) -> list[dict[str, object]]:
    """Distinct prompts that list four words, and ask for the last one alone.

    Args:
        wording: The user's message, with a `{}` for each of the four words.

    Example::

        rows = last_word(1024, wording="Pick the last word: {}, {}, {}, {}")
    """
    _limit(size)
    if wording.count("{}") != 4:
        raise InputError(f"`wording` needs a {{}} for each of the four words, not {wording!r}.")
    generator = random.Random(seed)
    distinct: dict[tuple[str, ...], None] = {}
    while len(distinct) < size:
        distinct[tuple(generator.sample(_WORDS, 4))] = None
    return [
        {"prompt": [{"role": "user", "content": wording.format(*words)}], "answer": words[-1]} for words in distinct
    ]


def products(size: int = 1024, seed: int = 0) -> list[dict[str, object]]:
    """Distinct multiplications of four-digit numbers, which a small model gets right only with the tool `multiply`.

    Example::

        data = RolloutDataModule(products(1024))
        rollout = RolloutCallback("math", tools=[multiply])
    """
    _limit(size)
    rows: list[dict[str, object]] = []
    for number in random.Random(seed).sample(range(9000**2), size):
        a = 1000 + number // 9000
        b = 1000 + number % 9000
        rows.append({"prompt": f"What is {a} times {b}?", "answer": str(a * b)})
    return rows


# The tool for `products`. The model reads its docstring, so changing that changes the prompts.
def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def review_openings() -> list[dict[str, object]]:
    """240 beginnings of reviews, as plain text for a model to continue.

    Example::

        data = RolloutDataModule(review_openings(), chat=False)
        rollout = RolloutCallback(RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english"))
    """
    parts = product(("", "Review: ", "Yesterday I wrote: "), _OPENINGS, _REVIEWED)
    return [{"prompt": prefix + opening.format(subject)} for prefix, opening, subject in parts]


def colours(size: int = 256, seed: int = 0) -> list[dict[str, object]]:
    """Pictures of a coloured disc, whose colour is to be named in one word.

    Example::

        data = RolloutDataModule(colours(256))
        rollout = RolloutCallback("one_word")
    """
    _limit(size)
    generator = random.Random(seed)
    rows: list[dict[str, object]] = []
    for _ in range(size):
        colour = generator.choice(_COLOURS)
        centre = [generator.randint(24, 72), generator.randint(24, 72)]
        radius = generator.randint(12, 24)
        image = Image.new("RGB", (96, 96), "white")
        ImageDraw.Draw(image).circle(centre, radius, colour)
        file = io.BytesIO()
        image.save(file, "PNG")
        rows.append({"prompt": "Name the colour of the disc, in one word.", "image": file.getvalue(), "answer": colour})
    return rows


def seeds(size: int = 1024) -> list[dict[str, object]]:
    """Rows that hold only a seed, for an environment that makes up its own task.

    Example::

        data = RolloutDataModule(seeds(1024), prompt_key=None)
    """
    _limit(size)
    return [{"seed": seed} for seed in range(size)]


class Recall:
    """A text environment of three turns: repeat one word, then another, then recall the first. Each earns up to 1/3.

    Example::

        data = RolloutDataModule(seeds(1024), prompt_key=None)
        rollout = RolloutCallback(workflow=TextEnvironment(Recall))
    """

    def reset(self, seed: int) -> tuple[str, dict[str, object]]:
        first, second = random.Random(seed).sample(_WORDS, 2)
        self._answers = [first, second, first]
        self._questions = [f"Repeat this word: {second}", "Repeat the first word.", ""]
        return f"Repeat this word: {first}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, object]]:
        reward = SequenceMatcher(None, action.strip(), self._answers.pop(0)).ratio() / 3
        return self._questions.pop(0), reward, not self._answers, False, {}
