"""Turns SIGTERM into a step at which every host saves and stops."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

STATUS = 128 + signal.SIGTERM  # What a shell reports of a process that this signal ended.


@contextlib.contextmanager
def notice() -> Iterator[Callable[[int], bool]]:
    """Gives a function to call at every step, which says whether to stop after that one."""
    if jax.distributed.is_initialized():  # JAX then has the signal, and has the hosts agree.
        yield multihost_utils.reached_preemption_sync_point
    elif threading.current_thread() is not threading.main_thread():  # It can set no handler.
        yield lambda step: False
    else:
        received = threading.Event()
        previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
        try:
            yield lambda step: received.is_set()
        finally:
            signal.signal(signal.SIGTERM, previous)
