"""Writes answers as a CSV file."""

import csv
import json
import pathlib
import re
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write_csv(rows: Iterable[Mapping[str, Any]], path: pathlib.Path) -> None:
    """Streams `rows` to `path`, which is replaced only once all of them have arrived."""
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
        pathlib.Path(scratch, "rows").open("w+") as spool,
    ):
        # Any row may bring a new column, so the header is known only after the last.
        columns: dict[str, None] = {}
        for row in rows:
            columns |= dict.fromkeys(row)
            print(json.dumps(row), file=spool)
        spool.seek(0)
        partial = pathlib.Path(scratch, "table")
        # The byte-order mark is how Excel learns that the file is UTF-8.
        with partial.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(map(_as_text, columns))
            for row in map(json.loads, spool):
                writer.writerow(_as_text(row.get(column)) for column in columns)
        partial.replace(path)


def _as_text(cell: Any) -> Any:
    """Keeps a spreadsheet from running a user's text as a formula."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
