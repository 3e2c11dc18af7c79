"""One data set or several named ones, each with its own columns and weight."""

from dataclasses import replace
from typing import Any

from lightning_rollout.data.sources import Source, Table, load_table
from lightning_rollout.errors import InputError, did_you_mean

Sets = Source | dict[str, Any]
_OPTIONS = ("source", "weight", "prompt_key", "answer_key", "dataset_config", "split")


def load_sets(sets: Sets, role: str, **defaults: Any) -> dict[str, Table]:
    """By name. A single set's is the empty string."""
    # Exactly a dict: the splits in a `DatasetDict` must not be taken for sets to mix.
    named = sets if type(sets) is dict else {"": sets}
    if not named or (type(sets) is dict and not all(isinstance(name, str) and name for name in named)):
        raise InputError(f"The {role} sets need names, not {list(named)}.")
    if role == "training" and (held_out := sorted(named.keys() & {"val", "validation", "test"})):
        raise InputError(f"Every set in `train` is trained on, and {held_out} would be too. Choose one split.")
    return {name: _load(entry, f"{name!r} {role}" if name else role, defaults) for name, entry in named.items()}


def _load(entry: Any, role: str, defaults: dict[str, Any]) -> Table:
    options: dict[str, Any] = {"weight": 1.0} | defaults | (entry if type(entry) is dict else {"source": entry})
    for key in options.keys() - set(_OPTIONS):
        raise InputError(f"The {role} set has no option {key!r}, only {list(_OPTIONS)}.{did_you_mean(key, _OPTIONS)}")
    if "source" not in options:
        raise InputError(f"The {role} set needs a 'source'.")
    source, weight, prompt_key, answer_key, config, split = (options[key] for key in _OPTIONS)
    if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
        raise InputError(f"The {role} set's weight must be a number above 0, not {weight!r}.")
    return replace(
        load_table(source, role, prompt_key, answer_key, config, split), prompt_key=prompt_key, weight=weight
    )
