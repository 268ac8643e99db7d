"""Writes answers as a CSV file."""

import csv
import pathlib
import re
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(rows: Iterable[Mapping[str, Any]], path: pathlib.Path) -> None:
    """Streams `rows` to `path`, which is replaced only once all of them have arrived."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = pathlib.Path(scratch, path.name)
        # The byte-order mark is how Excel learns that the file is UTF-8.
        with partial.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
            writer = csv.writer(file)
            for number, row in enumerate(rows):
                if number == 0:
                    writer.writerow(map(_as_text, row))
                writer.writerow(map(_as_text, row.values()))
        partial.replace(path)


def _as_text(cell: Any) -> Any:
    """Keeps a spreadsheet from running a file or class name as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
