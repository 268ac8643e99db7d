"""What classifiers of any input share: class names and metrics."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from gatework.config import suggest
from gatework.task import Metrics

# Beyond this many classes the matrix is too large to print, or to keep with each checkpoint.
MAX_CONFUSION_CLASSES = 1000


def loose(name: str) -> str:
    """What the spellings of one class name have in common."""
    # macOS stores accents apart from their letters, and East Asian keyboards type wide ones.
    return unicodedata.normalize("NFKC", name).casefold().strip().removesuffix(".")


def match_classes(names: Sequence[str], classes: Sequence[str], where: str) -> list[int]:
    """The index in `classes` of each of `names`: the same name, or else the only one like it.

    >>> match_classes(["Dog", "cat"], ["cat", "dog"], "test")
    [1, 0]
    """
    exact = {name: index for index, name in enumerate(classes)}
    if twice := [name for i, name in enumerate(classes) if exact[name] != i and name in names]:
        raise ValueError(
            f"{where} has the class {twice[0]!r}, and the model has several of that name; import "
            "it again with distinct names in --classes."
        )
    alike: dict[str, list[int]] = {}
    for index, name in enumerate(classes):
        alike.setdefault(loose(name), []).append(index)
    for name in names:
        if name not in exact and len(alike.get(loose(name), [])) != 1:
            raise ValueError(
                f"{where} has the class {name!r}, which the training data does not; rename or "
                f"remove it.{suggest(name, classes)}"
            )
    return [exact[name] if name in exact else alike[loose(name)][0] for name in names]


def metrics(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str]) -> Metrics:
    """Accuracy, macro-F1, recall per class and the confusion matrix, whose rows are true classes.

    Macro-F1 averages over the classes that occur, as a label or as a prediction. A class without
    examples has no recall.
    """
    count = len(classes)
    actual, predicted = (np.bincount(x, minlength=count) for x in (labels, predictions))
    right = np.bincount(labels[labels == predictions], minlength=count)
    occurs = actual + predicted > 0
    result = {
        "accuracy": float(right.sum() / len(labels)),
        "macro_f1": float(np.mean(2 * right[occurs] / (actual + predicted)[occurs])),
        "examples": len(labels),
        "recall": {classes[i]: float(right[i] / actual[i]) for i in range(count) if actual[i]},
    }
    if count <= MAX_CONFUSION_CLASSES:
        cells = np.bincount(labels.astype(np.int64) * count + predictions, minlength=count**2)
        result |= {"classes": list(classes), "confusion": cells.reshape(count, count).tolist()}
    return result
