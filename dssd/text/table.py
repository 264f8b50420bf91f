"""Finds the header and the rows of a table, however a spreadsheet saved it."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from dssd.errors import InputError

ONE_COLUMN = "\0"  # a separator that no text has, since a single column's commas may be bare
SEPARATORS = ",;\t|"
HEADER_ROWS = 30  # that are searched for the header, which titles and notes may come before


class _Header(NamedTuple):
    separator: str
    row: int
    names: list[str]
    key: str  # the prompt's column


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_table(
    text: str, name: str, columns: Sequence[str], certain: bool
) -> Iterator[tuple[str, dict[str, Any]]] | None:
    """Each row's place, and its cells by column. A header has one of `columns`, the likeliest
    first. Text that is not `certain` to be a table is one only if such a header has tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separators = SEPARATORS if certain else "\t"
    headers = [h for each in separators if (h := _find_header(text, each, columns))]
    header = max(headers, key=lambda each: len(each.names), default=None)
    if not certain and not (header and sum(map(bool, header.names)) > 1):
        return None
    if header is None:
        if not text.strip():
            return None
        raise InputError(f"{name} needs a header row with a column named 'prompt'.")
    if header.names.count(header.key) > 1:
        raise InputError(f"{name} has several columns named {header.key!r}.")
    if len(header.names) == 1:
        header = header._replace(separator=ONE_COLUMN)
    return _records(text, name, header, columns)


def _find_header(text: str, separator: str, columns: Sequence[str]) -> _Header | None:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = [list(map(plain_name, row)) for row in islice(reader, HEADER_ROWS)]
    for wanted in (columns, [f"{each}s" for each in columns]):  # "Prompts" may be a title
        widest = 0
        for number, names in enumerate(rows):
            width = sum(map(bool, names))
            key = next((each for each in wanted if each in names), None)
            if key and (width > widest or widest == 1):  # or it is a cell below another header
                return _Header(separator, number, names, key)
            widest = max(widest, width)
    return None


def _records(
    text: str, name: str, header: _Header, columns: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    options: dict[str, Any] = {"delimiter": header.separator, "skipinitialspace": True}
    start = io.StringIO(text)
    above = csv.reader(start, **options)
    for _ in range(header.row + 1):
        next(above)
    reader, line = csv.reader(start, strict=True, **options), above.line_num + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(header.names) :]):
                raise csv.Error("it has more cells than the header, so quote its text")
            if any(cells) and list(map(plain_name, cells)) != header.names:
                record: dict[str, Any] = dict(zip(header.names, cells, strict=False))
                yield f"line {line}", _with_prompt(record, header.key, columns)
            line = above.line_num + reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace(f"'{ONE_COLUMN}'", "the row's end")
        raise InputError(f"{name}, line {line}: this row cannot be read: {cause}.") from error


def _with_prompt(record: dict[str, Any], key: str, columns: Sequence[str]) -> dict[str, Any]:
    """Only the prompt's column decides, even in a row where it is empty."""
    cell = record.get(key, "")
    if key in ("messages", "conversations", "conversation", "turns"):
        with suppress(ValueError, RecursionError):
            return record | {key: json.loads(cell)}
    if key in ("instruction", "question") and cell:
        return record
    return {name: value for name, value in record.items() if name not in columns} | {"prompt": cell}
