"""Reads a prompt file into rows. Values stay as they were written: a CSV cell is text, so `007` is not 7."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rollout.errors import InputError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_MAX_CELL_CHARACTERS = 1 << 26


def read_file(path: Path) -> list[Any]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: a prompt file's name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    return list(_read_table(text, path) if suffix in (".csv", ".tsv") else _read_json(text, path))


def _read_parquet(path: Path) -> list[Any]:
    from pyarrow import ArrowInvalid, parquet

    try:
        return list(parquet.read_table(path).to_pylist())
    except ArrowInvalid as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None


def _read_json(text: str, path: Path) -> Iterator[Any]:
    """An array of rows, or one row a line."""
    is_array = text.lstrip().startswith("[")
    for number, document in enumerate([text] if is_array else io.StringIO(text, newline=None)):
        try:
            if is_array:
                yield from json.loads(document)
            elif document.strip():
                yield json.loads(document.rstrip())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number + error.lineno}, column {error.colno}: {error.msg}. "
                "The file must hold one JSON object a line, or an array of objects."
            ) from None
        except RecursionError:
            raise InputError(f"{path}, line {number + 1}: the JSON is nested too deeply.") from None


def _read_table(text: str, path: Path) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    first_line = text.lstrip().partition("\n")[0]
    separator = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    lines = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(lines, [])]
        if repeated := sorted({name for name in header if name and header.count(name) > 1}):
            raise InputError(f"{path}: the header names {repeated} more than once.")
        for cells in lines:
            if len(cells) != len(header):
                raise InputError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells, but the header {header} has {len(header)}. "
                    "The first row must name the columns, and a cell that holds the separator must be quoted."
                )
            yield {name: cell for name, cell in zip(header, cells, strict=True) if name}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None
