"""Generated tasks that a small model learns in minutes."""

import random
from difflib import SequenceMatcher

from lightning_rollout.errors import InputError

_WORDS = """
apple bear bird boat book bread bridge cake candle car cat chair cloud coat corn cow desk dog door dream duck
egg farm fire fish flag flower forest fox frog garden glass gold grass hat hill horse house ice island key king lake
lamp leaf lemon lion milk moon mouse music night ocean orange paper pen piano rain ring river road rock rose salt sand
school sheep ship shoe silver sky snow song star stone storm street sugar sun table tea tiger tower train tree water
wheel wind window winter wolf wood
""".split()
_MAX_SIZE = 1_000_000


def last_word(size: int = 1024, seed: int = 0) -> list[dict[str, object]]:
    """Distinct prompts that list four words, and ask for the last one alone."""
    if size > _MAX_SIZE:
        raise InputError(f"The last-word task has at most {_MAX_SIZE} prompts, not {size}.")
    generator, lists = random.Random(seed), dict[tuple[str, ...], None]()
    while len(lists) < size:
        lists[tuple(generator.sample(_WORDS, 4))] = None
    return [
        {
            "prompt": [{"role": "user", "content": f"Reply with only the last word of this list: {' '.join(words)}"}],
            "answer": words[-1],
        }
        for words in lists
    ]


def seeds(size: int = 1024) -> list[dict[str, object]]:
    """Rows for an environment that makes up its own task."""
    if size > _MAX_SIZE:
        raise InputError(f"There can be at most {_MAX_SIZE} seeds, not {size}.")
    return [{"seed": seed} for seed in range(size)]


class Recall:
    """A text environment of three turns: repeat one word, then another, then recall the first. Each earns up to 1/3."""

    def reset(self, seed: int) -> tuple[str, dict[str, object]]:
        first, second = random.Random(seed).sample(_WORDS, 2)
        self._answers = [first, second, first]
        self._questions = [f"Repeat this word: {second}", "Repeat the first word.", ""]
        return f"Repeat this word: {first}", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, object]]:
        reward = SequenceMatcher(None, action.strip(), self._answers.pop(0)).ratio() / 3
        return self._questions.pop(0), reward, not self._answers, False, {}
