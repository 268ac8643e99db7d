"""Worker processes, large folders, and datasets that come as TFRecord."""

import io
import json
import re
import shutil

import jax
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordReader
from helpers import assert_trees_identical, noisy_image, prepare_tfds
from PIL import Image
from tensorboardX.record_writer import RecordWriter

import gatework
from gatework import mesh as meshes
from gatework.prefetch import training_batches
from vmoe_jax import task
from vmoe_jax.data import dataset, fingerprints, photos


def test_worker_processes_give_the_batches_of_threads(trained):
    data, mesh = task.open_data(gatework.load(trained).config, None), meshes.for_training(2)
    threads, processes = (list(training_batches(data, range(3, 8), mesh, n)) for n in (0, 2))
    assert_trees_identical(processes, threads)
    assert processes[0].images.sharding == threads[0].images.sharding
    assert_trees_identical(jax.device_get(threads[0]), data.train_batch(3))


def test_loading_batches_does_not_spell_out_the_data():
    class Data:
        def train_batch(self, index):
            return np.full(8, index)

        def __repr__(self):
            raise AssertionError("For a large dataset, this takes seconds.")

    batches = training_batches(Data(), range(2), meshes.for_training(1), 0)
    assert [batch.tolist() for batch in batches] == [[0] * 8, [1] * 8]


def test_a_large_folder_is_listed_and_not_read(images, tmp_path, monkeypatch):
    def fingerprint(known=None):
        return dataset.open_dataset(str(root), "", {}, known).fingerprint

    root = shutil.copytree(images, tmp_path / "data")
    in_full = fingerprint()
    read, files = photos.read, []
    monkeypatch.setattr(photos, "read", lambda path: files.append(path) or read(path))
    monkeypatch.setattr(dataset, "_FILES_READ_AT_START", 59)
    monkeypatch.setattr(fingerprints, "_FILES_SAMPLED", 6)
    listed = fingerprint()
    assert len(files) == 6
    assert fingerprint(dataset.Known(["blue", "green", "red"], in_full)) == in_full

    root = root.rename(tmp_path / "moved")
    assert fingerprint() == listed
    (root / "red" / "001.png").rename(root / "green" / "001b.png")
    assert fingerprint() != listed


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    def row(number):
        pixels = noisy_image(("blue", "red")[number % 2], np.random.default_rng(number))
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return {"image": file.getvalue(), "label": number % 2}

    def features(tfds):
        return {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["b", "r"])}

    splits = {"train": list(map(row, range(9))), "test": list(map(row, range(9, 13)))}
    prepare_tfds(root := tmp_path_factory.mktemp("tfds"), "swatches", features, splits)
    return root


@pytest.fixture
def as_tfrecord(prepared, tmp_path):
    """The same records, framed by TensorBoard's writer, whose files are TFRecord."""
    folder = shutil.copytree(prepared, tmp_path / "old") / "swatches" / "1.0.0"
    for file in list(folder.glob("*.array_record-*")):
        writer = RecordWriter(str(file).replace(".array_record-", ".tfrecord-"))
        for record in ArrayRecordReader(str(file)).read_all():
            writer.write(record)
        writer.close()
        file.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    return folder


def test_a_converted_dataset_has_the_same_examples(command, prepared, as_tfrecord, tmp_path):
    def examples(root):
        splits = dataset.open_dataset("tfds:swatches", str(root), {}, None).splits
        return {name: [split[i] for i in range(len(split))] for name, split in splits.items()}

    with pytest.raises(ValueError, match="gatework convert"):
        examples(tmp_path / "old")
    (result,) = command("convert", as_tfrecord, "--tfds-dir", tmp_path / "new")
    assert result == {"path": "tfds:swatches", "examples": {"train": 9, "test": 4}}
    assert examples(tmp_path / "new") == examples(prepared)
    for taken in ("new", "old"):
        message = command("convert", as_tfrecord, "--tfds-dir", tmp_path / taken, status=2)
        assert "holds a dataset" in message


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*-test.tfrecord*", lambda data: data[:-9], "damaged or cut short"),
        ("*-test.tfrecord*", lambda data: data.replace(b"PNG", b"JPG"), "damaged or cut short"),
        ("*-test.tfrecord*", lambda data: b"", "has 0 of 4 records"),
        ("dataset_info.json", lambda data: data.replace(b'"swatches"', b'"../x"'), "is a path"),
        ("dataset_info.json", lambda data: data[:9], "has no dataset_info.json"),
    ],
)
def test_a_damaged_dataset_is_not_converted(
    command, as_tfrecord, tmp_path, pattern, change, message
):
    (file,) = as_tfrecord.glob(pattern)
    file.write_bytes(change(file.read_bytes()))
    new = tmp_path / "new"
    assert re.search(message, command("convert", as_tfrecord, "--tfds-dir", new, status=2))
    assert not list(new.rglob("dataset_info.json"))
