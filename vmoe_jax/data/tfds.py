"""Reads an image classification dataset that TFDS has prepared as array_record files."""

import hashlib
from typing import Any

import grain
import tensorflow_datasets as tfds

from gatework.data import prepared, sources
from vmoe_jax.data.photos import Encoded
from vmoe_jax.data.source import Example, Source, Split

_RECORDS_FINGERPRINTED = 64


def read_tfds(name: str, data_dir: str) -> Source:
    """Opens `tfds:name`, reading only a sample of each split."""
    builder = prepared.tfds_builder(name, data_dir)
    image_key, label_key = _keys(name, builder.info)
    classes = builder.info.features[label_key].names

    def open_split(split: str) -> grain.MapDataset[Example]:
        # TFDS's own decoder returns CMYK and palette images as raw channels and indices.
        records = prepared.tfds_examples(builder, split, {image_key: tfds.decode.SkipDecoding()})

        def example(index: int, record: dict[str, Any]) -> Example:
            where = f"number {index} of {sources.TFDS}{name}, split {split}"
            return Encoded(record[image_key], where), int(record[label_key])

        return grain.MapDataset.source(records).map_with_index(example)

    splits, skipped, digest = {}, [], hashlib.sha256(repr(classes).encode())
    for split, info in sorted(builder.info.splits.items()):
        ours = sources.split_name(split)
        if ours is None or not info.num_examples:
            skipped.append(split)
            continue
        examples = open_split(split)
        stride = max(info.num_examples // _RECORDS_FINGERPRINTED, 1)
        sample = [examples[index] for index in range(0, info.num_examples, stride)]
        if all(label < 0 for _, label in sample):  # How TFDS marks a split without public labels.
            skipped.append(split)
            continue
        splits[ours] = Split(examples, classes)
        digest.update(f"{ours} {info.num_examples} {info.num_bytes}".encode())
        for image, label in sample:
            digest.update(b"%d %b" % (label, image.contents))
    sources.report_skipped("split(s) without labels, or not for train, val or test", skipped)
    return Source(splits, digest.hexdigest())


def _keys(name: str, info: Any) -> tuple[str, str]:
    """The features that hold the image and its class."""
    preferred = [*(info.supervised_keys or ()), "image", "label"]

    def find(kind: type) -> str:
        keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
        keys = keys if len(keys) == 1 else [key for key in preferred if key in keys]
        if not keys:
            raise ValueError(
                f"{sources.TFDS}{name} has the features {list(info.features)}; image "
                f"classification needs one {kind.__name__} among them."
            )
        return keys[0]

    return find(tfds.features.Image), find(tfds.features.ClassLabel)
