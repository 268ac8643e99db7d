"""The notebooks where gatework is installed, and their install cell with a stand-in for pip."""

import importlib.metadata
import os
import pathlib
import subprocess
import sys

import colab_stand_in
import nbformat
import numpy as np
import pytest
from colab_helpers import EXPECTED, NAMES, cell, read, run_all, shown

WHEEL = "gatework-1.0-py3-none-any.whl"


@pytest.mark.parametrize("name", NAMES)
def test_notebook(name, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    on_drive = name == "skim"
    text = run_all(name, tmp_path, KEEP_ON_DRIVE=on_drive)
    assert [expected for expected in EXPECTED[name] if expected not in text] == []
    home = tmp_path / "drive" / "MyDrive" / "gatework" if on_drive else tmp_path
    assert list(tmp_path.rglob("run.json")) == [home / "runs" / name / "run.json"]


@pytest.mark.parametrize("name", NAMES)
def test_saved_outputs_are_of_a_whole_run_and_small(name):
    notebook = read(name)
    nbformat.validate(notebook)
    counts = [each.execution_count for each in notebook.cells if each.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert [expected for expected in EXPECTED[name] if expected not in shown(notebook)] == []
    assert len(nbformat.writes(notebook)) < 400_000


@pytest.mark.parametrize("title", ["Drive", "Install"])
def test_the_notebooks_start_alike(title):
    assert len({cell(read(name), title).source for name in NAMES}) == 1


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the install cell where only `installed` are. Returns what pip gets, and the pins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "google.colab", None)  # So that the stand-in is removed.
    everything = importlib.metadata.distributions

    def install(source="", *, installed=(), answer=None, uploads=(), error=""):
        calls = []

        def distributions(name=None):
            return everything() if name is None else [name] * (name in installed)

        def pip(command, **options):
            assert command[:4] == [sys.executable, "-m", "pip", "install"]
            pins = pathlib.Path(command[4].removeprefix("--constraint=")).read_text()
            calls.append((command[5:], pins.splitlines()))
            return subprocess.CompletedProcess(command, bool(error), error)

        def ask(prompt):
            assert answer is not None, "It asked, although it had a source."
            return answer

        colab_stand_in.start(uploads)
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", distributions)
            patch.setattr(subprocess, "run", pip)
            earlier_cells = {"SOURCE": source, "home": tmp_path / "on drive", "pathlib": pathlib}
            exec(cell(read("skim"), "Install").source, earlier_cells | {"input": ask})
        return calls[0] if calls else None

    return install


def test_what_is_loaded_stays_and_the_rest_may_change(install):
    _, pins = install(WHEEL)
    assert f"numpy=={np.__version__}" in pins
    assert not any(pin.startswith("ruff==") for pin in pins)


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [
        ("libtpu", "jax[tpu]"),
        ("jax-cuda12-plugin", "jax[cuda12]"),
        ("jax-cuda13-plugin", "jax[cuda13]"),
    ],
)
def test_the_accelerator_s_plugin_is_upgraded_with_jax(install, plugin, extra):
    assert install(WHEEL, installed=[plugin])[0] == [WHEEL, extra]


def test_an_installed_gatework_is_kept(install):
    assert install(WHEEL, installed=["gatework"]) is None


def test_the_source_may_be_set_or_typed_or_uploaded(install):
    assert install(" git+file:///clone ")[0] == ["git+file:///clone"]
    assert install(answer="./clone")[0] == ["./clone"]
    assert install(answer="", uploads=[WHEEL])[0] == [WHEEL]
    with pytest.raises(ValueError, match="Nothing was uploaded"):
        install(answer="")


@pytest.mark.parametrize("file", [WHEEL, "gatework-main.zip", "on drive/gatework-1.0.tar.gz"])
def test_the_newest_file_at_hand_is_the_source(install, tmp_path, file):
    (tmp_path / "on drive").mkdir()
    (tmp_path / file).touch()
    (tmp_path / "gatework-0.9.tar.gz").touch()
    os.utime(tmp_path / "gatework-0.9.tar.gz", (0, 0))
    assert install()[0] == [str(tmp_path / file)]


@pytest.mark.parametrize(
    ("error", "remedy"),
    [("ResolutionImpossible", "Restart session"), ("No such file", "check SOURCE")],
)
def test_a_failure_shows_pip_s_words_and_a_remedy(install, error, remedy):
    with pytest.raises(RuntimeError, match=f"(?s){error}.*{remedy}"):
        install(WHEEL, error=error)
