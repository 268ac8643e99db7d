"""`gatework convert` packs a folder of images into shards."""

import os
import re
import shutil

import pytest
from helpers import write_classes

from gatework.data import conversion, prepared
from vmoe_jax.data import photos
from vmoe_jax.data.dataset import open_dataset


@pytest.fixture
def root(images, tmp_path):
    return shutil.copytree(images, tmp_path / "My photos")


@pytest.fixture
def convert(command, tmp_path):
    def run(source, *flags, status=0):
        output = command("convert", source, "--tfds-dir", tmp_path / "tfds", *flags, status=status)
        return output if status else output[0]

    return run


def contents(path, tfds_dir="", **shares):
    """The bytes and the class of each example, by split."""
    data = open_dataset(str(path), str(tfds_dir), shares, None)

    def read(photo):
        return (photos.read(photo) if isinstance(photo, str) else photo).contents

    return {
        name: sorted((read(photo), data.classes[label]) for photo, label in split)
        for name, split in data.splits.items()
    }


@pytest.mark.parametrize("shard_bytes", [1, 9000, 2**28])
def test_the_shards_hold_the_splits_of_the_folder(
    convert, root, tmp_path, monkeypatch, shard_bytes
):
    monkeypatch.setattr(conversion, "_SHARD_BYTES", shard_bytes)
    result = convert(root, "--val-fraction=0.2")
    assert result == {"path": "tfds:my_photos", "examples": {"train": 48, "validation": 12}}
    assert contents(result["path"], tmp_path / "tfds") == contents(root, val=0.2)


def test_the_shards_are_shuffled_and_name_their_files(convert, root, tmp_path):
    (root / "red" / "000.png").rename(root / "red" / os.fsdecode(b"\xff.png"))
    convert(root, "--name=colours", "--val-fraction=0")
    source = prepared.tfds_builder("colours", str(tmp_path / "tfds")).as_data_source("train")
    names = [os.fsdecode(example["file_name"]) for example in source]  # TFDS reads it too.
    assert sorted(names) == sorted(str(file.relative_to(root)) for file in root.rglob("*.png"))
    assert {name.partition("/")[0] for name in names[:15]} == {"blue", "green", "red"}


def test_packing_twice_gives_the_same_data(convert, root, tmp_path):
    paths = [convert(root, f"--name={name}")["path"] for name in ("first", "second")]
    found = {open_dataset(path, str(tmp_path / "tfds"), {}, None).fingerprint for path in paths}
    assert len(found) == 1


def test_packed_images_train(convert, train, root, tmp_path):
    data = {"data.path": convert(root)["path"], "data.tfds_dir": tmp_path / "tfds"}
    result = train(tmp_path / "run", data)
    assert (result["accuracy"], result["examples"]) == (1, 6)


def test_the_default_validation_split_has_a_ceiling(convert, root, monkeypatch):
    monkeypatch.setattr(conversion, "_MOST_VAL_IMAGES", 3)
    assert convert(root)["examples"] == {"train": 57, "validation": 3}


def test_split_folders_are_kept_and_their_classes_matched(convert, tmp_path):
    root = tmp_path / "2024"
    write_classes(root / "Train", 4)
    write_classes(root / "valid", 2, seed=1, colours=["red"])
    write_classes(root / "test", 3, seed=2, colours=["green", "red"])
    assert "validation split of its own" in convert(root, "--val-fraction=0.1", status=2)
    assert convert(root)["path"] == "tfds:images_2024"
    assert contents("tfds:images_2024", tmp_path / "tfds") == contents(root)


def test_all_damaged_images_are_named_and_nothing_is_left(convert, root, tmp_path):
    (root / "blue" / "003.png").write_text("no image")
    (root / "green" / "gone.jpg").symlink_to("nowhere")
    (root / "red" / "007.png").write_bytes((root / "red" / "007.png").read_bytes()[:100])
    message = convert(root, status=2)
    assert re.search(r"Cannot decode .*blue/003\.png.*green/gone\.jpg.*red/007\.png", message)
    assert not list(tmp_path.glob("tfds/*/*"))


def test_a_killed_conversion_leaves_no_dataset(convert, root, tmp_path, monkeypatch):
    pack = conversion._Packer.pack

    def pack_and_keep_a_copy(*args):
        counts = pack(*args)
        shutil.copytree(tmp_path / "tfds", tmp_path / "killed")
        return counts

    monkeypatch.setattr(conversion._Packer, "pack", pack_and_keep_a_copy)
    monkeypatch.setattr(prepared.importlib.util, "find_spec", lambda name: None)
    convert(root)
    assert list((tmp_path / "killed").rglob("dataset_info.json"))
    with pytest.raises(ValueError, match="is not prepared"):
        prepared.tfds_builder("my_photos", str(tmp_path / "killed"))


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (shutil.rmtree, [], "does not exist"),
        (lambda root: [shutil.rmtree(f) for f in root.iterdir()], [], "neither class folders"),
        (lambda root: [shutil.rmtree(f) for f in root.glob("*e?")], [], "single class 'blue'"),
        (lambda root: (root / "red").rename(root / "red "), [], "class name 'red '"),
        (lambda root: (root / "dataset_info.json").touch(), ["--name=a"], "keeps its name"),
        (lambda root: (root.parent / "tfds/a/1.0.0").mkdir(parents=True), ["--name=a"], "exists"),
        (os.stat, ["--name=../a"], "use a letter"),
        (os.stat, ["--val-fraction=1"], "from 0 to below 1"),
    ],
)
def test_a_mistake_is_explained(convert, root, change, flags, message):
    change(root)
    assert message in convert(root, *flags, status=2)


def test_the_dataset_is_not_put_among_the_images(command, root):
    assert "among the images" in command("convert", root, "--tfds-dir", root, status=2)
