"""Each notebook from its real install cell to its end, in an environment like Colab's.

These tests install packages, so they run only under `.ci/colab`, which builds that environment.
"""

import json
import os
import pathlib
import shutil

import pytest
from colab_helpers import EXPECTED, NAMES, run_all

RUNTIME = os.environ.get("GATEWORK_COLAB")
pytestmark = [
    pytest.mark.colab,
    pytest.mark.skipif(not RUNTIME, reason="needs GATEWORK_COLAB, which .ci/colab sets"),
]

BEFORE = """
import importlib.metadata
import google.auth, matplotlib.pyplot, numpy, pandas, PIL.Image, requests

assert importlib.metadata.version("jax") == "0.7.2"
assert not list(importlib.metadata.distributions(name="gatework"))
"""
AFTER = """
import sys
from flax import nnx

assert sys.version_info[:2] == (3, 13) and gatework.__file__.startswith(sys.prefix)
assert numpy.__version__ == importlib.metadata.version("numpy") == "2.1.3"
assert importlib.metadata.version("tensorflow") == "2.20.0"
"""


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    """Registers the kernel "colab", in a fresh copy of the environment. Returns the wheel."""
    # pip never writes into a file that is there, so the copies can share theirs.
    venv = shutil.copytree(f"{RUNTIME}/venv", tmp_path / "venv", True, copy_function=os.link)
    argv = [f"{venv}/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = tmp_path / "kernels" / "colab" / "kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": argv, "display_name": "Colab", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (wheel,) = pathlib.Path(RUNTIME).glob("*.whl")
    return wheel


@pytest.mark.parametrize("name", NAMES)
def test_run_all(name, runtime, tmp_path):
    content = tmp_path / "content"
    (content / "gatework").mkdir(parents=True)  # A clone must not pass for the package.
    on_drive = content / "drive" / "MyDrive" / "gatework"
    # Each notebook gets the wheel in another way.
    settings = {"convs2s": {"SOURCE": str(runtime)}, "skim": {"KEEP_ON_DRIVE": True}, "vmoe": {}}
    if name == "skim":
        on_drive.mkdir(parents=True)
        shutil.copy(runtime, on_drive)
    if name == "vmoe":
        shutil.copy(runtime, content)

    text = run_all(name, content, before=BEFORE, after=AFTER, kernel="colab", **settings[name])
    assert [expected for expected in EXPECTED[name] if expected not in text] == []
    assert (on_drive / "runs" / name / "run.json").exists() == (name == "skim")
