"""Turns a folder into a TFDS dataset in the array_record format, without TensorFlow."""

import logging
import math
import os
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from tqdm import tqdm

from gatework import limits, storage
from gatework.classification import match_classes
from gatework.data import images, sources, splitting
from gatework.data.folders import Folders, Labelled
from gatework.data.listing import File, list_folder
from gatework.data.shards import open_shard, shard_name, write_shard
from gatework.data.tfrecords import INFO, convert_tfrecords
from gatework.task import Metrics
from gatework.workdir import PathLike, absolute

log = logging.getLogger(__name__)

_VERSION = "1.0.0"
_SHARD_BYTES = 2**28
_FILES_AT_ONCE = 512
_VAL_FRACTION = 0.1
_MOST_VAL_IMAGES = 50_000  # ImageNet's validation split has this many.
_TFDS_SPLITS = {"train": "train", "val": "validation", "test": "test"}


class _Shard(NamedTuple):
    """A shard that has been written, and the positions of its files in their split's listing."""

    path: epath.Path
    positions: np.ndarray


def convert_folder(
    source: PathLike, tfds_dir: PathLike, name: str | None, val_fraction: float | None
) -> Metrics:
    """Converts a folder of images, or a dataset that TFDS prepared as TFRecord.

    Args:
        source: the folder, which may be in a bucket.
        tfds_dir: the local folder in which to put the dataset.
        name: for images, the dataset's name. By default it is made from the folder's.
        val_fraction: for images without a validation split, the share of each class to hold out.
            By default it is a tenth, or less if that would be over 50,000 images.

    Returns:
        The value for `data.path` as "path", and the number of "examples" in each split.
    """
    root = sources.existing(str(absolute(source)))
    if not root.is_dir():
        raise ValueError(f"{root} is a file; give a folder, and unpack an archive first.")
    if not (root / INFO).exists():
        return _convert_images(root, absolute(tfds_dir), name or _name_for(root), val_fraction)
    if name is not None or val_fraction is not None:
        raise ValueError(
            f"{root} is a TFDS dataset, which keeps its name and its splits; leave out --name and "
            "--val-fraction."
        )
    return convert_tfrecords(root, tfds_dir)


def _name_for(root: epath.Path) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", root.name.lower()).strip("_")
    return name if name[:1].isalpha() else f"images_{name}".rstrip("_")


def _convert_images(
    root: epath.Path, tfds_dir: epath.Path, name: str, val_fraction: float | None
) -> Metrics:
    target = tfds_dir / name / _VERSION
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"--name is {name!r}; use a letter, then letters, digits or underscores.")
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise ValueError(f"--val-fraction is {val_fraction}; use a number from 0 to below 1.")
    if storage.is_remote(target):
        raise ValueError(f"--tfds-dir is {tfds_dir}; give a local folder, and upload that later.")
    if target.is_relative_to(root):
        raise ValueError(f"{target} would lie among the images; give another --tfds-dir or --name.")
    if target.exists():
        raise ValueError(f"{target} exists already; give another --tfds-dir or --name.")

    splits = _read_splits(root)
    if "val" in splits and val_fraction:
        raise ValueError(f"{root} has a validation split of its own; leave out --val-fraction.")
    if val_fraction is None:
        val_fraction = min(_VAL_FRACTION, _MOST_VAL_IMAGES / len(splits["train"].files))

    # The dataset gets its name only once it is whole.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        counts = _Packer(root, splits, partial).pack(name, val_fraction)
        partial.rename(target)
    finally:
        partial.rmtree(missing_ok=True)
    return {"path": sources.TFDS + name, "examples": counts}


def _read_splits(root: epath.Path) -> dict[str, Labelled]:
    """Lists the images of each split, with labels that index the training split's classes."""
    folder = list_folder(root)
    kind = Folders("image", images.SUFFIXES)
    if not kind.any_in_subfolders(folder):
        raise ValueError(
            f"{root} has neither class folders of images nor a {INFO}; give a folder such as "
            "photos, with photos/cat/first.jpg, or ~/tensorflow_datasets/cifar10/3.0.2."
        )
    splits = kind.read(folder)
    classes = splitting.training_classes({name: s.classes for name, s in splits.items()}, str(root))
    for label in classes:
        # TFDS keeps the names as lines of UTF-8, and strips each.
        if label.strip().splitlines() != [label] or re.search("[\ud800-\udfff]", label):
            raise ValueError(
                f"TFDS cannot keep the class name {label!r} of {root}; rename its folder to plain "
                "text on one line, without spaces around it."
            )
    for name, split in splits.items():
        matches = match_classes(split.classes, classes, f"{root} ({name})")
        splits[name] = Labelled(split.files, [matches[label] for label in split.labels], classes)
    return splits


