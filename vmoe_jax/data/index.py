"""What a workdir keeps of its images, so that a later command need not read them all again."""

import dataclasses
import json
import logging
import zlib

import numpy as np

log = logging.getLogger("gatework.vmoe")


@dataclasses.dataclass(frozen=True)
class Index:
    """The contents of a workdir's `data_index.json`.

    Attributes:
        fingerprint: that of the data which it describes.
        listing: for a folder, a hash of the name, size and time of every file.
        sizes: for each split of a folder, a hash of the sizes of its files.
        shares: the shares of the training examples that were to be held out, by split.
        held_out: for each split that was made, the positions of its examples in the training data.
    """

    fingerprint: str
    listing: str
    sizes: dict[str, str]
    shares: dict[str, float]
    held_out: dict[str, list[int]]

    def encode(self) -> bytes:
        """Returns the file's contents, which end with a checksum of the other fields."""
        fields = vars(self)
        return json.dumps(fields | {"checksum": _checksum(fields)}).encode() + b"\n"

    @classmethod
    def decode(cls, contents: bytes, fingerprint: str) -> "Index | None":
        """Returns the index in `contents`, if that is sound and is for data of this fingerprint."""
        if not contents:
            return None
        try:
            fields = dict(json.loads(contents))
            is_sound = fields.pop("checksum") == _checksum(fields)
            index = cls(**fields)
        except (ValueError, KeyError, TypeError):
            is_sound = False
        if not is_sound:
            log.warning("The workdir's data_index.json is damaged, so the data is read again.")
            return None
        return index if index.fingerprint == fingerprint else None

    def splits(self, shares: dict[str, float], count: int) -> dict[str, np.ndarray] | None:
        """Returns what `make_splits` gave for `count` examples, unless it had other `shares`."""
        if shares != self.shares:
            return None
        if not self.held_out:
            return {}
        splits = {name: np.array(positions) for name, positions in self.held_out.items()}
        train = np.delete(np.arange(count), np.concatenate(list(splits.values())))
        return {"train": train, **splits}


def _checksum(fields: dict[str, object]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
