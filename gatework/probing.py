"""Linear few-shot evaluation (Riquelme et al. 2021, section 3.3): ridge regression on features.

Axes: N support examples, Q queries, D features, C classes.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gatework import trained
from gatework.data import sources
from gatework.task import Encoder, Labelled, Metrics, Probeable, Task
from gatework.workdir import PathLike

log = logging.getLogger(__name__)

# Largest first, so that a tie goes to the stronger penalty.
PENALTIES = tuple(2.0**power for power in range(19, -11, -1))
_PENALTY_WITHOUT_TUNING = 2.0**10
_TUNING_EXAMPLES = 500
_CHUNK = 2048  # Inputs that are in memory at once.
# A constant feature this large gives a bias that the penalty barely touches.
_BIAS_FEATURE = 100.0


def fewshot(
    workdir: PathLike,
    shots: int | Iterable[int] = 5,
    *,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
) -> Metrics:
    """The accuracy of a linear classifier on a model's features, from `shots` examples per class.

    The data is the run's, or "data.path" among the `overrides`, with any classes. The examples are
    drawn from its training split by "seed", as are up to 500 more that choose the penalty. The
    accuracy is on the "test" split, or else "val". The other arguments are those of `load`.
    """
    counts = sorted(set(shots) if isinstance(shots, Iterable) else {shots})
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise ValueError(f"shots is {shots!r}; use positive integers.")
    run, task, _, model, params, step = trained.restore(workdir, checkpoint, overrides, task)
    if not (isinstance(task, Probeable) and isinstance(model, Encoder)):
        raise ValueError(f"{run.path} holds a {run.config.task} model, which gives no features.")
    sources.pin_paths(run.config)
    splits, classes = task.labelled_examples(run.config)
    split = "test" if "test" in splits else "val"
    if split not in splits:
        raise ValueError(f"{run.config.data.path} has no test or val split; set data.val_fraction.")
    support, tuning = _draw(splits["train"], classes, counts[-1], run.config.seed)

    def encode(examples: Labelled, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        features, labels = [], []
        for start in range(0, len(indices), _CHUNK):
            inputs, targets = zip(*(examples[i] for i in indices[start:][:_CHUNK]), strict=True)
            features.append(model.encode(params, inputs).features)
            labels.append(targets)
        return np.concatenate(features), np.concatenate(labels)

    queries = range(len(splits[split]))
    log.info("Encoding %d examples.", len(support) + len(tuning) + len(queries))
    features, labels = encode(splits["train"], support + tuning)
    tests = encode(splits[split], queries)
    spare = features[len(support) :], labels[len(support) :]
    points = []
    for count in counts:
        used = count * len(classes)
        accuracy = ridge(features[:used], labels[:used], len(classes))
        penalty = _PENALTY_WITHOUT_TUNING
        if tuning:
            penalty = max(PENALTIES, key=functools.partial(accuracy, *spare))
        points.append({"shots": count, "accuracy": accuracy(*tests, penalty), "penalty": penalty})
    return {"step": step, "split": split, "examples": len(queries), "points": points}


def ridge(
    features: np.ndarray, labels: np.ndarray, classes: int
) -> Callable[[np.ndarray, np.ndarray, float], float]:
    """Fits `features [N, D]` to targets of +1 and -1, for all penalties at once.

    Returns:
        A function from `features [Q, D]`, `labels [Q]` and a penalty to the accuracy.
    """
    mean, std = features.mean(0, dtype=np.float64), features.std(0, dtype=np.float64) + 1e-5

    def design(rows: np.ndarray) -> np.ndarray:
        return np.pad((rows - mean) / std, ((0, 0), (0, 1)), constant_values=_BIAS_FEATURE)

    left, singular, right = np.linalg.svd(design(features), full_matrices=False)
    # The product with the targets [N, C], which would be too large to form for many classes.
    sums = np.zeros((classes, len(singular)))
    np.add.at(sums, labels, left)
    projected = (2 * sums - left.sum(0)).T

    def accuracy(queries: np.ndarray, truth: np.ndarray, penalty: float) -> float:
        scores = design(queries) @ right.T * (singular / (singular**2 + penalty)) @ projected
        return float((scores.argmax(-1) == truth).mean())

    return accuracy


def _draw(
    examples: Labelled, classes: Sequence[str], shots: int, seed: int
) -> tuple[list[int], list[int]]:
    """Indices of the support, whose first `n * C` hold `n` of each class; and of spare examples."""
    drawn: list[list[int]] = [[] for _ in classes]
    spare: list[int] = []
    missing = shots * len(classes)
    for index in np.random.default_rng(seed).permutation(len(examples)).tolist():
        if len(own := drawn[examples[index][1]]) < shots:
            own.append(index)
            missing -= 1
        elif len(spare) < _TUNING_EXAMPLES:
            spare.append(index)
        if not missing and len(spare) == _TUNING_EXAMPLES:
            break
    if missing:
        count, name = min(zip(map(len, drawn), classes, strict=True))
        raise ValueError(
            f"The class {name!r} has {count} training example(s), fewer than {shots} shots; ask "
            "for fewer with --shots."
        )
    return [index for turn in zip(*drawn, strict=True) for index in turn], spare
