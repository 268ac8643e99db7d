"""Makes the splits that a dataset does not state."""

import hashlib
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np
from ml_collections import ConfigDict

log = logging.getLogger(__name__)

Split = TypeVar("Split")


def as_new_data(splits: dict[str, Split]) -> dict[str, Split]:
    """Of data that a model was not trained on, none is held out: without splits, all is "test"."""
    return {"test": splits["train"]} if set(splits) == {"train"} else splits


def training_classes(classes: Mapping[str, Sequence[str]], path: str) -> list[str]:
    """Returns the training split's `classes`, of those by split. There must be two or more."""
    if "train" not in classes:
        raise ValueError(f"{path} has no train split, only {list(classes)}; add one.")
    if len(classes["train"]) < 2:
        raise ValueError(
            f"{path} has the single class {classes['train'][0]!r}, and training needs two or more. "
            "If the class folders are one level down, give that folder instead."
        )
    return list(classes["train"])


def content_digest(contents: bytes) -> bytes:
    """Returns the 16 bytes by which `hold_out` knows an image."""
    return hashlib.blake2b(contents, digest_size=16).digest()


def held_out_shares(options: ConfigDict) -> dict[str, float]:
    """The share of training examples for "val" and for "test", from a config's data section."""
    shares = {"val": options.val_fraction, "test": options.test_fraction}
    if sum(shares.values()) >= 1:
        raise ValueError("data.val_fraction and data.test_fraction leave nothing to train on.")
    return shares


def make_splits(
    stated: Collection[str],
    shares: Mapping[str, float],
    survey: Callable[[], tuple[np.ndarray, np.ndarray]],
) -> dict[str, np.ndarray]:
    """Divides the training examples between "train" and the splits that the data does not state.

    Args:
        stated: the splits that the data has.
        shares: see `held_out_shares`.
        survey: returns the training examples' labels and digests; called only if they are needed.

    Returns:
        The indices of the examples of each split; nothing if no split is missing.
    """
    missing = {name: share for name, share in shares.items() if share and name not in stated}
    if not missing:
        return {}
    assigned, splits = hold_out(*survey(), list(missing.values())), {}
    for number, name in enumerate(["train", *missing], -1):
        if len(indices := np.flatnonzero(assigned == number)):
            splits[name] = indices
        else:
            log.warning("Too few distinct examples to hold out a %s split.", name)
    return splits


def hold_out(labels: np.ndarray, digests: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Assigns each example to a held-out split, or to training.

    Each class gives its share to each split, at least one example where it can, and always keeps
    some for training. Equal examples stay together. The choice follows the digests, so it depends
    on neither the seed nor the order of the examples.

    Args:
        labels: `[N]` classes.
        digests: `[N]` hashes of the examples' contents.
        fractions: the size of each held-out split.

    Returns:
        `[N]` an index into `fractions`, or -1 for training.
    """
    _, copy_of, copies = np.unique(digests, return_inverse=True, return_counts=True)
    owner = np.zeros(len(copies), labels.dtype)  # Copies may disagree on their label.
    np.maximum.at(owner, copy_of, labels)
    assigned = np.full(len(copies), -1)
    by_class = np.argsort(owner, kind="stable")
    for free in np.split(by_class, np.flatnonzero(np.diff(owner[by_class])) + 1):
        size = copies[free].sum()
        for split, fraction in enumerate(fractions):
            if fraction:
                fitting = np.searchsorted(np.cumsum(copies[free]), round(fraction * size), "right")
                taken = min(max(int(fitting), 1), len(free) - 1)
                assigned[free[:taken]] = split
                free = free[taken:]
    return assigned[copy_of]
