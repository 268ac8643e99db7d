"""Chooses the vocabulary, and reads its words' vectors from a GloVe text file."""

import collections
import logging
from collections.abc import Mapping

import numpy as np
from etils import epath

from gatework.data import textfiles
from skim.data import tokens
from skim.data.tokens import Vocabulary

log = logging.getLogger("gatework.skim")

Vectors = Mapping[str, np.ndarray]


def choose_vocabulary(
    counts: collections.Counter[str], vectors: Vectors, min_count: int, size: int
) -> Vocabulary:
    """Training words that are frequent or have a vector, then other words that have one."""
    seen = [word for word, count in counts.items() if count >= min_count or word in vectors]
    seen.sort(key=lambda word: (-counts[word], word))
    return Vocabulary([*seen, *(word for word in vectors if word not in counts)][: size - 1])


def read_glove(path: str, features: int, wanted: Mapping[str, int], others: int) -> Vectors:
    """The vectors of the `wanted` words, and of the file's first (and commonest) `others`."""
    if not (file := epath.Path(path).expanduser()).exists() or file.is_dir():
        raise ValueError(f"data.glove is {path}, which is no file; name a GloVe text file.")
    vectors: dict[str, np.ndarray] = {}
    for number, line in enumerate(textfiles.lines(file), 1):
        word, _, rest = line.partition(" ")
        word = tokens.normalised(word)
        # In a file with letter case, the commonest spelling comes first.
        if word in vectors or not (word in wanted or len(vectors) < others):
            continue
        fields = rest.split()
        is_header = number == 1 and len(fields) == 1 < features  # word2vec's counts.
        has_spaces = bool(vectors) and len(fields) > features  # A few of glove.840B's words do.
        if is_header or has_spaces or tokens.words(word) != [word]:
            continue
        if len(fields) != features:
            raise ValueError(
                f"{path}, line {number} has {len(fields)} numbers, but model.embedding_features is "
                f"{features}; make them agree."
            )
        vectors[word] = _parse(fields, f"{path}, line {number}")
    found = sum(word in vectors for word in wanted)
    if not vectors:
        raise ValueError(f"{path} holds no word vectors; name a GloVe text file.")
    log.info("%s has vectors for %d of the %d training words.", path, found, len(wanted))
    return vectors


def _parse(fields: list[str], where: str) -> np.ndarray:
    try:
        return np.asarray_chkfinite(fields, np.float32)
    except ValueError as error:
        raise ValueError(f"{where} is not a word and its vector ({error}).") from None


def embedding_table(
    vocabulary: Vocabulary, vectors: Vectors, features: int, scale: float, seed: int
) -> np.ndarray:
    """`[tokens, features]` each word's vector, or else a random one."""
    table = scale * np.random.default_rng(seed).standard_normal(
        (len(vocabulary), features), np.float32
    )
    for word, number in vocabulary.numbers.items():
        if word in vectors:
            table[number] = vectors[word]
    return table
