"""Runs a notebook with its own settings, and saves the outputs in it.

    python colabs/refresh.py colabs/skim.ipynb

It needs the extra `dev`. The notebooks say that their outputs come from 2 CPU cores.
"""

import argparse
import pathlib
import re
import sys
import tempfile

import nbclient
import nbformat

_MOST_CHARACTERS = 150_000
_SECTIONS_KEPT = 3


def refresh(path: pathlib.Path, data: pathlib.Path | None = None) -> None:
    """Runs a notebook in an empty folder. Raises ValueError if an output names a local folder."""
    notebook = nbformat.read(path, as_version=4)
    (settings,) = (cell for cell in notebook.cells if cell.source.startswith("# @title Settings"))
    source = settings.source
    metadata = notebook.metadata.copy()
    private = [sys.prefix, f"{pathlib.Path.home()}/"]
    if data:
        settings.source += f"\nDATA = {str(data.resolve())!r}"
        private.append(str(data.resolve()))
    with tempfile.TemporaryDirectory() as folder:
        nbclient.NotebookClient(
            notebook,
            resources={"metadata": {"path": folder}},
            record_timing=False,
            coalesce_streams=True,  # This leaves only the last state of a progress bar.
        ).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            _shorten(output.get("data", {}))
    settings.source = source
    notebook.metadata = metadata
    text = nbformat.writes(notebook)
    for line in text.splitlines():
        if any(local in line for local in (folder, *private)):
            raise ValueError(f"{path} is unchanged, since an output names a local folder: {line}")
    path.write_text(text + "\n", encoding="utf-8")


def _shorten(data: dict[str, str]) -> None:
    """Drops the later sections of a long page, and the `repr` that stands in for any page."""
    if "text/html" not in data:
        return
    data.pop("text/plain", None)
    page = data["text/html"]
    if len(page) > _MOST_CHARACTERS:
        for section in re.findall(r"<section>.*?</section>", page, re.DOTALL)[_SECTIONS_KEPT:]:
            data["text/html"] = data["text/html"].replace(section, "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebook", type=pathlib.Path)
    parser.add_argument("--data", type=pathlib.Path, help="a copy of its dataset, if offline")
    args = parser.parse_args()
    refresh(args.notebook, args.data)
