"""Writes answers as a CSV file, or as plain lines. A file is replaced only once it is whole."""

import contextlib
import csv
import json
import pathlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(rows: Iterable[Mapping[str, Any]], path: pathlib.Path) -> None:
    """Streams `rows` to `path`."""
    with tempfile.TemporaryFile("w+", dir=path.parent) as spool:
        # Any row may bring a new column, so the header is known only after the last.
        columns: dict[str, None] = {}
        for row in rows:
            columns |= dict.fromkeys(row)
            print(json.dumps(row), file=spool)
        spool.seek(0)
        # The byte-order mark is how Excel learns that the file is UTF-8.
        with _replacing(path, "utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow(map(_as_text, columns))
            for row in map(json.loads, spool):
                writer.writerow(_as_text(row.get(column)) for column in columns)


def write_lines(answers: Iterable[Mapping[str, Any]], path: pathlib.Path) -> None:
    """Streams the text or else the label of each answer to `path`."""
    with _replacing(path, "utf-8") as file:
        for answer in answers:
            print(answer.get("text", answer.get("label")), file=file)


@contextlib.contextmanager
def _replacing(path: pathlib.Path, encoding: str) -> Iterator[TextIO]:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = pathlib.Path(scratch, "partial")
        with partial.open("w", newline="", encoding=encoding, errors="backslashreplace") as file:
            yield file
        partial.replace(path)


def _as_text(cell: Any) -> Any:
    """Keeps a spreadsheet from running a user's text as a formula."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
