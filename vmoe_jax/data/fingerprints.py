"""Hashes image data, to tell whether it is the data that a run was trained on.

Workdirs hold these hashes, so the way in which each is worked out must not change.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from etils import epath

from gatework import limits, storage
from gatework.data import splitting
from vmoe_jax.data import photos
from vmoe_jax.data.source import Example, Source

FROM_SAMPLE = "listing:"  # The start of a fingerprint from `of_sample`.
_FILES_SAMPLED = 64
_SURVEY_CHUNK = 256
# Decoding a file this small is mostly Python, which two threads at once run slower than one.
_SMALL_BYTES = 4096


class Survey(NamedTuple):
    """The label of each example, and a hash of its contents."""

    labels: np.ndarray
    digests: np.ndarray


def survey(examples: Sequence[Example], *, decode: bool, remote: bool) -> Survey:
    """Reads every example once; with `decode`, so that a corrupt one fails now, not hours later."""
    found = Survey(np.empty(len(examples), "<i4"), np.empty(len(examples), "S16"))
    one_at_a_time = threading.Lock()

    def visit(index: int) -> photos.Encoded | None:
        """Fills in one example's row. Returns its file if that has yet to be decoded."""
        photo, found.labels[index] = examples[index]
        if isinstance(photo, np.ndarray):
            found.digests[index] = splitting.content_digest(photo.tobytes())
            return None
        file = photo if isinstance(photo, photos.Encoded) else photos.read(photo)
        found.digests[index] = splitting.content_digest(file.contents)
        if decode and len(file.contents) <= _SMALL_BYTES:
            return file
        if decode:
            photos.decode(file, channels=3, min_side=1)
        return None

    def visit_chunk(start: int) -> None:
        indices = range(start, min(start + _SURVEY_CHUNK, len(examples)))
        small = storage.map_reads(visit, indices, remote)
        with one_at_a_time:
            for file in filter(None, small):
                photos.decode(file, channels=3, min_side=1)

    with ThreadPoolExecutor(limits.cores()) as pool:
        list(pool.map(visit_chunk, range(0, len(examples), _SURVEY_CHUNK)))
    return found


def of_contents(source: Source, survey_split: Callable[[str], Survey]) -> str:
    """Hashes the label and the contents of every example."""
    digest = hashlib.sha256()
    for name, split in sorted(source.splits.items()):
        digest.update(repr((name, split.classes)).encode())
        digest.update(b"".join(array.tobytes() for array in survey_split(name)))
    return digest.hexdigest()


def of_sample(source: Source, path: str) -> str:
    """Hashes the names and classes of all the files in a folder, and the contents of a few."""
    digest = hashlib.sha256()
    root = str(epath.Path(path))
    for name, split in sorted(source.splits.items()):
        digest.update(repr((name, split.classes)).encode())
        files = [str(file) for file, _ in split.examples]
        stride = max(len(files) // _FILES_SAMPLED, 1)
        sample = storage.map_reads(photos.read, files[::stride], storage.is_remote(path))
        for index, file in enumerate(files):
            digest.update(os.fsencode(file.removeprefix(root)))
            digest.update(b"\0" if index % stride else sample[index // stride].contents)
    return FROM_SAMPLE + digest.hexdigest()


def of_listing(source: Source, path: str) -> tuple[str, dict[str, str]]:
    """Hashes what a folder's listing says, and reads no file.

    Returns:
        A hash of the name, size and version of every file; and for each split a hash of the sizes
        alone, which a copy of the folder keeps. Both are empty for data that is not such a folder.
    """
    if source.files is None:
        return "", {}
    digest = hashlib.sha256()
    root = str(epath.Path(path))
    sizes = {}
    for name, files in sorted(source.files.items()):
        for file in files:
            line = f"{name}\0{file.path.removeprefix(root)}\0{file.size}\0{file.version}\0"
            digest.update(os.fsencode(line))
        sizes[name] = hashlib.sha256(repr([file.size for file in files]).encode()).hexdigest()
    return digest.hexdigest(), sizes
