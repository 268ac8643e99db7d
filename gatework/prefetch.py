"""Prepares this host's rows of each batch in the background, while the devices work."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence

import grain
import jax
import numpy as np
from jax.sharding import Mesh

from gatework import limits
from gatework.mesh import batch_sharding
from gatework.task import Batch, Data, Share, Shareable

log = logging.getLogger(__name__)

_MAX_THREADS = 16  # Beyond this, they would wait for Python's lock.
# For each worker, Grain holds about 20 files open here: its pipes, and its batches' shared memory.
# As many again are left for everything else.
_OPEN_FILES_PER_WORKER = 40


def training_batches(
    data: Data, indices: range, mesh: Mesh, workers: int
) -> Generator[Batch, None, None]:
    """The training batches with these `indices`. `Shareable` data may use `workers` processes."""
    if isinstance(data, Shareable) and workers:
        return _from_workers(data, indices, mesh, workers)
    if isinstance(data, Shareable):
        return prefetch(data.shared_out(share_of(mesh)).train_batch, indices, mesh)
    return prefetch(_own_rows(data.train_batch, mesh), indices, mesh)


def evaluation_batches(data: Data, split: str, mesh: Mesh) -> Generator[Batch, None, None]:
    """All the batches of a split."""
    batches: Sequence[Batch]
    if isinstance(data, Shareable):
        batches = data.shared_out(share_of(mesh)).eval_batches(split, mesh.size)
        return prefetch(batches.__getitem__, range(len(batches)), mesh)
    batches = data.eval_batches(split, mesh.size)
    return prefetch(_own_rows(batches.__getitem__, mesh), range(len(batches)), mesh)


def share_of(mesh: Mesh) -> Share:
    """The part of each batch that goes to this host's devices."""
    # Not by `jax.process_index()`: on a TPU pod, a host's CPU has another index than its chips.
    here = set(mesh.local_devices)
    places = (i for i, device in enumerate(mesh.devices.flat) if device in here)
    return Share(tuple(places), mesh.size)


def prefetch(
    make_rows: Callable[[int], Batch], indices: range, mesh: Mesh
) -> Generator[Batch, None, None]:
    """Yields, in order and on the devices, the batches of which this host has `make_rows(i)`."""
    sharding = batch_sharding(mesh)

    def place(rows: Batch) -> Batch:
        return jax.make_array_from_process_local_data(sharding, rows)

    # Grain takes the `repr` of what it maps, and that of a method would spell out all the data.
    source = grain.MapDataset.source(indices).map(lambda index: make_rows(index))
    threads = min(limits.cores(), _MAX_THREADS) if len(indices) > 1 else 0
    batches = source.map(place).to_iter_dataset(grain.ReadOptions(threads, threads))
    with contextlib.closing(iter(batches)) as iterator:
        yield from iterator


def _from_workers(
    data: Shareable, indices: range, mesh: Mesh, workers: int
) -> Generator[Batch, None, None]:
    """Yields the training batches on the devices, from worker processes.

    A worker makes one device's rows at a time. Each worker keeps a few of its results in memory,
    so with a host's rows as the unit, a hundred workers would need hundreds of gigabytes.
    """
    sharding = batch_sharding(mesh)
    places = share_of(mesh).places
    devices = [mesh.devices.flat[place] for place in places]
    parts = [data.shared_out(Share((place,), mesh.size)) for place in places]

    def make_part(number: int) -> Batch:
        step, part = divmod(number, len(parts))
        return parts[part].train_batch(indices[step])

    def join(*arrays: np.ndarray) -> jax.Array:
        shape = (len(arrays[0]) * mesh.size, *arrays[0].shape[1:])
        shards = jax.device_put(list(arrays), devices)
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    source = grain.MapDataset.range(len(indices) * len(parts)).map(make_part)
    processes = grain.MultiprocessingOptions(num_workers=_affordable(workers))
    results = source.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(processes, _follow_parent)
    with contextlib.closing(iter(results)) as iterator:
        for _ in indices:
            yield jax.tree.map(join, *[next(iterator) for _ in parts])


def _affordable(workers: int) -> int:
    """Returns how many of `workers` processes there are cores and open files for."""
    workers = min(workers, limits.cores())
    open_files = limits.allow_open_files(workers * _OPEN_FILES_PER_WORKER)
    affordable = max(open_files // _OPEN_FILES_PER_WORKER, 1)
    if affordable < workers:
        log.warning(
            "Using %d of %d workers, since a process may have only %d files open here. For all of "
            "them, raise the hard limit (ulimit -Hn) to %d.",
            affordable,
            workers,
            open_files,
            workers * _OPEN_FILES_PER_WORKER,
        )
    return affordable


def _follow_parent(worker: int, workers: int) -> None:
    """Makes a worker process live exactly as long as the process that trains."""
    # Slurm signals all of a task's processes, and the run needs batches until the hosts agree.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_after_parent, daemon=True).start()


def _exit_after_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()  # This waits for a pipe to close, so it also returns after a SIGKILL.
    os._exit(1)  # The main thread may be blocked on a queue that nobody will read again.


def _own_rows(make_batch: Callable[[int], Batch], mesh: Mesh) -> Callable[[int], Batch]:
    if jax.process_count() == 1:
        return make_batch
    share = share_of(mesh)
    return lambda index: jax.tree.map(lambda x: x[share.rows(len(x))], make_batch(index))
