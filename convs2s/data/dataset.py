"""The `gatework.task.Data` of parallel text. It keeps tokens in memory, but no training text."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from convs2s.architecture import Architecture
from convs2s.data.files import Corpus, Pair, Reader
from convs2s.data.packing import Batch, PackedBatches, Tokens
from convs2s.symbols import UNK
from convs2s.text.tokenisers import Tokenisers
from gatework.data import sources, splitting
from gatework.task import DataRecord

log = logging.getLogger("gatework.convs2s")

_MOST_LISTED = 10_000  # A training split may not fit in memory as text.
_MOST_HELD_OUT = 2000


class Splits(NamedTuple):
    """The readers of all splits, stated or made; a hash of the data; and its training pairs."""

    readers: dict[str, Reader]
    fingerprint: str
    train_size: int


def make_splits(corpus: Corpus, shares: Mapping[str, float], trained_on: str | None) -> Splits:
    """Reads the corpus once, and holds out the splits that it lacks.

    Args:
        corpus: the data.
        shares: of the training pairs for "val" and for "test".
        trained_on: None for training, or else a trained model's fingerprint.
    """
    fingerprint, digests, readers = hashlib.sha256(), bytearray(), {}
    for name, read in sorted(corpus.splits.items()):
        fingerprint.update(name.encode())
        for pair in read():
            readers[name] = read
            fingerprint.update(f"{pair.source}\n{pair.target}\n".encode())
            if name == "train":
                digests += hashlib.blake2b(pair.source.casefold().encode(), digest_size=8).digest()
    if not readers or ("train" not in readers and trained_on is None):
        raise ValueError(f"The data has no training pairs; its splits with text: {list(readers)}.")
    size = len(digests) // 8
    if trained_on not in (None, fingerprint.hexdigest()):
        return Splits(splitting.as_new_data(readers), fingerprint.hexdigest(), size)

    def read_part(indices: np.ndarray) -> Iterator[Pair]:
        chosen = np.zeros(size, bool)
        chosen[indices] = True
        return itertools.compress(corpus.splits["train"](), chosen)

    capped = {name: min(share, _MOST_HELD_OUT / size) for name, share in shares.items()}
    survey = np.zeros(size, np.int8), np.frombuffer(digests, np.uint64)
    made = splitting.make_splits(readers, capped, lambda: survey)
    for name, indices in made.items():
        read = functools.partial(read_part, indices)
        readers[name] = read if name == "train" else list(read()).__iter__
    return Splits(readers, fingerprint.hexdigest(), size)


def pairs_in(batch: np.ndarray) -> list[Pair]:
    """An evaluation batch is raw pairs as JSON bytes, so that they take the path of prediction."""
    return [Pair(*pair) for pair in json.loads(np.asarray(batch).tobytes())]


@dataclasses.dataclass(frozen=True)
class ParallelData:
    """See `gatework.task.Data`.

    Attributes:
        max_train_tokens: a training pair with a longer side is left out.
    """

    splits: Mapping[str, Reader]
    record: DataRecord
    tokenisers: Tokenisers
    architecture: Architecture
    seed: int
    batch_tokens: int
    eval_batch_size: int
    max_train_tokens: int | None

    def train_batch(self, index: int) -> Batch:
        return self._batches.batch(index)

    def eval_batches(self, split: str, devices: int) -> list[np.ndarray]:
        pairs, batches = self.splits[split](), []
        while some := list(itertools.islice(pairs, self.eval_batch_size)):
            text = json.dumps(some).encode()
            batches.append(np.frombuffer(text + b" " * (-len(text) % devices), np.uint8))
        return batches

    def inputs(self, split: str) -> list[str]:
        longest, encode = self.architecture.longest_source, self.tokenisers.source.encode
        pairs = itertools.islice(self.splits[split](), _MOST_LISTED)
        return [pair.source for pair in pairs if len(encode(pair.source)) - 1 <= longest]

    @functools.cached_property
    def _batches(self) -> PackedBatches:
        tokens = Tokens(self._usable_pairs())
        if not len(tokens.lengths):
            raise ValueError("No training pair is left: each has an empty or too long a side.")
        batches = PackedBatches(tokens, self.batch_tokens, self.seed, jax.device_count())
        log.info(
            "%s training pairs with %s target tokens; an epoch is %s steps.",
            *(
                f"{n:,}"
                for n in (len(tokens.lengths), tokens.lengths[:, 1].sum(), batches.per_epoch)
            ),
        )
        return batches

    def _usable_pairs(self) -> Iterator[tuple[list[int], list[int]]]:
        shape, empty, long, unknown, total = self.architecture, [], [], 0, 0
        limits = [
            min(longest, self.max_train_tokens or longest)
            for longest in (shape.longest_source, shape.longest_target)
        ]
        for pair in self.splits["train"]():
            source = self.tokenisers.source.encode(pair.source)
            target = self.tokenisers.target.encode(pair.target)
            if min(len(source), len(target)) == 1:
                empty.append(pair.place)
            elif len(source) - 1 > limits[0] or len(target) - 1 > limits[1]:
                long.append(pair.place)
            else:
                unknown += source.count(UNK) + target.count(UNK)
                total += len(source) + len(target)
                yield source, target
        sources.report_skipped("training pair(s) with an empty side", empty)
        over = f"over {limits[0]} source or {limits[1]} target tokens"
        sources.report_skipped(f"training pair(s) of {over}", long)
        if unknown > total / 100:
            log.warning("%.1f%% of the tokens are not in the dictionaries.", 100 * unknown / total)
