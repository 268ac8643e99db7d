"""Training batches of sequences in a few shapes, each with little padding."""

import functools
from collections.abc import Callable

import numpy as np


def choose_widths(lengths: np.ndarray, count: int) -> np.ndarray:
    """At most `count` widths that hold all `lengths`. Each costs a compilation.

    Starting from a width for each length, it drops the one whose loss adds the least padding.

    >>> choose_widths(np.array([3, 4, 4, 9, 10, 30]), 3)
    array([ 4, 10, 30])
    """
    widths, members = np.unique(np.maximum(lengths, 1), return_counts=True)
    while len(widths) > count:
        dropped = np.argmin(members[:-1] * np.diff(widths))
        members[dropped + 1] += members[dropped]
        widths, members = np.delete(widths, dropped), np.delete(members, dropped)
    return widths


class Buckets:
    """Each epoch deals every example once, in an order that follows from the seed and the epoch.

    `rows` is the number of examples in a batch, or gives it for each width.
    """

    def __init__(
        self, lengths: np.ndarray, count: int, rows: int | Callable[[int], int], seed: int
    ) -> None:
        self._widths = choose_widths(lengths, count)
        bucket = np.searchsorted(self._widths, lengths)
        self._members = [np.flatnonzero(bucket == b) for b in range(len(self._widths))]
        self._rows = [rows(int(width)) if callable(rows) else rows for width in self._widths]
        self._seed = seed
        self._epoch = functools.lru_cache(maxsize=2)(self._deal)
        self.per_epoch = len(self._epoch(0))

    def batch(self, index: int) -> tuple[np.ndarray, int]:
        """The examples of a batch, which are fewer in a bucket's last one; and its width."""
        epoch, position = divmod(index, self.per_epoch)
        return self._epoch(epoch)[position]

    def _deal(self, epoch: int) -> list[tuple[np.ndarray, int]]:
        rng = np.random.default_rng([self._seed, epoch])
        batches = [
            (examples, int(width))
            for members, width, rows in zip(self._members, self._widths, self._rows, strict=True)
            for examples in np.split(rng.permutation(members), range(rows, len(members), rows))
        ]
        return [batches[i] for i in rng.permutation(len(batches))]
