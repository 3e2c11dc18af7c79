"""Turns whatever names a data set into checked rows."""

import os
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_rollout.chat.messages import read_prompt
from lightning_rollout.data.files import SUFFIXES, read_file
from lightning_rollout.errors import InputError, did_you_mean, naming_row

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    rows: dict[int, dict[str, Any]]  # by place in the source, from 0
    prompt_key: str | None = "prompt"
    weight: float = 1.0  # in a mix of sets

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))


def load_table(
    source: Source, role: str, prompt_key: str | None, answer_key: str | None, config: str | None, split: str
) -> Table:
    name = f"the {role} data"
    if isinstance(source, str | os.PathLike):
        name, source = str(source), _load_named(str(source), prompt_key, config, split)
    if isinstance(source, Mapping):
        raise InputError(f"{name} must be a sequence of rows, not a mapping of {list(source)}. Choose one split.")
    table = Table(name, {})
    for index, row in enumerate(source):
        if not isinstance(row, Mapping):
            raise InputError(
                f"{name}, row {index + 1}: expected an object with a {prompt_key or 'any'!r} key, got {row!r:.80}."
            )
        table.rows[index] = dict(row)
    if not table.rows:
        raise InputError(f"{name} has no rows.")
    columns = table.columns
    prompts, answers = prompt_key and _find_column(prompt_key, columns), _find_column(answer_key or "answer", columns)
    for setting, key, found in (("prompt_key", prompt_key, prompts), ("answer_key", answer_key, answers)):
        if key is not None and found is None:
            raise InputError(
                f"{name} has no column {key!r}, only {columns}. Set `{setting}`.{did_you_mean(key, columns)}"
            )
    aliases = {alias: column for alias, column in (("answer", answers), (prompt_key, prompts)) if alias and column}
    blank = dict.fromkeys(columns)
    for index, row in table.rows.items():
        row = table.rows[index] = blank | row | {alias: row.get(column) for alias, column in aliases.items()}
        if prompt_key is not None:
            with naming_row(name, index):
                row[prompt_key] = read_prompt(row[prompt_key], prompt_key)
    return table


def hold_out(table: Table, amount: float) -> tuple[Table, Table]:
    """Splits off a number or a share of the rows for validation: the same ones in every run."""
    count = amount if isinstance(amount, int) else max(1, round(amount * len(table.rows)))
    if not (amount > 0 and count < len(table.rows)):
        raise InputError(f"val={amount} must hold out some of the {len(table.rows)} rows of {table.name}, and not all.")
    held = set(random.Random(0).sample(list(table.rows), count))
    kept = {index: row for index, row in table.rows.items() if index not in held}
    return replace(table, rows=kept), replace(table, rows={index: table.rows[index] for index in sorted(held)})


def _find_column(key: str, columns: list[str]) -> str | None:
    """In another case too, as a spreadsheet's header may have it, unless that is ambiguous."""
    alike = [key] if key in columns else [column for column in columns if column.casefold() == key.casefold()]
    return alike[0] if len(alike) == 1 else None


def _load_named(name: str, prompt_key: str | None, config: str | None, split: str) -> Iterable[Any]:
    path = Path(name).expanduser()
    if path.is_file():
        return read_file(path, prompt_key)
    if not path.is_dir() and (path.suffix.lower() in SUFFIXES or name.startswith(("/", ".", "~"))):
        raise InputError(f"There is no file {path.absolute()}.")
    from datasets import load_dataset, load_dataset_builder, load_from_disk

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            saved = load_from_disk(str(path))
            return list((saved[split] if isinstance(saved, Mapping) else saved).to_list())
        if path.is_dir() and (builder := load_dataset_builder(str(path), config)).info.features is None:
            # With no types declared, `datasets` would guess: 007 becomes 7, and "2020-01-01" a time.
            files = [Path(file) for file in builder.config.data_files.get(split, ())]
            if files and all(file.suffix.lower() in SUFFIXES for file in files) and builder.name in ("csv", "json"):
                return [row for file in files for row in read_file(file, prompt_key)]
        return list(load_dataset(str(path), config, split=split).to_list())
    except InputError:
        raise
    except Exception as error:  # the hub, the network and each format raise their own kinds
        raise InputError(
            f"{name!r} is not a file, and its {split!r} split could not be loaded as a data set: {error}"
        ) from error
