"""Prepares batches on background threads while the devices work."""

import os
from collections.abc import Callable, Generator

import grain
import jax
from jax.sharding import Mesh

from gatework.mesh import batch_sharding
from gatework.task import Batch

_MAX_THREADS = 16


def prefetch(
    make_batch: Callable[[int], Batch], indices: range, mesh: Mesh
) -> Generator[Batch, None, None]:
    """Yields `make_batch(i)` for each of `indices`, in order and already on the devices."""
    sharding = batch_sharding(mesh)
    batches = grain.MapDataset.source(indices).map(
        lambda i: jax.device_put(make_batch(i), sharding)
    )
    threads = min(os.cpu_count() or 1, _MAX_THREADS) if len(indices) > 1 else 0
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    iterator = iter(batches.to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()
