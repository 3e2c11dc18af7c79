"""One data set or several named ones, each with its own columns and weight."""

from dataclasses import replace
from typing import Any

from lightning_rollout.data.sources import Source, Table, load_table
from lightning_rollout.errors import InputError, did_you_mean

Sets = Source | dict[str, Any]
_OPTIONS = ("source", "weight", "prompt_key", "answer_key", "dataset_config", "split")


def load_sets(sets: Sets, role: str, **defaults: Any) -> dict[str, Table]:
    """Loads the sets, and returns them by name. A single set's name is the empty string."""
    # Exactly a dict: the splits in a `DatasetDict` must not be taken for sets to mix.
    named = sets if type(sets) is dict else {"": sets}
    if not named or (type(sets) is dict and not all(isinstance(name, str) and name for name in named)):
        raise InputError(f"The {role} sets need names, not {list(named)}.")
    held_out = sorted(named.keys() & {"val", "validation", "test"})
    if role == "training" and held_out:
        raise InputError(f"Every set in `train` is trained on, and {held_out} would be too. Choose one split.")
    return {name: _load(entry, f"{name!r} {role}" if name else role, defaults) for name, entry in named.items()}


def _load(entry: Any, role: str, defaults: dict[str, Any]) -> Table:
    given = entry if type(entry) is dict else {"source": entry}
    options: dict[str, Any] = {"weight": 1.0} | defaults | given
    unknown = [key for key in options if key not in _OPTIONS]
    if unknown:
        key = unknown[0]
        raise InputError(f"The {role} set has no option {key!r}, only {list(_OPTIONS)}.{did_you_mean(key, _OPTIONS)}")
    if "source" not in options:
        raise InputError(f"The {role} set needs a 'source'.")
    weight = options["weight"]
    if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
        raise InputError(f"The {role} set's weight must be a number above 0, not {weight!r}.")
    table = load_table(
        source=options["source"],
        role=role,
        prompt_key=options["prompt_key"],
        answer_key=options["answer_key"],
        config=options["dataset_config"],
        split=options["split"],
    )
    return replace(table, prompt_key=options["prompt_key"], weight=weight)
