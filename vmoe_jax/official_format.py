"""Reads the checkpoint files of google-research/vmoe into NumPy arrays.

`PREFIX.index` is a msgpack tree whose leaves give each array's shape, and the boxes into which it
is cut. `PREFIX.data-NNNNN-of-NNNNN` map leaf numbers to boxes of data. Nothing in them is code.
"""

import itertools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import msgpack
import numpy as np
from etils import epath

_VERSION = "20220622"
_ARRAY, _SCALAR, _BOX, _LEAF = 1, 3, 6, 8  # msgpack extension codes

Box = tuple[tuple[int, int], ...]  # (start, stop) along each axis


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    boxes: list[Box]
    shards: list[int]


def read_arrays(prefix: str | os.PathLike[str]) -> dict[tuple[str, ...], np.ndarray]:
    """Every array of the checkpoint, by its path in the tree.

    Raises:
        ValueError: if a file is missing, damaged or of an unknown version.
    """
    prefix = os.fspath(prefix).removesuffix(".index")
    file = index_file = epath.Path(f"{prefix}.index")
    try:
        index = _unpack(file.read_bytes())
        _check_version(index)
        leaves = dict(_numbered_leaves(index["index"]))
        arrays = {path: np.empty(leaf.shape, leaf.dtype) for path, leaf in leaves.items()}
        for shard in sorted({shard for leaf in leaves.values() for shard in leaf.shards}):
            file = epath.Path(f"{prefix}.data-{shard:05d}-of-{index['shard_count']:05d}")
            contents = _unpack(file.read_bytes())
            for number, (path, leaf) in enumerate(leaves.items()):
                _fill(arrays[path], leaf, shard, contents.get(str(number), []))
    except FileNotFoundError:
        raise ValueError(
            f"{file} is missing. A checkpoint is {index_file.name} and all its .data-* files."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{file} is damaged, or is not part of an official V-MoE checkpoint: {error}"
        ) from error
    return arrays


def _check_version(index: dict[str, Any]) -> None:
    version = index.get("version")
    if version is None and "params" in index["index"] and len(index["index"]) > 1:
        raise ValueError("a train state without a version does not say which array is which")
    if version not in (None, _VERSION):
        raise ValueError(f"its version is {version!r}, not {_VERSION!r}")


def _numbered_leaves(
    node: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], _Leaf]]:
    """Leaves in the order of their numbers: depth first, with keys sorted as strings."""
    if isinstance(node, _Leaf):
        _check_tiling(node, "/".join(path))
        yield path, node
    elif node is not None:
        for key in sorted(node.keys()):
            yield from _numbered_leaves(node[key], (*path, key))


def _check_tiling(leaf: _Leaf, name: str) -> None:
    boxes = set(leaf.boxes)
    inside = all(
        0 <= start <= stop <= size
        for box in boxes
        for (start, stop), size in zip(box, leaf.shape, strict=True)
    )
    overlap = any(
        all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(one, other, strict=True))
        for one, other in itertools.combinations(boxes, 2)
    )
    volume = sum(math.prod(stop - start for start, stop in box) for box in boxes)
    if not inside or overlap or volume != math.prod(leaf.shape):
        raise ValueError(f"the pieces of {name} do not tile its shape {leaf.shape}")


def _fill(array: np.ndarray, leaf: _Leaf, shard: int, pieces: list[Any]) -> None:
    expected = {box for box, home in zip(leaf.boxes, leaf.shards, strict=True) if home == shard}
    if {box for _, box in pieces} != expected:
        raise ValueError(
            f"it does not hold the pieces that the index lists for a {leaf.shape} array"
        )
    for chunks, box in pieces:
        extents = [stop - start for start, stop in box]
        array[tuple(slice(*span) for span in box)] = np.concatenate(chunks).reshape(extents)


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_decode_extension)


def _decode_extension(code: int, payload: bytes) -> Any:
    if code in (_ARRAY, _SCALAR):
        shape, dtype, data = msgpack.unpackb(payload)
        return np.frombuffer(data, jnp.dtype(dtype)).reshape(shape)
    if code == _BOX:
        return tuple(tuple(msgpack.unpackb(axis)[:2]) for axis in msgpack.unpackb(payload))
    if code == _LEAF:
        description, boxes, shards = msgpack.unpackb(payload)
        shape, dtype, *_ = msgpack.unpackb(description)
        boxes = [_decode_extension(_BOX, box) for box in boxes]
        return _Leaf(tuple(shape), jnp.dtype(dtype), boxes, shards)
    raise ValueError(f"it holds an object of unknown type {code}")
