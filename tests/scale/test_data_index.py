"""A run keeps its split, so that a resume or an evaluation reads only what it uses."""

import json
import os
import shutil

import pytest
from helpers import REFERENCE

import gatework
from gatework import config as configs
from gatework import storage
from vmoe_jax.data import dataset, fingerprints
from vmoe_jax.data.dataset import Known, open_dataset

SHARES = {"val": 0.2, "test": 0.1}


@pytest.fixture
def reads(monkeypatch):
    """The image files that have been read."""
    files = []
    read_file = storage.read_file
    monkeypatch.setattr(storage, "read_file", lambda path: files.append(path) or read_file(path))
    return files


@pytest.fixture
def root(images, tmp_path):
    return shutil.copytree(images, tmp_path / "data")


@pytest.fixture(params=["read in full", "sampled"])
def either_size(request, monkeypatch):
    """The 60 images are just as many as a run reads at its start, or one more."""
    monkeypatch.setattr(dataset, "_FILES_READ_AT_START", 59 if request.param == "sampled" else 60)
    monkeypatch.setattr(fingerprints, "_FILES_SAMPLED", 6)


def reopen(root, earlier, shares=SHARES):
    known = Known(earlier.classes, earlier.fingerprint, earlier.data_index)
    return open_dataset(str(root), "", shares, known)


def file_names(data):
    return {
        name: [(os.path.basename(file), label) for file, label in split]
        for name, split in data.splits.items()
    }


def grow(file):
    file.write_bytes(file.read_bytes() + b"\0")


def test_a_resume_and_an_evaluation_read_only_what_they_use(
    train, command, tmp_path, reads, either_size
):
    train(tmp_path, {"train.steps": 2})
    reads.clear()
    assert train(tmp_path, {"train.steps": 3})["step"] == 3
    assert len(reads) == 16 + 12  # They are one batch and the validation split.
    reads.clear()
    (result,) = command("eval", "--workdir", tmp_path)
    assert len(reads) == len(set(reads)) == result["examples"] == 12


def test_moved_data_keeps_its_splits_unread(root, reads, either_size):
    first = open_dataset(str(root), "", SHARES, None)
    reads.clear()
    again = reopen(root.rename(root.with_name("moved")), first)
    assert file_names(again) == file_names(first)
    assert again.data_index == first.data_index
    assert not reads


def test_a_copy_with_new_times_is_checked_once(root, reads, either_size):
    first = open_dataset(str(root), "", SHARES, None)
    copy = shutil.copytree(root, root.with_name("copy"), copy_function=shutil.copyfile)
    reads.clear()
    second = reopen(copy, first)
    assert (second.fingerprint, file_names(second)) == (first.fingerprint, file_names(first))
    assert len(reads) == (6 if first.fingerprint.startswith("listing:") else 60)
    reads.clear()
    assert reopen(copy, second).fingerprint == first.fingerprint
    assert not reads


@pytest.mark.parametrize(
    "change",
    [grow, os.remove, lambda file: file.rename(file.parent.parent / "blue" / "new.png")],
    ids=["rewritten", "removed", "relabelled"],
)
def test_changed_data_is_noticed(root, change, either_size):
    first = open_dataset(str(root), "", SHARES, None)
    change(root / "red" / "003.png")  # It is not in the sample.
    assert reopen(root, first).fingerprint != first.fingerprint


def test_a_change_that_keeps_the_size_is_noticed(root):
    first = open_dataset(str(root), "", SHARES, None)
    file = root / "red" / "003.png"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert reopen(root, first).fingerprint != first.fingerprint


def test_a_file_that_was_never_checked_may_be_repaired(root, monkeypatch, caplog):
    monkeypatch.setattr(dataset, "_FILES_READ_AT_START", 59)
    monkeypatch.setattr(fingerprints, "_FILES_SAMPLED", 6)
    first = open_dataset(str(root), "", {}, None)
    grow(root / "red" / "003.png")
    assert reopen(root, first, {}).fingerprint == first.fingerprint
    assert "changed in size" in caplog.text


def test_other_shares_are_not_answered_from_the_index(root):
    first = open_dataset(str(root), "", SHARES, None)
    assert len(reopen(root, first, {"val": 0.5}).splits["val"]) == 30


@pytest.mark.parametrize(
    "damage",
    [
        lambda index: index[:-9],
        lambda index: b"[1]",
        lambda index: index.replace(b'"val": [', b'"val": [0, '),
    ],
    ids=["cut short", "other JSON", "edited"],
)
def test_a_damaged_index_is_made_again(root, damage, caplog):
    first = open_dataset(str(root), "", SHARES, None)
    again = reopen(root, first._replace(data_index=damage(first.data_index)))
    assert again.data_index == first.data_index
    assert "data_index.json is damaged" in caplog.text


def test_a_released_workdir_gains_an_index_and_keeps_its_split(tmp_path, reads):
    shutil.unpack_archive(REFERENCE / "workdir_format_1_images.zip", tmp_path / "images")
    workdir = shutil.copytree(REFERENCE / "workdir_format_1", tmp_path / "run")
    config = gatework.load(workdir).config
    steps = config.train.steps
    configs.override(config, {"data.path": tmp_path / "images", "train.steps": steps + 1})
    gatework.train(config, workdir)
    index = json.loads((workdir / "data_index.json").read_text())
    # Version 0.6.0 held these out.
    assert index["held_out"] == {"val": [0, 12, 13, 17, 26, 30, 38, 39, 45, 51, 52, 55]}

    reads.clear()
    assert gatework.evaluate(workdir)["examples"] == len(reads) == 12
