"""Runs a notebook in a real kernel, with local data and few steps."""

import nbclient
import nbformat
import skim_helpers
from fconv_helpers import SMALL, toy_pairs, write_pairs
from helpers import ROOT, TINY, write_classes

NAMES = ["convs2s", "skim", "vmoe"]
# What each must display, from its training to its last cell.
EXPECTED = {
    "convs2s": ["Quality against cost", "chosen", "Layer 1", "641 642 643 644 "],
    "skim": ["Quality against cost", "chosen", "% skimmed", "Accuracy: 100%. Skimmed: "],
    "vmoe": [
        *("Quality against cost", "chosen", "Capacity 0.1"),
        *("holds experts [6, 7]", "All-to-alls: 2", "Explained variance: 9"),
    ],
}
_START = f"""
import runpy
runpy.run_path({str(ROOT / "tests" / "dial" / "colab_stand_in.py")!r})["start"]()
"""
_HURRY = """
import gatework.sweeping
gatework.sweeping._MOST_ROUNDS = 2
"""


def read(name):
    return nbformat.read(ROOT / "colabs" / f"{name}.ipynb", 4)


def cell(notebook, title):
    (found,) = (each for each in notebook.cells if each.source.startswith(f"# @title {title}"))
    return found


def shown(notebook):
    """The text and HTML of all outputs."""
    return "".join(
        output.get("text", "") + output.get("data", {}).get("text/html", "")
        for each in notebook.cells
        for output in each.get("outputs", [])
    )


def run_all(name, folder, *, before="", after="", kernel="python3", **settings):
    """Runs a notebook in `folder`, between the code `before` and `after`. Returns what it shows."""
    notebook = read(name)
    data, dial, overrides = _local(name, folder / "data")
    overrides = {key: value for key, value in overrides.items() if key != "train.steps"}
    settings |= {"DATA": str(data), "STEPS": 10, "DIAL": dial, "OVERRIDES": overrides}
    for setting, value in settings.items():
        cell(notebook, "Settings").source += f"\n{setting} = {value!r}"
    (sweep,) = (each for each in notebook.cells if each.source.startswith("gatework.frontier"))
    sweep.source = _HURRY + sweep.source
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_START + before))
    notebook.cells.append(nbformat.v4.new_code_cell(after))
    resources = {"metadata": {"path": folder}}
    nbclient.NotebookClient(
        notebook, timeout=600, kernel_name=kernel, resources=resources
    ).execute()
    return shown(notebook)


def _local(name, folder):
    """The data, the dial's values and the overrides for a notebook."""
    if name == "vmoe":
        return write_classes(folder), [0.25], TINY
    if name == "skim":
        table = skim_helpers.write_table(folder.with_suffix(".csv"), skim_helpers.reviews(100))
        return table, [1, 0.5], skim_helpers.TINY
    return write_pairs(folder, "train", toy_pairs(100), ("de", "en")), [1], SMALL
