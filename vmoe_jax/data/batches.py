"""Batches of images for the training loop."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import grain
import jax
import numpy as np

from gatework import storage
from gatework.task import DataRecord, Share
from vmoe_jax.data import photos
from vmoe_jax.data.source import Example
from vmoe_jax.data.transforms import Augmentation, Framing


class Batch(NamedTuple):
    """uint8 `images [B, size, size, channels]`, `labels [B]`, and `mask [B]`: False for padding."""

    images: np.ndarray
    labels: np.ndarray
    mask: np.ndarray


def collate(
    load: Callable[[int], tuple[np.ndarray, int]], count: int, like: Batch, remote: bool
) -> Batch:
    """Fills `count` rows with the pixels and label from `load(row)`, and pads them to `like`."""
    batch = Batch._make(np.zeros(array.shape, array.dtype) for array in like)

    def fill(row: int) -> None:
        # Each image goes straight into its row, so that the next one can reuse its memory.
        batch.images[row], batch.labels[row] = load(row)

    storage.map_reads(fill, range(count), remote)
    batch.mask[:count] = True
    return batch


def shapes(rows: int, framing: Framing) -> Batch:
    """The shapes and dtypes of a batch."""
    pixels = (rows, framing.size, framing.size, framing.channels)
    arrays = (pixels, np.uint8), ((rows,), np.int32), ((rows,), np.bool_)
    return Batch._make(jax.ShapeDtypeStruct(*array) for array in arrays)


def framed_batches(
    examples: grain.MapDataset[Example], framing: Framing, rows: int, group: int, share: Share
) -> grain.MapDataset[Batch]:
    """A `share` of all `examples` in order, without augmentation, in batches of about `rows`.

    Batches hold whole routing groups of `group` images, so an image has the same neighbours for
    any batch size and number of devices. Few examples make smaller batches, of few sizes.
    """
    rows = batch_rows(len(examples), rows, group, share.devices)
    own = share.rows(rows).tolist()

    def batch(start: int) -> Batch:
        chosen = [examples[start + row] for row in own if start + row < len(examples)]
        remote = any(photos.is_remote(photo) for photo, _ in chosen)

        def load(row: int) -> tuple[np.ndarray, int]:
            photo, label = chosen[row]
            return framing(photo), label

        return collate(load, len(chosen), shapes(len(own), framing), remote)

    return grain.MapDataset.source(range(0, len(examples), rows)).map(batch)


def batch_rows(count: int, most: int, group: int, devices: int) -> int:
    """The largest of a few sizes that adds little padding to `count` examples. Each is compiled.

    >>> [batch_rows(count, 256, 8, 1) for count in (1, 3, 5, 20, 30, 130, 250, 1000)]
    [1, 4, 8, 8, 32, 32, 256, 256]
    """
    whole = math.lcm(group, devices)
    largest = whole * math.ceil(most / whole)
    sizes = {min(size, largest) for size in (devices, 4 * devices, whole, 4 * whole, largest)}
    possible = sorted(size for size in sizes if size >= count or size % whole == 0)
    return max((size for size in possible if -count % size <= count / 3), default=possible[0])


@dataclasses.dataclass(frozen=True)
class ImageBatches:
    """The `gatework.task.Data` of image classification.

    Attributes:
        eval_group: images that compete for expert slots in evaluation.
        remote: whether the examples are downloaded, which is done many at a time.
        share: the rows of each batch to load; None for all.
    """

    splits: Mapping[str, grain.MapDataset[Example]]
    record: DataRecord
    augmentation: Augmentation
    seed: int
    batch_size: int
    eval_batch_size: int
    eval_group: int
    remote: bool
    share: Share | None = None

    def shared_out(self, share: Share) -> "ImageBatches":
        return dataclasses.replace(self, share=share)

    def batch_shapes(self) -> Batch:
        return shapes(self.batch_size, self.augmentation.framing)

    def train_batch(self, index: int) -> Batch:
        rows = index * self.batch_size + (self.share or everything(1)).rows(self.batch_size)
        like = shapes(len(rows), self.augmentation.framing)
        return collate(lambda row: self._stream[int(rows[row])], len(rows), like, self.remote)

    def eval_batches(self, split: str, devices: int) -> grain.MapDataset[Batch]:
        options = self.eval_batch_size, self.eval_group, self.share or everything(devices)
        return framed_batches(self.splits[split], self.augmentation.framing, *options)

    def inputs(self, split: str) -> grain.MapDataset:
        return self.splits[split].map(lambda example: example[0])

    @functools.cached_property
    def _stream(self) -> grain.MapDataset[tuple[np.ndarray, int]]:
        # Each epoch is a new permutation, and a batch may span two of them.
        stream, augment = self.splits["train"].seed(self.seed).shuffle().repeat(), self.augmentation
        return stream.random_map(lambda example, rng: (augment(example[0], rng), example[1]))


def everything(devices: int) -> Share:
    """The share of a host that has all the devices."""
    return Share(tuple(range(devices)), devices)
