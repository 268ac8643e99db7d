"""Times rivals side by side."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any


def race(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = 5,
    seconds: float = 0.15,
    *,
    warm: bool = False,
) -> dict[str, float]:
    """The median seconds of each call, once warm. They take turns, for about `seconds` a turn.

    Unless they are `warm` already, each is first called once more.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for call in () if warm else calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.1)  # A rival's threads may spin for a while after its last call.
            times = [timeit.timeit(call, number=1)]
            while sum(times) < seconds:
                times.append(timeit.timeit(call, number=1))
            medians[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in medians.items()}


def print_row(*cells: object, header: bool = False) -> None:
    """Prints a row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if header:
        print("|---" * len(cells) + "|", flush=True)
