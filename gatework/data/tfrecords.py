"""Copies a dataset that TFDS prepared as TFRecord into array_record, without TensorFlow.

Both hold the same serialised examples; only array_record can reach one without reading the rest.
"""

import json
import pathlib
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
from etils import epath

from gatework import storage
from gatework.data.shards import shard_name, write_shard
from gatework.task import Metrics
from gatework.workdir import PathLike, absolute

INFO = "dataset_info.json"
_HEADER = struct.Struct("<QI")  # A record's length, and the checksum of that.


def convert_tfrecords(source: PathLike, tfds_dir: PathLike) -> Metrics:
    """Writes the dataset in the folder `source`, which has its dataset_info.json, to `tfds_dir`."""
    folder = absolute(source)
    try:
        info = json.loads((folder / INFO).read_bytes())
        name = pathlib.PurePosixPath(info["name"], info.get("configName", ""))
        target = absolute(tfds_dir) / name / info["version"]
        lengths = {s["name"]: list(map(int, s.get("shardLengths", []))) for s in info["splits"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} has no {INFO} that can be read ({error!r}); give the folder of one "
            "version of a prepared dataset, such as ~/tensorflow_datasets/cifar10/3.0.2."
        ) from error
    if name.is_absolute() or ".." in target.parts or absolute(tfds_dir) not in target.parents:
        raise ValueError(f"{folder / INFO} gives its dataset a name that is a path; mend it.")
    if info.get("fileFormat", "tfrecord") != "tfrecord":
        raise ValueError(f"{folder} is in the format {info['fileFormat']}, not in tfrecord.")
    if storage.is_remote(target) or (target / INFO).exists():
        raise ValueError(
            f"{target} is remote or holds a dataset; give --tfds-dir a new local folder."
        )

    def convert(split: str, shard: int) -> None:
        place = info["name"], split, shard, len(lengths[split])
        file = folder / shard_name(*place, "tfrecord")
        count = write_shard(target / shard_name(*place, "array_record"), _records(file))
        if count != lengths[split][shard]:
            raise ValueError(
                f"{file} has {count} of {lengths[split][shard]} records; fetch it again."
            )

    target.mkdir(parents=True, exist_ok=True)
    shards = [(split, shard) for split in lengths for shard in range(len(lengths[split]))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda place: convert(*place), shards))
    for file in folder.iterdir():  # The features, and the names of their classes.
        if file.suffix in (".json", ".txt") and file.name != INFO:
            (target / file.name).write_bytes(file.read_bytes())
    # This file comes last, since it is what makes the folder a dataset.
    storage.replace_file(target / INFO, json.dumps(info | {"fileFormat": "array_record"}).encode())
    return {"path": f"tfds:{name}", "examples": {split: sum(n) for split, n in lengths.items()}}


def _records(file: epath.Path) -> Iterator[bytes]:
    with storage.reading(file) as stream:
        while header := stream.read(_HEADER.size):
            length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
            record = stream.read(length) if checksum == _checksum(header[:8]) else None
            if record is None or stream.read(4) != struct.pack("<I", _checksum(record)):
                raise ValueError(f"{file} is damaged or cut short; fetch it again.")
            yield record


def _checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
