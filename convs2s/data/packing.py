"""Batches of a given number of tokens, in which several pairs share each row.

That leaves little padding, and most corpora need a single shape, so a single compilation.

Axes: N pairs, B rows, S source positions, T target positions. An axis of 2 is source and target.
"""

import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from convs2s.symbols import PAD
from gatework.data.buckets import Buckets

_PAIRS_PER_ROW = 4  # On average. More would fill rows better, but attention costs more.
_PACKED_TOGETHER = 512


class Batch(NamedTuple):
    """Tokens, and the number from 1 of each one's pair within its row; `[B, S]` and `[B, T]`."""

    source: np.ndarray
    source_segments: np.ndarray
    target: np.ndarray
    target_segments: np.ndarray


class Tokens:
    """The tokens of many pairs, in little memory.

    Attributes:
        lengths: `[N, 2]`.
    """

    def __init__(self, pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> None:
        tokens, lengths = array.array("i"), array.array("i")
        for pair in pairs:
            for side in pair:
                tokens.extend(side)
                lengths.append(len(side))
        self._tokens = np.frombuffer(tokens, np.int32)
        self.lengths = np.frombuffer(lengths, np.int32).reshape(-1, 2)
        self._ends = np.cumsum(self.lengths, dtype=np.int64).reshape(-1, 2)

    def of(self, pair: int, side: int) -> np.ndarray:
        """The source (0) or the target (1) of a pair."""
        end = self._ends[pair, side]
        return self._tokens[end - self.lengths[pair, side] : end]


class PackedBatches:
    """Rows are packed once. Each epoch deals them out in an order of its own.

    Attributes:
        per_epoch: batches that hold every pair once.
    """

    def __init__(self, tokens: Tokens, batch_tokens: int, seed: int, devices: int) -> None:
        """A batch holds up to `batch_tokens` on either side, and empty rows to suit `devices`."""
        self._tokens, self._devices = tokens, devices
        self._shapes: dict[int, tuple[int, np.ndarray]] = {}  # Rows and widths, by the wider one.
        rng = np.random.default_rng(seed)
        row_of = np.zeros(len(tokens.lengths), np.int64)
        row_widths: list[int] = []
        for members, widths in _shape_classes(tokens.lengths, batch_tokens):
            members, wider = rng.permutation(members), int(widths.max())
            rows = _first_fit(tokens.lengths[members], widths)
            row_of[members] = len(row_widths) + rows
            row_widths += [wider] * (rows.max() + 1)
            self._shapes[wider] = min(max(batch_tokens // wider, 1), rows.max() + 1), widths
        self._by_row = np.argsort(row_of, kind="stable")
        self._row_starts = np.searchsorted(row_of[self._by_row], np.arange(len(row_widths) + 1))
        self._buckets = Buckets(
            np.array(row_widths), len(self._shapes), lambda width: self._shapes[width][0], seed
        )
        self.per_epoch = self._buckets.per_epoch

    def batch(self, index: int) -> Batch:
        """A function of the seed and `index` alone."""
        rows, wider = self._buckets.batch(index)
        count, widths = self._shapes[wider]
        count, arrays = count + -count % self._devices, []
        for side, width in enumerate(widths):
            tokens = np.full((count, width), PAD, np.int32)
            segments = np.zeros((count, width), np.int32)
            for place, row in enumerate(rows):
                pairs = self._by_row[self._row_starts[row] : self._row_starts[row + 1]]
                numbers = np.repeat(np.arange(len(pairs)) + 1, self._tokens.lengths[pairs, side])
                sentences = [self._tokens.of(pair, side) for pair in pairs]
                tokens[place, : len(numbers)] = np.concatenate(sentences)
                segments[place, : len(numbers)] = numbers
            arrays += [tokens, segments]
        return Batch(*arrays)


def _shape_classes(lengths: np.ndarray, batch_tokens: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Divides the pairs among row shapes, the widest first. Returns members and `[2]` widths."""
    usual = _PAIRS_PER_ROW * lengths.mean(0)
    usual *= min(batch_tokens / usual.max(), 1)
    scales = (lengths / usual[None]).max(1)
    left = np.argsort(-scales, kind="stable")
    classes: list[tuple[np.ndarray, np.ndarray]] = []
    while len(left):
        top = max(scales[left[0]], 1)
        count = len(left)
        if top > 2:
            # A few outliers would make a tiny batch, and so a noisy step: fill it with others.
            filling = np.searchsorted(np.cumsum(lengths[left].max(1)), 0.75 * batch_tokens) + 1
            count = max(int(np.count_nonzero(scales[left] > top / 3)), int(filling))
        widths = 4 * np.ceil(usual * top / 4).astype(int)
        if classes and widths.max() == classes[-1][1].max():
            classes[-1] = np.concatenate([classes[-1][0], left[:count]]), classes[-1][1]
        else:
            classes.append((left[:count], widths))
        left = left[count:]
    return classes


def _first_fit(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The row of each pair, from 0. The longest go first, in many groups at once."""
    size = min(_PACKED_TOGETHER, len(lengths))
    groups = np.pad(lengths, ((0, -len(lengths) % size), (0, 0))).reshape(-1, size, 2)
    order = np.argsort(-(groups / widths[None, None]).max(2), 1, kind="stable")
    room = np.repeat(widths.astype(np.int32), order.size).reshape(2, *order.shape)
    each, rows, used = np.arange(len(groups)), np.zeros(order.shape, np.int64), 1
    for turn in order.T:
        needed = groups[each, turn].T  # [2, groups]
        first = (room[:, :, :used] >= needed[..., None]).all(0).argmax(1)
        room[:, each, first] -= needed
        rows[each, turn] = each * size + first
        used = max(used, first.max() + 2)
    return np.unique(rows.ravel()[: len(lengths)], return_inverse=True)[1]
