"""Turns whatever names a data set into checked rows."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rollout.chat.messages import read_prompt
from lightning_rollout.data.files import SUFFIXES, read_file
from lightning_rollout.errors import InputError, did_you_mean, naming_row

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_NOT_ROWS = ("config", "dataset_info", "dataset_infos", "metadata")  # files that describe a folder


@dataclass(frozen=True)
class Table:
    """The rows of one data set."""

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
    """Reads a file, a folder, a hub name or rows, and checks the prompts. Every row gets every column."""
    name = f"the {role} data"
    if isinstance(source, str | os.PathLike):
        name = str(source)
        source = _load_named(name, prompt_key, config, split)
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
    _join_spellings(table)
    columns = table.columns
    prompts = find_column(prompt_key, columns) if prompt_key else prompt_key
    answers = find_column(answer_key or "answer", columns)
    for setting, key, found in (("prompt_key", prompt_key, prompts), ("answer_key", answer_key, answers)):
        if key is not None and found is None:
            raise InputError(
                f"{name} has no column {key!r}, only {columns}. Set `{setting}`.{did_you_mean(key, columns)}"
            )
    aliases = {alias: column for alias, column in (("answer", answers), (prompt_key, prompts)) if alias and column}
    blank = dict.fromkeys(columns)
    for index, row in table.rows.items():
        row = blank | row | {alias: row.get(column) for alias, column in aliases.items()}
        table.rows[index] = row
        if prompt_key is not None:
            with naming_row(name, index):
                row[prompt_key] = read_prompt(row[prompt_key], prompt_key)
    return table


def _join_spellings(table: Table) -> None:
    """Columns that differ only in case, and of which no row has two, are one column."""
    spellings = defaultdict(list)
    for column in table.columns:
        spellings[str(column).casefold()].append(column)
    for names in spellings.values():
        if len(names) == 1:
            continue
        found = [[row[name] for name in names if row.get(name) is not None] for row in table.rows.values()]
        if all(len(values) <= 1 for values in found):
            for row, values in zip(table.rows.values(), found, strict=True):
                row.update(dict.fromkeys([*names, names[0].lower()], values[0] if values else None))


def find_column(key: str, columns: list[str]) -> str | None:
    """The column `key`, or else the only one that differs from it just in case, as a spreadsheet's header may."""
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
        builder = load_dataset_builder(str(path), config) if path.is_dir() else None
        if builder is not None and builder.info.features is None:
            _refuse_unread_files(path, builder)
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


def _refuse_unread_files(folder: Path, builder: Any) -> None:
    """Raises if `datasets` would skip files of rows, as it does when only some are named after a split.

    A folder whose card lists its files is taken at its word.
    """
    card = folder / "README.md"
    if builder.name not in ("csv", "json", "parquet") or (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return
    in_a_split = {Path(file).resolve() for files in builder.config.data_files.values() for file in files}
    unread = sorted(
        str(file.relative_to(folder))
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES and file.stem not in _NOT_ROWS and file.resolve() not in in_a_split
    )
    unread = [name for name in unread if not any(part.startswith((".", "__")) for part in Path(name).parts)]
    if unread:
        raise InputError(
            f"{unread[:10]} in {folder} belong to no split, and would not be read. Give all the files one suffix, and "
            "names such as train-2.jsonl and test.jsonl, or name the files that you want as several sets."
        )
