"""Runs of several real processes, on the loopback interface."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import types

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_trees_close,
    finish,
    free_address,
    metric_rows,
    start_hosts,
    train_args,
)

import gatework
from gatework import mesh as meshes
from gatework.task import Share
from vmoe_jax import task
from vmoe_jax.data import photos


def test_two_hosts_with_split_experts_and_state_match_one(trained, images, tmp_path):
    fields = {"data.path": images, "mesh.expert": 4, "mesh.shard_params": True}
    leader, other = finish(start_hosts(*[train_args(tmp_path / "two", fields)] * 2, devices=2))
    assert (leader[2], other[2]) == (0, 0), leader[1] + other[1]
    assert json.loads(leader[0])["accuracy"] == 1
    assert "Training" in leader[1] and "Training" not in other[1] and not other[0]
    assert_trees_close(metric_rows(tmp_path / "two"), metric_rows(trained), 1e-4)
    both = (gatework.load(run).params for run in (tmp_path / "two", trained))
    assert_trees_close(*both, 1e-4)


def test_sigterm_to_one_host_saves_on_both_and_one_process_resumes(train, images, tmp_path):
    never = dict.fromkeys(["train.steps", "train.eval_every", "train.checkpoint_every"], 10**6)
    fields = {"data.path": images, "mesh.expert": 2, **never}
    processes = start_hosts(*[train_args(tmp_path, fields)] * 2)
    while not ((rows := tmp_path / "metrics.jsonl").exists() and rows.stat().st_size):
        assert processes[0].poll() is None, finish(processes)
        time.sleep(0.05)
    processes[1].send_signal(signal.SIGTERM)
    assert [status for *_, status in finish(processes)] == [143, 143]
    step = gatework.load(tmp_path).step
    assert train(tmp_path, {"train.steps": step + 2, "mesh.expert": 4})["step"] == step + 2
    assert [row["step"] for row in metric_rows(tmp_path)] == list(range(1, step + 3))


@pytest.mark.slow
def test_hosts_whose_ids_are_swapped_train_resume_evaluate_and_fine_tune(tmp_path):
    command = [sys.executable, ROOT / "tests" / "scale" / "swapped_host.py", free_address()]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "TQDM_DISABLE": "1"}
    processes = [subprocess.Popen([*command, str(i), tmp_path], env=env, **options) for i in (0, 1)]
    for _, stderr, status in finish(processes, timeout=1500):
        assert status == 0, stderr
    lives, of_the_other = (json.loads((tmp_path / f"{i}.json").read_text()) for i in (0, 1))
    assert lives == of_the_other and len(lives) == 4
    for name, life in lives.items():
        assert [row["step"] for row in metric_rows(tmp_path / name)] == [1, 2, 3, 4]
        assert not (tmp_path / name / "damaged").exists()
        assert life["evaluated"]["loss"] == pytest.approx(life["resumed"]["loss"], rel=1e-5)
        # At so low a rate, the fine-tuned model is still its source's best one.
        best, tuned = (gatework.load(tmp_path / run).params for run in (name, f"{name}-tuned"))
        assert_trees_close(tuned, best, 1e-6)


def test_hosts_with_different_data_all_say_so(images, tmp_path):
    changed = shutil.copytree(images, tmp_path / "changed")
    shutil.copy(changed / "red" / "001.png", changed / "red" / "000.png")
    commands = [train_args(tmp_path / "run", {"data.path": path}) for path in (images, changed)]
    for _, stderr, status in finish(start_hosts(*commands)):
        assert status == 2 and "The data's fingerprint is" in stderr, stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"TPU_WORKER_HOSTNAMES": "a,b"},
    ],
    ids=str,
)
def test_one_of_several_tasks_needs_distributed(train, tmp_path, monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert "Add --distributed" in train(tmp_path / "run", status=2)


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_NUM_TASKS": "1"}], ids=["script", "srun"])
def test_a_single_process_in_a_job_of_several_tasks_runs(train, tmp_path, monkeypatch, step):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", **step}.items():
        monkeypatch.setenv(name, value)
    assert train(tmp_path / "run", {"mesh.expert": 4})["step"] == 20


@pytest.mark.parametrize(("expert", "slices_in_a_row"), [(1, 1), (4, 1), (8, 2)])
def test_experts_stay_in_a_slice_if_they_can(expert, slices_in_a_row, caplog):
    devices = [
        types.SimpleNamespace(id=i, slice_index=i % 4, platform="gpu", device_kind="any")
        for i in range(16)
    ]
    grid = meshes.arrange(devices, (16 // expert, expert))
    assert sorted(device.id for device in grid.flat) == list(range(16))
    assert {len({device.slice_index for device in row}) for row in grid} == {slices_in_a_row}
    assert ("slower network" in caplog.text) == (slices_in_a_row > 1)


def test_a_host_loads_its_own_rows_alone(trained, monkeypatch):

    data, share = task.open_data(gatework.load(trained).config, None), Share((1, 3), 4)
    wholes = data.train_batch(5), data.eval_batches("val", 4)[0]
    read, files = photos.read, []
    monkeypatch.setattr(photos, "read", lambda path: files.append(path) or read(path))
    own = data.shared_out(share)
    rows = np.r_[4:8, 12:16]
    for got, whole in zip((own.train_batch(5), own.eval_batches("val", 4)[0]), wholes, strict=True):
        assert_trees_close(got, type(got)(*(array[rows] for array in whole)), 0)
    assert len(files) == 8 + 4  # Of 12 validation images, only rows 4 to 7 are its own.
