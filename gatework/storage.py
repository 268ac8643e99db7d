"""Reads and writes files on a disk or in an object store, which can neither append nor rename."""

import contextlib
import functools
import glob
import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from etils import epath
from etils.epath import backend

# A download mostly waits, so a process makes this many at once, whatever its number of cores.
DOWNLOADS = 32
_BUFFER_BYTES = 2**20

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a URL, such as gs://bucket/run."""
    return "://" in os.fspath(path)


def read_file(path: str) -> bytes:
    """Reads a whole file. In a bucket, this is one request."""
    if is_remote(path):  # Opening it would first ask for its size, and list the bucket too.
        return backend.fsspec_backend.fs(path).cat_file(path)
    with open(path, "rb") as file:  # For a small file, making an `epath.Path` takes longer.
        return file.read()


def map_reads(read: Callable[[Item], Result], items: Iterable[Item], remote: bool) -> list[Result]:
    """Calls `read` on each item: many at once if it reads `remote` files, and else in turn."""
    return list(_download_threads().map(read, items) if remote else map(read, items))


@functools.cache
def _download_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(DOWNLOADS, "gatework-download")


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[Any]:
    """Opens a file as a standard binary stream, which `path.open` does not always give."""
    with path.open("rb") as file:
        if isinstance(file, io.IOBase):
            yield file
        else:
            yield io.BufferedReader(_GFileStream(file), _BUFFER_BYTES)


class _GFileStream(io.RawIOBase):
    """Adapts TensorFlow's `GFile`, with which epath opens a URL if TensorFlow is installed."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        contents = self._file.read(len(buffer))
        buffer[: len(contents)] = contents
        return len(contents)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()


def stay_current(url: str) -> None:
    """Has every look at a bucket ask the store, which other hosts and TensorStore write too."""
    if url.startswith("gs://"):  # By default, gcsfs keeps each listing for good.
        listings = backend.fsspec_backend.fs(url).dircache
        listings.use_listings_cache = False
        listings.clear()


def make_folder(path: epath.Path) -> None:
    """Makes sure that files can be written in `path`. An object store needs no folders."""
    if not is_remote(path):
        path.mkdir(parents=True, exist_ok=True)


def replace_file(path: epath.Path, contents: bytes) -> None:
    """Writes `path` so that a crash leaves either the old contents or the new."""
    if is_remote(path):  # An object appears only once it is whole.
        path.write_bytes(contents)
        return
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # Several hosts may write at once.
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Streams a file into an object store."""
    with reading(source) as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer)


def children(folder: epath.Path) -> list[epath.Path]:
    """What `folder` holds. A bucket may list a marker of the folder itself too."""
    return [entry for entry in folder.iterdir() if entry != folder]


def matching(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """`folder.glob(pattern)`, sorted. That would take brackets in `folder` for a pattern too."""
    return sorted(epath.Path(glob.escape(str(folder))).glob(pattern))


def files_under(folder: epath.Path) -> list[epath.Path]:
    """The files at any depth in `folder`."""
    return [
        file
        for entry in children(folder)
        for file in (files_under(entry) if entry.is_dir() else [entry])
    ]


def move_folder(source: epath.Path, target: epath.Path) -> None:
    """Moves a folder so that a crash leaves each file in at least one of the two places."""
    if not is_remote(source):
        make_folder(target.parent)
        source.rename(target)
        return
    for file in files_under(source):
        copy_file(file, target / file.relative_to(source))
    source.rmtree()
