"""What the operating system lets this process use: cores and open files."""

import contextlib
import os
import sys


def cores() -> int:
    """Counts the cores that this process may run on, which Slurm or `taskset` may restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def allow_open_files(wanted: int) -> int:
    """Raises the soft limit on open files to `wanted`, as far as the hard limit permits.

    Returns:
        `wanted`, or the limit if that stays lower.
    """
    if sys.platform == "win32":
        return wanted
    import resource  # Windows lacks it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS may refuse less than its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft
