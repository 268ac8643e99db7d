"""Few open files, few cores, and a parent that is killed."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest
from helpers import train_args, write_classes

from gatework import limits, prefetch
from gatework.data import conversion, prepared

UNDER_A_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))
{code}
"""


def run_with_open_files(soft, hard, code, *args):
    program = UNDER_A_LIMIT.format(soft=soft, hard=hard, code=code)
    done = subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    """Prepares tfds:colours, with one image in each of 1,026 shards."""
    images = write_classes(tmp_path_factory.mktemp("colours"), per_class=342)
    tfds_dir = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "_SHARD_BYTES", 1)
        conversion.convert_folder(images, tfds_dir, "colours", val_fraction=0)
    assert len(list(tfds_dir.rglob("*.array_record-*"))) == 1026
    return tfds_dir


def test_more_shards_than_open_files_train(many_shards, tmp_path):
    # Holding a split out reads every shard in the parent, and 1,280 rows do in the worker.
    data = {"data.path": "tfds:colours", "data.tfds_dir": many_shards, "data.val_fraction": 0.01}
    args = train_args(tmp_path, data | {"train.batch_size": 64, "train.workers": 1})
    code = "from gatework import cli; sys.exit(cli.main())"
    result = run_with_open_files(1024, 1024, code, *args)
    assert (result["step"], result["accuracy"]) == (20, 1)


def test_a_missing_shard_is_named(many_shards):
    examples = prepared.tfds_examples(prepared.tfds_builder("colours", str(many_shards)), "train")
    (shard,) = many_shards.rglob("*-00007-of-*")
    hidden = shard.rename(shard.with_name("hidden"))
    try:
        with pytest.raises(ValueError, match=re.escape(f"Cannot read the shard {shard}")):
            examples[7]
    finally:
        hidden.rename(shard)


def test_the_soft_limit_is_raised_only_as_far_as_needed():
    code = """
from gatework.limits import allow_open_files
soft = lambda: resource.getrlimit(resource.RLIMIT_NOFILE)[0]
print([[allow_open_files(wanted), soft()] for wanted in (100, 300, 900)])
"""
    assert run_with_open_files(200, 500, code) == [[100, 200], [300, 300], [500, 500]]


def test_workers_are_limited_by_cores_and_open_files(monkeypatch, caplog):
    monkeypatch.setattr(limits, "cores", lambda: 100)
    monkeypatch.setattr(limits, "allow_open_files", lambda wanted: wanted)
    assert prefetch._affordable(128) == 100
    assert not caplog.text
    monkeypatch.setattr(limits, "allow_open_files", lambda wanted: min(wanted, 1024))
    assert prefetch._affordable(128) == 25
    assert "Using 25 of 100 workers" in caplog.text


def test_cores_are_those_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {2, 3, 9}, raising=False)
    assert limits.cores() == 3
    monkeypatch.delattr(os, "sched_getaffinity")
    assert limits.cores() == 64


def test_workers_end_when_their_parent_is_killed():
    code = """
import sys
import numpy as np
from gatework import mesh, prefetch

class Data:
    def shared_out(self, share): return self
    def batch_shapes(self): return np.zeros(8)
    def train_batch(self, index): return np.full(8, index)

batches = prefetch.training_batches(Data(), range(10**6), mesh.for_training(1), workers=2)
print(next(batches)[0], next(batches)[0], flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        assert parent.stdout.readline() == b"0 1\n"
        children = psutil.Process(parent.pid).children()
        parent.kill()
        try:
            # The children share the parent's output, which therefore ends when the last one does.
            assert parent.communicate(timeout=60)[0] == b""
        except subprocess.TimeoutExpired:
            for child in psutil.wait_procs(children, timeout=0)[1]:
                child.kill()
            raise
    assert len(children) >= 2  # The workers, and Python's tracker of shared memory.