class _Packer:
    """Writes the images under `root` to `folder`, and reads each of them once."""

    def __init__(self, root: epath.Path, splits: dict[str, Labelled], folder: epath.Path) -> None:
        self._root = str(root)
        self._splits = splits
        self._folder = folder
        self._features = tfds.features.FeaturesDict(
            {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=splits["train"].classes),
                "file_name": tfds.features.Text(),
            }
        )
        self._digests = {name: np.empty(len(split.files), "S16") for name, split in splits.items()}
        self._damaged: dict[str, Exception] = {}

    def pack(self, name: str, val_fraction: float) -> dict[str, int]:
        """Writes the dataset `name`, and returns the number of examples in each split."""
        shards = {split: self._write_split(split) for split in self._splits}
        if self._damaged:
            paths = sorted(self._damaged)
            sentences = [str(self._damaged[paths[0]])]
            if len(paths) > 1:
                sentences.append(f"These cannot be used either: {sources.first_few(paths[1:])}.")
            raise ValueError(" ".join(sentences))

        survey = np.array(self._splits["train"].labels), self._digests["train"]
        made = splitting.make_splits(shards, {"val": val_fraction}, lambda: survey)
        if "val" in made:
            shards["train"], shards["val"] = self._hold_out(shards["train"], made["val"])

        infos = [self._name_shards(name, split, shards[split]) for split in shards]
        identity = tfds.core.DatasetIdentity(
            name, tfds.core.Version(_VERSION), data_dir=str(self._folder), module_name=""
        )
        info = tfds.core.DatasetInfo(
            builder=identity, features=self._features, supervised_keys=("image", "label")
        )
        info.set_file_format("array_record")
        info.set_splits(tfds.core.SplitDict(infos))
        info.write_to_directory(self._folder)
        return {split.name: split.num_examples for split in infos}

    def _write_split(self, split: str) -> list[_Shard]:
        files = self._splits[split].files
        order = np.random.default_rng(0).permutation(len(files))
        remote = storage.is_remote(self._root)
        with (
            ThreadPoolExecutor(storage.DOWNLOADS if remote else limits.cores()) as pool,
            tqdm(desc=split, total=len(files), unit="image") as bar,
        ):

            def records(positions: np.ndarray) -> Iterator[bytes]:
                for start in range(0, len(positions), _FILES_AT_ONCE):
                    some = positions[start : start + _FILES_AT_ONCE]
                    yield from pool.map(lambda position: self._record(split, position), some)
                    bar.update(len(some))

            return [self._write(part, records(part)) for part in _divide(order, files)]

    def _record(self, split: str, position: int) -> bytes:
        """Reads and checks one image. A damaged one is noted, so that all are reported at once."""
        path = self._splits[split].files[position].path
        try:
            contents = storage.read_file(path)
            with images.decoded(contents, path, min_side=1):
                self._digests[split][position] = splitting.content_digest(contents)
        except (ValueError, FileNotFoundError) as error:
            self._damaged[path] = error
            return b""
        example = {
            "image": contents,
            "label": self._splits[split].labels[position],
            "file_name": os.fsencode(path.removeprefix(self._root).lstrip("/")),
        }
        return self._features.serialize_example(example)

    def _hold_out(self, shards: list[_Shard], val: np.ndarray) -> tuple[list[_Shard], list[_Shard]]:
        """Moves the examples at the positions `val` out of `shards`, into shards of their own."""
        log.info("Holding out %d images for validation.", len(val))
        is_val = np.zeros(len(self._splits["train"].files), bool)
        is_val[val] = True

        def copy(origins: list[_Shard], wanted: np.ndarray) -> _Shard:
            def records() -> Iterator[bytes]:
                for shard in origins:
                    reader = open_shard(shard.path)
                    for row in np.flatnonzero(wanted[shard.positions]).tolist():
                        yield from reader.read([row])

            positions = np.concatenate([shard.positions for shard in origins])
            return self._write(positions[wanted[positions]], records())

        train_shards = []
        val_shards = []
        # This many shards together hold about one shard of validation images.
        group = max(len(is_val) // len(val), 1)
        for start in range(0, len(shards), group):
            some = shards[start : start + group]
            val_shards.append(copy(some, is_val))
            for shard in some:
                train_shards.append(copy([shard], ~is_val))
                shard.path.unlink()  # The disk never holds much more than the dataset.
        return train_shards, val_shards

    def _write(self, positions: np.ndarray, records: Iterator[bytes]) -> _Shard:
        path = self._folder / uuid.uuid4().hex
        write_shard(path, records)
        return _Shard(path, positions)

    def _name_shards(self, name: str, split: str, shards: list[_Shard]) -> tfds.core.SplitInfo:
        """Gives a split's shards the names under which TFDS finds them, and describes the split."""
        files = self._splits.get(split, self._splits["train"]).files  # Or it was held out of those.
        size = sum(files[position].size for shard in shards for position in shard.positions)
        split = _TFDS_SPLITS[split]
        for number, shard in enumerate(shards):
            file = shard_name(name, split, number, len(shards), "array_record")
            shard.path.rename(self._folder / file)
        return tfds.core.SplitInfo(split, [len(shard.positions) for shard in shards], size)


def _divide(order: np.ndarray, files: list[File]) -> list[np.ndarray]:
    """Cuts `order` into parts whose files fill about one shard each."""
    count = math.ceil(sum(file.size for file in files) / _SHARD_BYTES)
    return np.array_split(order, min(max(count, 1), len(order)))
