"""Batches of tokens for the training loop. Axes: B texts, T tokens."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gatework.data.buckets import Buckets
from gatework.task import DataRecord
from skim.data.dataset import Dataset
from skim.data.tokens import Vocabulary

log = logging.getLogger("gatework.skim")

PIECE = 128  # Evaluation batches are a multiple of this wide.
_MAX_BATCH_TOKENS = 2**20  # Keeps one very long text from padding a whole batch to its length.


class Batch(NamedTuple):
    """`tokens [B, T]`, and `lengths`, `labels` and `mask`, each `[B]`; padding rows are masked."""

    tokens: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    mask: np.ndarray


def collate(texts: Sequence[np.ndarray], labels: np.ndarray | int, rows: int, width: int) -> Batch:
    """Pads `texts`, none longer than `width`, to `[rows, width]`."""
    count = len(texts)
    batch = Batch(
        np.zeros((rows, width), np.int32),
        np.zeros(rows, np.int32),
        np.zeros(rows, np.int32),
        np.arange(rows) < count,
    )
    batch.lengths[:count], batch.labels[:count] = list(map(len, texts)), labels
    batch.tokens[np.arange(width) < batch.lengths[:, None]] = np.concatenate(texts)
    return batch


def by_length(
    lengths: np.ndarray, widths: np.ndarray, most_rows: int, devices: int, most_tokens: int
) -> list[tuple[np.ndarray, int, int]]:
    """The indices, rows and width of batches of like `lengths`, each padded to one of `widths`.

    A batch has 1 row for each device, or 16, or 64, or about `most_rows`: few shapes to compile.
    It runs to its longest text, so only many texts repay the largest.
    """
    order, batches = np.argsort(-lengths, kind="stable"), []
    most = -(-most_rows // devices)
    most = most if len(lengths) >= 4 * most_rows else min(most, 64)
    sizes = sorted({devices * min(rows, most) for rows in (1, 16, most)})
    while len(order):
        width = int(widths[order[0]])
        fitting = [rows for rows in sizes if rows * width <= most_tokens] or sizes[:1]
        # A last few texts take the shape that is compiled already.
        rows = next((rows for rows in fitting if rows >= len(lengths)), fitting[-1])
        batches.append((order[:rows], rows, width))
        order = order[rows:]
    return batches


def sorted_batches(
    texts: Sequence[np.ndarray], labels: np.ndarray, most_rows: int, devices: int
) -> list[tuple[np.ndarray, Batch]]:
    """All `texts` in batches of like length, each with its examples' indices."""
    lengths = np.array(list(map(len, texts)))
    widths = -(-np.maximum(lengths, 1) // PIECE) * PIECE
    return [
        (indices, collate([texts[i] for i in indices], labels[indices], *shape))
        for indices, *shape in by_length(lengths, widths, most_rows, devices, _MAX_BATCH_TOKENS)
    ]


@dataclasses.dataclass(kw_only=True)
class Batching:
    """How a task's examples are batched.

    Attributes:
        buckets: the number of widths among training batches.
        max_train_tokens: training reads this much of a text. Evaluation reads all of it.
    """

    seed: int
    batch_size: int
    eval_batch_size: int
    buckets: int
    max_train_tokens: int


@dataclasses.dataclass
class TextBatches(Batching):
    """The `gatework.task.Data` of text classification, which is also `Pretrained`."""

    dataset: Dataset
    vocabulary: Vocabulary
    record: DataRecord
    initial_params: Callable[[], Mapping[str, np.ndarray]]

    def __post_init__(self) -> None:
        self.splits: Collection[str] = tuple(self.dataset.splits)
        self._encoded = functools.cache(self._encode)

    def train_batch(self, index: int) -> Batch:
        texts, labels = self._encoded("train")
        indices, width = self._buckets.batch(index)
        return collate([texts[i][:width] for i in indices], labels[indices], self.batch_size, width)

    def eval_batches(self, split: str, devices: int) -> list[Batch]:
        batches = sorted_batches(*self._encoded(split), self.eval_batch_size, devices)
        return [batch for _, batch in batches]

    def inputs(self, split: str) -> list[str]:
        return [example.text for example in self.dataset.splits[split]]

    def _encode(self, split: str) -> tuple[list[np.ndarray], np.ndarray]:
        examples = self.dataset.splits[split]
        numbers = {name: number for number, name in enumerate(self.dataset.classes)}
        labels = np.array([numbers[example.label] for example in examples])
        return [self.vocabulary.encode(example.text) for example in examples], labels

    @functools.cached_property
    def _buckets(self) -> Buckets:
        lengths = np.array(list(map(len, self._encoded("train")[0])))
        if len(long := np.flatnonzero(lengths > self.max_train_tokens)):
            log.warning(
                "Training reads only the first %d tokens (data.max_train_tokens) of %d text(s), "
                "such as %s. Evaluation and prediction read every token.",
                self.max_train_tokens,
                len(long),
                ", ".join(self.dataset.splits["train"][i].place for i in long[:3]),
            )
        lengths = np.minimum(lengths, self.max_train_tokens)
        return Buckets(lengths, self.buckets, self.batch_size, self.seed)
