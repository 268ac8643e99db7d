"""Reads CSV, TSV and JSONL files as people and spreadsheets save them."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from gatework.data import textfiles

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # Lines: a title or notes may stand above it.
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

Record = dict[str, Any]


class _MissingColumnError(ValueError):
    pass


def is_table(path: epath.Path) -> bool:
    """Whether `path` is named like a file of records."""
    return textfiles.plain_name(path).endswith(SUFFIXES)


def read(
    path: epath.Path, columns: Sequence[str], encoding: str, hint: str
) -> Iterator[tuple[int, Record]]:
    """Streams each record that is not blank, with the number of its first line.

    Args:
        path: the file.
        columns: those that it must have, in any letter case.
        encoding: of the file.
        hint: the remedy for a missing column.
    """
    if textfiles.plain_name(path).endswith((".csv", ".tsv")):
        return _read_table(path, columns, encoding, hint)
    return _read_json_lines(path, columns, encoding, hint)


def has(path: epath.Path, columns: Sequence[str], encoding: str) -> bool:
    """Whether `read` finds all of `columns`."""
    try:
        next(read(path, columns, encoding, ""), None)
    except _MissingColumnError:
        return False
    return True


def cell(record: Mapping[str, Any], column: str) -> str:
    """A record's value in `column` as text; empty if it has none.

    >>> [cell({" Label": value}, "label") for value in (None, 1.0, True, "x")]
    ['', '1', 'true', 'x']
    """
    value = record.get(column if column in record else find_column(record, column) or "")
    if isinstance(value, float) and (math.isnan(value) or value.is_integer()):
        value = None if math.isnan(value) else int(value)
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def find_column(names: Iterable[str], column: str) -> str | None:
    """The one of `names` that stands for `column`."""
    return next((name for name in names if _loose(name) == _loose(column)), None)


def rows(
    path: epath.Path, separator: str, encoding: str, skip: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Streams the rows after the first `skip` lines, each with the number of its first line."""
    csv.field_size_limit(textfiles.LONGEST_TEXT)  # The default would refuse a long document.
    lines = itertools.islice(textfiles.lines(path, encoding), skip, None)
    reader, number = _reader(lines, separator, strict=True), skip + 1
    try:
        for row in reader:
            yield number, row
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: a quoted field does not end properly ({error}). Put the whole "
            "field in double quotes, and double those inside it."
        ) from None


def json_lines(path: epath.Path | None, encoding: str) -> Iterator[tuple[int, Record]]:
    """Streams the object on each line of a file, or of stdin for None, with the line's number."""
    for number, line in enumerate(textfiles.lines(path, encoding), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(
                f"{path or 'The standard input'}, line {number} is not a JSON object; give one "
                "record on each line."
            )
        yield number, record


def _reader(lines: Iterable[str], separator: str, *, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _loose(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def _missing(
    path: epath.Path, columns: Sequence[str], found: Sequence[str], hint: str
) -> ValueError:
    absent = [column for column in columns if find_column(found, column) is None]
    shown = ", ".join(repr(name[:40]) for name in found[:30]) or "none"
    return _MissingColumnError(
        f"{path} has no column {absent[0]!r}; its columns are: {shown}. {hint}"
    )


def _read_table(
    path: epath.Path, columns: Sequence[str], encoding: str, hint: str
) -> Iterator[tuple[int, Record]]:
    skip, separator, header = _find_header(path, columns, encoding, hint)
    for column in columns:
        if sum(_loose(name) == _loose(column) for name in header) > 1:
            raise ValueError(f"{path} has several columns called {column!r}; rename all but one.")
    names = [
        name if name not in header[:index] else f"{name} ({index + 1})"
        for index, name in enumerate(header)
    ]
    if separator == "\t" and _is_one_row_a_line(path, encoding, skip, len(header)):
        lines = itertools.islice(enumerate(textfiles.lines(path, encoding), 1), skip, None)
        body: Iterable[tuple[int, list[str]]] = ((n, _split_at_tabs(line)) for n, line in lines)
    else:
        body = rows(path, separator, encoding, skip)
    for number, row in body:
        if any(field.strip() for field in row[len(header) :]):
            raise ValueError(
                f"{path}, line {number}: {len(row)} fields under {len(header)} column names. Put "
                f"a field that holds {separator!r} in double quotes."
            )
        # A spreadsheet saves an empty row as bare separators, and joined files repeat their header.
        # With one column, neither can be told from a value.
        fields = [field.strip() for field in row]
        if fields and (len(header) == 1 or (any(fields) and fields != header)):
            yield number, dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))


def _find_header(
    path: epath.Path, columns: Sequence[str], encoding: str, hint: str
) -> tuple[int, str, list[str]]:
    """The number of the first line that names all `columns`, its separator, and its names."""
    usual = "\t" if textfiles.plain_name(path).endswith(".tsv") else ","
    top = itertools.islice(textfiles.lines(path, encoding), _HEADER_WITHIN)
    candidates = [
        (number, separator, [name.strip() for name in row])
        for number, line in enumerate(top, 1)
        for separator in dict.fromkeys(usual + _SEPARATORS)
        for row in _reader([line[:50_000]], separator, strict=False)
    ]

    def matches(candidate: tuple[int, str, list[str]]) -> int:
        return sum(find_column(candidate[2], column) is not None for column in columns)

    # Failing any match, the header is taken to be the first line that has several names.
    best = max(
        candidates,
        key=lambda c: (matches(c), matches(c) or sum(map(bool, c[2])) > 1),
        default=(0, usual, []),
    )
    if matches(best) < len(columns):
        raise _missing(path, columns, best[2], hint)
    return best


def _is_one_row_a_line(path: epath.Path, encoding: str, skip: int, width: int) -> bool:
    """Most TSV writers quote nothing, so that a quotation mark which opens a field is just text."""
    lines = itertools.islice(textfiles.lines(path, encoding), skip, None)
    return all(line.count("\t") == width - 1 for line in lines if line.strip())


def _split_at_tabs(line: str) -> list[str]:
    fields = line.rstrip("\r\n").split("\t") if line.strip() else []
    return [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(f)) else f for f in fields]


def _read_json_lines(
    path: epath.Path, columns: Sequence[str], encoding: str, hint: str
) -> Iterator[tuple[int, Record]]:
    # A record may leave out a field, but some record must have it.
    found: dict[str, None] = {}
    for _, record in json_lines(path, encoding):
        found |= dict.fromkeys(record)
        if all(find_column(found, column) is not None for column in columns):
            return json_lines(path, encoding)
    raise _missing(path, columns, list(found), hint)
