"""What every reader of labelled images returns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gatework.data.folders import Folders
from gatework.data.images import SUFFIXES
from gatework.data.listing import File
from vmoe_jax.data.photos import Encoded

FOLDERS = Folders("image", SUFFIXES)

# An image, as a path, as bytes or as pixels; and an index into its split's classes.
Example = tuple[str | Encoded | np.ndarray, int]


class Split(NamedTuple):
    """Examples with random access, and the names of their labels."""

    examples: Sequence[Example]
    classes: Sequence[str]


class Source(NamedTuple):
    """A dataset as it was found.

    Attributes:
        splits: by the names "train", "val" and "test". Data that states no split is all "train".
        fingerprint: for data that can vouch for itself without being read in full.
        files: for a folder of images, what the listing says of each split's files.
    """

    splits: dict[str, Split]
    fingerprint: str | None = None
    files: dict[str, list[File]] | None = None
