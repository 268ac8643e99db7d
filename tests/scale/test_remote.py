"""A workdir and data in an object store."""

import json
import os
import subprocess
import sys
import threading

import fake_gcs
import pytest
from etils import epath
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from helpers import assert_trees_close, metric_rows, run_command, start_command, train_args

from gatework.data import listing
from vmoe_jax.data.dataset import open_dataset

OPEN_IMAGES = """
from gatework import config as configs
from gatework import workdir
from vmoe_jax import task

config = configs.load("vmoe/images")
config.data.path = "gs://bucket/data"
config.train.batch_size = 16
workdir.absolute("gs://bucket/run")  # A workdir there turns gcsfs's cache of listings off.
data = task.open_data(config, None)
"""


@pytest.fixture
def store():
    with fake_gcs.serving() as store:
        yield store


def run_python(store, code):
    """Runs in a process of its own, since gcsfs reads its environment only once."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | store.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def upload(store, folder):
    for file in folder.rglob("*.*"):
        store.put(f"data/{file.relative_to(folder)}", file.read_bytes())


def downloads(store):
    return sum("alt=media" in request for request in store.requests)


def test_a_run_trains_survives_damage_and_resumes(trained, images, tmp_path):
    with fake_gcs.serving() as store:
        upload(store, images)
        for marker in ("data/", "data/red/"):  # As a folder made in the console has.
            store.put(marker, b"")
        command = train_args("gs://bucket/run", {"data.path": "gs://bucket/data"})
        run_command(*command, env=store.env)
        store.put("run/checkpoints/20/params/manifest.ocdbt", b"damaged")
        store.put("run/checkpoints/15/params/half-written", b"")
        stdout, stderr = start_command(*command, env=store.env).communicate()

    assert "step 20 is damaged" in stderr and "Resuming from step 10" in stderr, stderr
    assert json.loads(stdout)["accuracy"] == 1
    assert not store.refused
    for name, (contents, _) in store.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (tmp_path / name).write_bytes(contents)
    run = tmp_path / "run"
    assert_trees_close(metric_rows(run), metric_rows(trained), 1e-4)
    assert sorted(step.name for step in (run / "checkpoints").iterdir()) == ["10", "20"]
    assert next(run.glob("damaged/20.*/params/manifest.ocdbt")).read_bytes() == b"damaged"
    assert len(list(run.glob("tensorboard/events*"))) == 2
    assert not list(run.glob("locks/*.claim"))


def test_a_thousand_images_cost_about_a_thousand_requests(store, images, tmp_path):
    picture = (images / "red" / "000.png").read_bytes()
    for number in range(1000):
        file = tmp_path / f"class {number % 100}" / f"[{number}] #?é.png"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(picture + b"%d" % number)
    upload(store, tmp_path)
    store.put("data/class 0/", b"")  # With this marker, the listing takes a second page.
    store.put("data-old/class 0/other.png", picture)

    fingerprint = run_python(store, OPEN_IMAGES + "print(data.record.fingerprint)")
    assert fingerprint == open_dataset(str(tmp_path), "", {}, None).fingerprint
    assert downloads(store) == 1000
    assert len(store.requests) <= 1010


def test_a_resume_downloads_only_its_batches_and_many_images_at_once(store, images):
    upload(store, images)
    together = threading.Barrier(4, timeout=60)  # Downloads in turn would break it.
    waiting = iter([False] * 60 + [True] * (16 + 4))

    def before_answer(query):
        if query.get("alt") == "media" and next(waiting, False):
            together.wait()

    store.before_answer = before_answer
    resume = """
data = task.reopen_data(config, data.record)
print(data.train_batch(7).mask.sum(), data.eval_batches("val", 1)[0].mask.sum())
"""
    assert run_python(store, OPEN_IMAGES + resume) == "16 6"
    assert downloads(store) == 60 + 16 + 6
    assert not together.broken


def test_a_folder_of_texts_costs_one_request_for_each(store):
    for number in range(200):
        store.put(f"data/{'ab'[number % 2]}/{number}.txt", b"text %d" % number)
    code = """
from etils import epath
from skim.data import files, source
columns = source.Columns(("text",), "label", "utf-8")
examples = files.read_labelled(epath.Path("gs://bucket/data"), columns)["train"]
print(len(examples), examples[-1].text, examples[-1].label)
"""
    assert run_python(store, code) == "200 text 99 b"
    assert len(store.requests) <= 210


def test_images_in_a_bucket_are_packed_with_one_download_each(store, images, tmp_path):
    upload(store, images)
    result = run_command("convert", "gs://bucket/data", "--tfds-dir", tmp_path, env=store.env)
    assert result == {"path": "tfds:data", "examples": {"train": 54, "validation": 6}}
    assert downloads(store) == 60


def test_another_kind_of_store_is_listed_through_fsspec(monkeypatch):
    class Store(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("s3://"))

    monkeypatch.setattr(Store, "store", {})
    Store().pipe({"s3://bucket/data/b/1.png": b"one", "s3://bucket/data/a/c/2.png": b"22"})
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda url: Store())
    files = listing.list_folder(epath.Path("s3://bucket/data")).walk()
    assert [(file.path, file.size) for file in files] == [
        ("s3://bucket/data/a/c/2.png", 2),
        ("s3://bucket/data/b/1.png", 3),
    ]
