"""What `gatework check` tries of ConvS2S: runs of German numbers, and their English."""

import pathlib

import numpy as np

from gatework.targets import Target
from gatework.task import Trial

_NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "sechs": "six"}


def trial(folder: pathlib.Path, devices: int, target: Target) -> Trial:
    """See `gatework.task.Checkable`."""
    rng = np.random.default_rng(0)
    runs = [rng.choice(list(_NUMBERS), rng.integers(2, 6)) for _ in range(400)]
    sources = [" ".join(run) for run in runs]
    translations = [" ".join(_NUMBERS[word] for word in run) for run in runs]
    corpus = folder / "numbers"
    corpus.mkdir()
    (corpus / "train.src").write_text("\n".join(sources) + "\n", "utf-8")
    (corpus / "train.tgt").write_text("\n".join(translations) + "\n", "utf-8")

    small = {
        **_stacks(width=32, depth=1),
        "data.path": str(corpus),
        "data.vocabulary_size": 64,
        "model.source_positions": 32,
        "model.target_positions": 32,
        "optimizer.learning_rate": 0.01,
        "train.batch_size": 512,
    }
    if target.platform == "cpu":
        timed = {**_stacks(128, 2), "data.vocabulary_size": 2000, "train.batch_size": 1024}
    else:  # The width and the vocabulary of the WMT models.
        timed = {**_stacks(512, 4), "data.vocabulary_size": 40_000}
        timed["train.batch_size"] = 4096 * devices
    return Trial(
        config="convs2s/parallel",
        small=small,
        inputs=sources[:16],
        reference={"compute.dtype": "float32"},
        timed=timed | {"optimizer.learning_rate": 1e-4},
        choices={"compute.dtype": [target.other_dtype]},
    )


def _stacks(width: int, depth: int) -> dict[str, object]:
    layers = f"[({width}, 3)] * {depth}"
    return {
        "model.encoder": layers,
        "model.decoder": layers,
        "model.features": width,
        "model.output_features": width,
    }
