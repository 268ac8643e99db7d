"""What `gatework check` tries of the reader: passages that say where someone lives."""

import pathlib

import numpy as np

from gatework.targets import Target
from gatework.task import Trial
from skim.trial import trial_of

_PLACES = ["Oslo", "Lima", "Cairo", "Hanoi", "Quito", "Dakar"]
_FILLER = ["the", "house", "is", "old", "and", "has", "a", "garden", "with", "trees"]


def trial(folder: pathlib.Path, devices: int, target: Target) -> Trial:
    """See `gatework.task.Checkable`."""
    rng = np.random.default_rng(0)
    records = []
    for place in _PLACES * 50:
        before = " ".join([*rng.choice(_FILLER, rng.integers(4, 12)), "she lives in "])
        after = " ".join(rng.choice(_FILLER, rng.integers(4, 12)))
        records.append(
            {
                "context": f"{before}{place} {after}",
                "question": "Where does she live?",
                "answers": [{"text": place, "answer_start": len(before)}],
            }
        )
    fields = {"model.layers": 1, "train.skim_from": 0.0}
    file = folder / "questions.jsonl"
    return trial_of("skim/squad_attention", records, file, devices, target, fields, fields)
