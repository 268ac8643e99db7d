"""Reads a text classification dataset that TFDS has prepared as array_record files."""

from typing import Any

import tensorflow_datasets as tfds

from gatework.data import prepared, sources
from skim.data.source import HINT, Columns, Example, Splits


def read_tfds(name: str, data_dir: str, columns: Columns) -> Splits:
    """Reads all of `tfds:name` into memory."""
    builder = prepared.tfds_builder(name, data_dir)
    features = builder.info.features
    if absent := [key for key in (*columns.texts, columns.label) if key not in features]:
        raise ValueError(
            f"{sources.TFDS}{name} has no feature {absent[0]!r}; its features are: "
            f"{', '.join(features)}. {HINT}"
        )

    def text(value: Any) -> str:
        return value.decode() if isinstance(value, bytes) else str(value)

    def label(value: Any) -> str:
        if not isinstance(features[columns.label], tfds.features.ClassLabel):
            return text(value)
        return features[columns.label].int2str(value) if value >= 0 else ""

    return {
        ours: [
            Example(
                columns.text_of({key: text(record[key]) for key in columns.texts}),
                label(record[columns.label]),
                f"{split} record {index}",
            )
            for index, record in enumerate(prepared.tfds_examples(builder, split))
        ]
        for ours, split in prepared.tfds_splits(builder).items()
    }
