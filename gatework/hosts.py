"""Joins the processes of a run that spans hosts, and keeps them in step.

Every function that exchanges anything must be called by all processes, in the same order. With one
process, they cost nothing.
"""

import atexit
import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from gatework import backends, failures

_LOOPBACK = ("127.", "localhost:", "[::1]:")


class SharedError(ValueError):
    """A mistake that every process is raising."""


@contextlib.contextmanager
def joined(address: str | None, processes: int | None, index: int | None) -> Iterator[None]:
    """Makes a command one of several processes. What is None, JAX finds out from the cluster."""
    stated = None not in (address, processes, index)
    try:
        jax.distributed.initialize(
            address,
            processes,
            index,
            cluster_detection_method="deactivate" if stated else None,
            # By default the coordinator would listen on every interface.
            coordinator_bind_address=address if (address or "").startswith(_LOOPBACK) else None,
        )
    except ValueError as error:
        raise ValueError(
            f"Cannot join the other processes: {error} Outside Cloud TPU, GKE, Slurm and Open MPI, "
            "give --coordinator-address=HOST:PORT, --num-processes and --process-id."
        ) from error
    if not is_leader():
        logging.getLogger("gatework").setLevel(logging.ERROR)
    # Gloo, which connects CPU processes, chatters on the standard output, where results go.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    except (SharedError, FloatingPointError, SystemExit):
        raise
    except BaseException as error:
        # At exit JAX would wait minutes for the others, while they wait for this one's next step.
        is_mendable = isinstance(error, ValueError | OSError) or failures.message_for(error)
        atexit.register(os._exit, 2 if is_mendable else 1)
        raise
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def check_launch() -> None:
    """Raises ValueError if this process is one of several that have not been joined."""
    if jax.distributed.is_initialized():
        return
    # Only `srun` starts several tasks. SLURM_NTASKS is set for a batch script too, which runs once.
    signs = [
        f"{name} is {value}"
        for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > 1
    ]
    if backends.is_slice_worker():
        signs.append("TPU_WORKER_HOSTNAMES lists several hosts")
    if not signs and jax.process_count() > 1:
        signs.append(f"JAX sees {jax.process_count()} processes")
    if signs:
        raise ValueError(
            f"This is one of several tasks ({signs[0]}), and each would train alone. Add "
            "--distributed, or call jax.distributed.initialize() first; for separate runs, launch "
            "each as a single task."
        )


def is_leader() -> bool:
    """Whether this is the process that logs, and writes all but the checkpoints."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """The JSON-serialisable `value` of each process."""
    if jax.process_count() == 1:
        return [value]
    return [letter["value"] for letter in _exchange({"value": value})]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raises on every process the mistake that any of them makes inside; else waits for them all.

    The code inside may call `gather`, but may run nothing on other processes' devices.
    """
    try:
        yield
    except (ValueError, OSError) as error:
        if jax.process_count() > 1 and not isinstance(error, SharedError):
            _exchange({"error": str(error)})  # It meets whichever `gather` the others have reached.
        raise
    gather(None)


def check_same(facts: Mapping[str, Any]) -> None:
    """Raises ValueError unless every process has the leader's `facts`."""
    first, *others = gather(dict(facts))
    for index, theirs in enumerate(others, 1):
        for name in sorted(first.keys() | theirs.keys()):
            if first.get(name) != theirs.get(name):
                raise SharedError(
                    f"{name} is {first.get(name)!r} on process 0 and {theirs.get(name)!r} on "
                    f"process {index}; give every host the same command, data and workdir."
                )


def to_host(tree: Any) -> Any:
    """The arrays of `tree` in NumPy, whole on every process."""

    def fetch(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(fetch, tree)


def _exchange(letter: dict[str, Any]) -> list[dict[str, Any]]:
    text = json.dumps(letter).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(1 << longest.bit_length(), 4096))  # Each size is compiled once.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    letters = [json.loads(row.tobytes()) for row in rows]
    for index, other in enumerate(letters):
        if "error" in other:
            raise SharedError(f"On process {index}: {other['error']}")
    return letters
