"""Starts JAX for a command that runs on one host, which may be a worker of a TPU slice.

There, the TPU runtime starts only once every worker of the slice has started it.
"""

import importlib.util
import logging
import os
import sys
import threading

import jax

log = logging.getLogger(__name__)

_TPU_START_SECONDS = 120  # JAX itself warns after 60.


def is_slice_worker() -> bool:
    """Whether the environment names other TPU hosts. GKE's does, and a TPU VM's need not."""
    return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def use_cpu() -> None:
    """Leaves the accelerators alone, which also lets a command run beside a training run."""
    jax.config.update("jax_platforms", "cpu")


def start_alone() -> None:
    """Starts this host's accelerators, or the CPU if they belong to a slice of several hosts."""
    if is_slice_worker() and not jax.distributed.is_initialized():
        log.warning("This host is one worker of a TPU slice, so the command runs on its CPU.")
        use_cpu()
    start_or_exit()


def start_or_exit() -> None:
    """Starts JAX, and ends the process if a TPU keeps it waiting. That call cannot be cancelled."""
    if not importlib.util.find_spec("libtpu"):
        return
    watchdog = threading.Timer(_TPU_START_SECONDS, _give_up)
    watchdog.start()
    try:
        jax.devices()
    finally:
        watchdog.cancel()


def _give_up() -> None:
    print(
        f"gatework: The TPU did not start in {_TPU_START_SECONDS} s, as happens on one worker of a "
        "slice. Set JAX_PLATFORMS=cpu to use this host's CPU; or run train, eval or check on every "
        "worker with --distributed.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(2)
