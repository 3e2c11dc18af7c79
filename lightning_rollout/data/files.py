"""Reads a prompt file into rows. Values stay as they were written: a CSV cell is text, so `007` is not 7."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lightning_rollout.errors import InputError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_MAX_CELL_CHARACTERS = 1 << 26
_LINES_ABOVE_A_HEADER = 20


def read_file(path: Path, prompt_key: str | None = None) -> list[Any]:
    """The rows of a file, by its suffix. In a table, `prompt_key` helps to tell the header from a title above it."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: a prompt file's name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
    if suffix in (".csv", ".tsv"):
        return list(_read_table(text, path, prompt_key))
    return list(_read_json(text, path))


def _read_parquet(path: Path) -> list[Any]:
    from pyarrow import ArrowInvalid, parquet

    try:
        table = parquet.read_table(path)
    except ArrowInvalid as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    rows = list(table.to_pylist())
    for column in table.schema:
        if re.search(r"arrow\.json|map<", str(column.type)):
            for row in rows:
                row[column.name] = _as_written(row[column.name], column.type)
    return rows


def _as_written(value: Any, kind: Any) -> Any:
    """Restores the objects in a value: Arrow gives its JSON type as text, and a map as a list of pairs."""
    from pyarrow import types

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if types.is_map(kind):
        return {key: _as_written(one, kind.item_type) for key, one in value}
    if types.is_struct(kind):
        return {field.name: _as_written(value[field.name], field.type) for field in kind}
    return [_as_written(one, kind.value_type) for one in value] if isinstance(value, list) else value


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


def _find_header(lines: list[str], separators: str, prompt_key: str | None) -> tuple[int, str]:
    """The header's line, from 0, and the separator.

    A line with one cell is taken for a title, and skipped, if a later line names the prompt's column.
    """
    first = None
    declared = ""
    for number, line in enumerate(lines):
        if first is None and re.fullmatch(r"sep=.", line.rstrip("\r\n"), re.IGNORECASE):  # Excel's
            declared = line[4]
            continue
        unquoted = re.sub(r'"[^"]*"', "", line)
        separator = declared or max(separators, key=unquoted.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        filled = [cell.strip().casefold() for cell in cells if cell.strip()]
        if filled:
            if first is None:
                first = (number, separator)
            if prompt_key is not None and prompt_key.casefold() in filled:
                return number, separator
            if len(filled) > 1:
                break
    return first or (0, separators[0])


def _read_table(text: str, path: Path, prompt_key: str | None) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    stream = io.StringIO(text, newline="")
    opening = list(islice(stream, _LINES_ABOVE_A_HEADER + 1))
    separators = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"  # the first wins a tie
    skipped, separator = _find_header(opening, separators, prompt_key)
    rest = chain(["\n"] * skipped, opening[skipped:], stream)  # blank lines keep the line numbers right
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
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
            if separator == "\t":
                _refuse_merged_rows(cells, path, reader.line_num)
            yield {name: cell for name, cell in zip(header, cells, strict=True) if name}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None


def _refuse_merged_rows(cells: list[str], path: Path, last_line: int) -> None:
    """Many programs write tab-separated text without quoting, so two stray quotes can join the rows between them."""
    lines = [line for line in re.split(r"[\r\n]+", "\t".join(cells)) if line]
    if len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
        raise InputError(
            f"{path}: the {len(lines)} lines up to line {last_line} may be a row each, or one row with a quoted cell. "
            "Quote each cell that holds a quote and double that quote, or save the file as JSONL."
        )
