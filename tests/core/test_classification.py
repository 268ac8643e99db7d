"""Held-out splits and metrics."""

import unicodedata

import numpy as np
import pytest

from gatework.classification import match_classes, metrics
from gatework.data.splitting import hold_out


@pytest.mark.parametrize("seed", range(20))
def test_hold_out_is_stratified_keeps_copies_together_and_ignores_order(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 200, 5)
    labels, digests = np.repeat(np.arange(5), counts), rng.permutation(counts.sum())
    assigned = hold_out(labels, digests, [0.1, 0.2])
    for label, count in enumerate(counts):
        train, val, test = np.bincount(assigned[labels == label] + 1, minlength=3)
        assert train >= 1
        assert abs(val - 0.1 * count) <= 1
        assert abs(test - 0.2 * count) <= 1
        assert val >= (count > 1)

    digests //= 3  # Now most examples have copies, some of them under other labels.
    assigned, order = hold_out(labels, digests, [0.1, 0.2]), rng.permutation(len(labels))
    assert all(len(set(assigned[digests == digest])) == 1 for digest in digests)
    assert (hold_out(labels[order], digests[order], [0.1, 0.2]) == assigned[order]).all()


def test_metrics_worked_by_hand():
    labels, predictions = np.array([0, 0, 0, 1, 1]), np.array([0, 0, 1, 1, 2])
    assert metrics(labels, predictions, "abcd") == {
        "accuracy": 3 / 5,
        "macro_f1": pytest.approx((4 / 5 + 2 / 4 + 0) / 3),
        "examples": 5,
        "recall": {"a": 2 / 3, "b": 1 / 2},
        "classes": ["a", "b", "c", "d"],
        "confusion": [[2, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
    }


def test_class_names_match_loosely_only_when_that_is_unambiguous():
    classes = ["A", "a", "café"]
    assert match_classes(["a", "A", unicodedata.normalize("NFD", "Café")], classes, "") == [1, 0, 2]
    with pytest.raises(ValueError, match="class 'a '"):
        match_classes(["a "], classes, "")
    for name in ("crane", "Crane"):
        with pytest.raises(ValueError, match=f"class '{name}'"):
            match_classes([name], ["crane", "dog", "crane"], "")
