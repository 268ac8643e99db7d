"""What `gatework check` tries of the text classifier: reviews in which a few words tell all."""

import json
import math
import pathlib
from typing import Any

import numpy as np

from gatework.targets import Target
from gatework.task import Trial

_CUES = {"bad": ["awful", "dull", "boring"], "good": ["great", "lovely", "superb"]}
_FILLER = ["the", "film", "was", "a", "story", "of", "and", "it", "with", "cast"]


def trial(folder: pathlib.Path, devices: int, target: Target) -> Trial:
    """See `gatework.task.Checkable`."""
    rng = np.random.default_rng(0)
    records = []
    for label in list(_CUES) * 150:
        words = [*rng.choice(_FILLER, rng.integers(20, 28)), *rng.choice(_CUES[label], 4)]
        records.append({"text": " ".join(rng.permutation(words)), "label": label})
    small = {"loss.adversarial": 0.0, "optimizer.learning_rate": 5e-3}
    timed = {"loss.adversarial": 0.0, "model.features": 100 if target.platform == "cpu" else 512}
    return trial_of("skim/text", records, folder / "reviews.jsonl", devices, target, small, timed)


def trial_of(
    config: str,
    records: list[dict[str, Any]],
    file: pathlib.Path,
    devices: int,
    target: Target,
    small: dict[str, Any],
    timed: dict[str, Any],
) -> Trial:
    """Writes `records` to `file`, and adds the fields that both of Skim-RNN's tasks have."""
    file.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    on_cpu = target.platform == "cpu"
    rows = devices * math.ceil(16 / devices)
    small = small | {
        "data.path": str(file),
        "data.buckets": 1,
        "model.features": 32,
        "model.small_features": 4,
        "model.embedding_features": 16,
        "train.batch_size": rows,
    }
    timed = timed | {
        "data.max_train_tokens": 64 if on_cpu else 256,
        "data.vocabulary_size": 1000,
        "train.batch_size": rows if on_cpu else 64 * devices,
        "optimizer.learning_rate": 1e-4,
    }
    reference = {"compute.dtype": "float32", "compute.implementation": "masked"}
    return Trial(
        config, small, records[:16], reference, timed, {"compute.dtype": [target.other_dtype]}
    )
