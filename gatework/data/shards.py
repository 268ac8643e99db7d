"""Reads and writes array_record shards, the files of a TFDS dataset."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from gatework import limits

# A split keeps at most this share of the process's open files. The rest is for the other splits,
# for worker processes and for checkpoints.
_SHARE_OF_OPEN_FILES = 1 / 8


class Examples:
    """The examples of one split of a TFDS dataset, with random access from any thread.

    TFDS's own data source never closes a shard, so it fails on a dataset with as many shards as
    a process may have open files. This one keeps only the most recently used shards open.
    """

    def __init__(self, info: Any, split: str, decoders: Mapping[str, Any] | None = None) -> None:
        """Takes the dataset's `DatasetInfo`, and `decoders` as `tfds.data_source` does."""
        self._features = info.features
        self._decoders = decoders
        self._files = [os.fspath(file) for file in info.splits[split].filepaths]
        self._starts = list(itertools.accumulate(info.splits[split].shard_lengths, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        shard = bisect.bisect_right(self._starts, index) - 1
        file = self._files[shard]
        try:
            (record,) = self._open(file).read([index - self._starts[shard]])
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"Cannot read the shard {file} ({error}); copy it again.") from error
        return self._features.deserialize_example_np(record, decoders=self._decoders)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        # A worker process opens the shards for itself.
        return {name: value for name, value in vars(self).items() if name != "_open"}

    @functools.cached_property
    def _open(self) -> Any:
        allowed = limits.allow_open_files(round(len(self._files) / _SHARE_OF_OPEN_FILES))
        # A reader that leaves the cache closes its file once no thread is using it.
        return functools.lru_cache(int(allowed * _SHARE_OF_OPEN_FILES))(open_shard)


def open_shard(file: str | os.PathLike[str]) -> ArrayRecordReader:
    """Opens a shard for random access. Raises RuntimeError if it is missing or damaged."""
    # The default buffers would read megabytes ahead of each record.
    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = ArrayRecordReader(os.fspath(file), options, file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # This raises the error that opening met.
    return reader


def write_shard(file: str | os.PathLike[str], records: Iterable[bytes]) -> int:
    """Writes `records` to a new shard, and returns their number."""
    count = 0
    try:
        # With one record to a group, reading one decompresses no other.
        writer = ArrayRecordWriter(os.fspath(file), "group_size:1")
        try:
            for record in records:
                writer.write(record)
                count += 1
        finally:
            writer.close()
    except RuntimeError as error:
        raise OSError(f"Cannot write {file} ({error}).") from error
    return count


def shard_name(dataset: str, split: str, shard: int, count: int, suffix: str) -> str:
    """Returns the name that TFDS gives to a shard.

    >>> shard_name("mnist", "train", 3, 8, "array_record")
    'mnist-train.array_record-00003-of-00008'
    """
    return f"{dataset}-{split}.{suffix}-{shard:05}-of-{count:05}"
