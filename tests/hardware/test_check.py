"""`gatework check` passes on sound devices, and fails on a broken kernel."""

import json
import math
import os
import shutil
import subprocess
import sys

import fake_gcs
import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT, finish, run_command, start_hosts

import gatework
from gatework import cli, targets
from gatework.checking import agreement, report
from gatework.checking.rehearsal import rehearse
from gatework.workdir import absolute
from skim.tuned import inference
from vmoe_jax import attention

TASKS = {"convs2s", "skim", "skim_qa", "vmoe"}


def assert_passed(found, devices, processes=1):
    assert found["ok"] and not found["failed"], found
    environment = found["environment"]
    assert (environment["devices"], environment["processes"]) == (devices, processes)
    assert found["tasks"].keys() == TASKS
    for task in found["tasks"].values():
        assert all(task[part]["ok"] for part in ("training", "gradients", "inference"))


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(report, "_LAST_START_SECONDS", math.inf)


@pytest.mark.slow
def test_it_passes_on_eight_devices_and_leaves_the_workdir_as_it_was(command, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    (found,) = command("check", f"--workdir={tmp_path}")
    assert_passed(found, devices=8)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    timings = found["tasks"]["vmoe"]["timings"]
    assert list(timings) == ["default", "compute.attention=xla", "compute.dtype=bfloat16"]
    assert all(row["step_seconds"] > 0 and row["share_of_peak"] > 0 for row in timings.values())
    assert all(len(task["timings"]) > 1 for task in found["tasks"].values())


@pytest.mark.slow
def test_it_passes_on_one_device_from_a_checkout_that_is_not_installed(tmp_path):
    for name in ("configs", "convs2s", "gatework", "skim", "vmoe_jax"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    program = """
import importlib.metadata as metadata, sys
found = metadata.Distribution.discover
metadata.Distribution.discover = lambda **which: (d for d in found(**which) if d.name != "gatework")
assert not metadata.entry_points(group="gatework.tasks")
from gatework import cli
status = cli.main(["check"])
assert "tensorflow_datasets" not in sys.modules
sys.exit(status)
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", program], **options)
    assert done.returncode == 0, done.stderr
    assert_passed(json.loads(done.stdout), devices=1)


@pytest.mark.slow
def test_it_passes_on_two_processes(tmp_path):
    leader, other = finish(start_hosts(*[["check", f"--workdir={tmp_path}"]] * 2), timeout=1500)
    assert (leader[2], other[2]) == (0, 0), leader[1] + other[1]
    assert_passed(json.loads(leader[0]), devices=2, processes=2)
    assert not other[0] and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_proves_a_bucket():
    with fake_gcs.serving() as store:
        store.put("checks/notes.txt", b"Mine.")
        found = run_command("check", "--workdir=gs://bucket/checks", "--tasks=skim", env=store.env)
    assert found["ok"] and list(store.objects) == ["checks/notes.txt"]
    assert next(store.generations) > 20  # So many objects were written, and then deleted.


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(TASKS))
def test_an_accelerator_s_defaults_stay_within_the_limits(name, monkeypatch, tmp_path):
    """A CPU runs a TPU's bfloat16, kernels and single program."""
    monkeypatch.setattr(targets, "of_device", lambda device: targets.CHIPS["v5e"])
    task = gatework.task.installed()[name].load()
    trial = task.trial(tmp_path, 8, targets.CHIPS["v5e"])
    found = rehearse(task, trial, absolute(tmp_path / "run")).report
    assert all(part["ok"] for part in found.values()), found
    assert found["gradients"]["gradient_error"] > 1e-4


@pytest.fixture
def broken(monkeypatch, capsys):
    """Checks one task with a function replaced. Returns the parts that failed."""

    def run(task, module, name, replacement):
        monkeypatch.setattr(report, "_LAST_START_SECONDS", 0)
        monkeypatch.setattr(module, name, replacement)
        jax.clear_caches()
        assert cli.main(["check", f"--tasks={task}"]) == 1
        found = json.loads(capsys.readouterr().out)
        assert not found["ok"]
        return found["failed"]

    yield run
    jax.clear_caches()


@pytest.mark.slow
def test_it_fails_on_a_wrong_gradient_of_attention(broken):
    attend = attention._attend_plainly

    def without_the_values_gradient(query, key, value):
        return attend(query, key, jax.lax.stop_gradient(value))

    failed = broken("vmoe", attention, "_attend_plainly", without_the_values_gradient)
    assert failed == ["vmoe/gradients"]


def test_it_fails_on_a_wrong_inference_kernel(broken):
    outputs = inference._outputs
    failed = broken("skim", inference, "_outputs", lambda *arguments: outputs(*arguments) / 2)
    assert failed == ["skim/inference"]


def test_it_reports_a_kernel_that_raises(broken):
    def refuse(*arguments, **options):
        raise RuntimeError("Unsupported algorithm")

    assert broken("vmoe", attention, "attend", refuse) == ["vmoe"]


def test_a_setting_is_named_if_it_is_clearly_faster_and_right():
    timings = {
        "default": {"ok": True, "step_seconds": 1.0},
        "a=close": {"ok": True, "step_seconds": 0.95},
        "a=fast": {"ok": True, "step_seconds": 0.5},
        "a=wrong": {"ok": False, "step_seconds": 0.1},
    }
    assert list(report._faster_settings({"vmoe": {"timings": timings}})) == [
        {"task": "vmoe", "setting": "a=fast", "times_as_fast": 2}
    ]


def test_a_gradient_of_nan_does_not_agree():
    sound = {"loss": jnp.ones(()), "a": jnp.ones(2), "b": jnp.ones(2)}
    outcomes = (
        agreement.Outcome(each, True) for each in (sound | {"b": jnp.full(2, jnp.nan)}, sound)
    )
    found = agreement.of_steps(*outcomes)
    assert (found["ok"], found["worst"], found["gradient_error"]) == (False, "b", None)


def test_mistakes(command, tmp_path):
    assert "no task 'bert' to check" in command("check", "--tasks=bert", status=2)
    assert "takes no --config" in command("check", "--config.seed=1", status=2)
    (tmp_path / "file").touch()
    assert "Not a directory" in command("check", f"--workdir={tmp_path / 'file'}", status=2)
