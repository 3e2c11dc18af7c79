"""What a person sees of a rollout: a progress bar, and a table of completions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from tqdm.auto import tqdm

from lightning_rollout.records import Group

_GROUPS_IN_TABLE = 4


@contextmanager
def generation_bar(trainer: Trainer, total: int) -> Iterator[Callable[[], object]]:
    """Yields a function that counts one episode, on whichever kind of bar the Trainer has."""
    bar: Any = trainer.progress_bar_callback
    if bar is None or not trainer.is_global_zero or not getattr(bar, "is_enabled", True):
        yield lambda: None
    elif rich := getattr(bar, "progress", None):
        task = rich.add_task("Generating", total=total)

        def advance() -> None:
            rich.advance(task)
            bar.refresh()

        try:
            yield advance
        finally:
            rich.remove_task(task)
    else:
        with tqdm(total=total, desc="Generating", unit="sample", leave=False, dynamic_ncols=True) as counter:
            yield counter.update


def log_completions(trainer: Trainer, key: str, groups: list[Group]) -> None:
    """For loggers that take tables, as Weights & Biases' does."""
    rows = [
        {
            "step": trainer.global_step,
            "prompt": group.prompt.text,
            "completion": episode.text,
            "reward": episode.reward,
            **({"advantage": episode.advantage} if trainer.training else {}),
            **{f"rewards/{name}": score for name, score in episode.scores.items()},
            **{name: str(value) for name, value in episode.extras.items()},
        }
        for group in groups[:_GROUPS_IN_TABLE]
        for episode in group.episodes
    ]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for logger in trainer.loggers:
        if hasattr(logger, "log_table"):
            logger.log_table(key=key, columns=columns, data=[[row.get(column) for column in columns] for row in rows])
