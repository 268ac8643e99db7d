"""The config fields that text classification and question answering share, and what they give."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework import targets, trained
from gatework.config import (
    COUNT,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    TEXT,
    WHOLE,
    Rule,
    between,
    one_of,
)
from gatework.data.textfiles import ENCODING
from gatework.task import Assets, DataRecord, Setting
from skim.data import vectors
from skim.data.tokens import Vocabulary, count_words
from skim.hardware import Target
from skim.objective import Steering
from skim.symbols import UNKNOWN

VOCABULARY = "vocabulary.json"
_THRESHOLD = between(0, 1)
# A trained gate is sure of most words, so only extreme thresholds move it far.
_SWEPT = (1.0, 0.99, 0.9, 0.7, 0.5, 0.3, 0.1, 0.01, 0.001)


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _one_or_several(rule: Rule) -> Rule:
    return Rule(
        lambda value: value != [] and all(map(rule.accepts, _listed(value))),
        f"{rule.wording}, or several with commas",
    )


RULES = {
    "data.encoding": ENCODING,
    "data.val_fraction": FRACTION,
    "data.glove": TEXT,
    "data.min_count": COUNT,
    "data.vocabulary_size": COUNT,
    "data.max_train_tokens": COUNT,
    "data.buckets": COUNT,
    "model.skim": FLAG,
    "model.features": COUNT,
    "model.small_features": _one_or_several(WHOLE),
    "model.threshold": _THRESHOLD,
    "model.embedding_features": COUNT,
    "model.embedding_scale": POSITIVE,
    "model.dropout_rate": FRACTION,
    "loss.skim_rate": between(0, 1),
    "loss.rate_weight": NON_NEGATIVE,
    "loss.gamma": _one_or_several(NON_NEGATIVE).or_none(),
    "loss.anneal": between(0, 1),
    "compute.dtype": one_of("float32", "bfloat16").or_none(),
    "compute.implementation": one_of("tuned", "masked").or_none(),
}


def threshold_in(dial: Mapping[str, Any], default: float) -> float:
    """The threshold that a call to `predict` asks for."""
    if others := dial.keys() - {"threshold"}:
        raise ValueError(f"Skim-RNN has no dial {min(others)!r}; use threshold.")
    if not _THRESHOLD.accepts(np.asarray(threshold := dial.get("threshold", default)).tolist()):
        raise ValueError(f"threshold is {threshold!r}; use {_THRESHOLD.wording}.")
    return float(threshold)


def thresholds(config: ConfigDict, values: Sequence[float]) -> list[Setting]:
    """The settings for `gatework.task.Dialled`. At 1, every token is read."""
    if not config.model.skim:
        return [Setting({}, {}, "as trained")]
    tried = sorted(map(float, values or {*_SWEPT, config.model.threshold}), reverse=True)
    return [Setting({"threshold": t}, {"model.threshold": t}, "threshold") for t in tried]


def compute(config: ConfigDict, mesh: Mesh) -> dict[str, Any]:
    """The fields of a layer that say how it is computed on the devices of `mesh`."""
    chip = targets.of_mesh(mesh)
    return {**config.compute.to_dict(), "target": Target(chip.platform, chip.fast_dtypes)}


def export_fields(config: ConfigDict, on_cpu: bool) -> dict[str, str | None]:
    """See `gatework.task.Exportable`."""
    dtype = None if on_cpu else config.compute.dtype
    return {"compute.dtype": dtype, "compute.implementation": None}


def small_features(config: ConfigDict) -> tuple[int, ...]:
    """The widths of the small cells, of which a plain model has none."""
    return _listed(config.model.small_features) if config.model.skim else ()


def steering(config: ConfigDict) -> Steering:
    """What makes the gates skim."""
    loss, small = config.loss, _listed(config.model.small_features)
    if isinstance(loss.gamma, list | tuple) and len(loss.gamma) != len(small):
        raise ValueError(
            f"loss.gamma is {loss.gamma}; give one number, or one for each of {small}, the "
            "model.small_features."
        )
    anneal_steps = max(loss.anneal * config.train.steps, 1)
    return Steering(loss.gamma, loss.skim_rate, loss.rate_weight, anneal_steps)


def batching(config: ConfigDict) -> dict[str, int]:
    """The fields of `skim.data.batches.Batching`."""
    return {
        "seed": config.seed,
        "batch_size": config.train.batch_size,
        "eval_batch_size": config.train.eval_batch_size,
        "buckets": config.data.buckets,
        "max_train_tokens": config.data.max_train_tokens,
    }


def full_vocabulary(config: ConfigDict) -> Assets:
    """As many made-up words as the config allows."""
    return {VOCABULARY: Vocabulary(list(map(str, range(config.data.vocabulary_size)))).to_bytes()}


def open_vocabulary(
    config: ConfigDict, trained_on: DataRecord | None, texts: Iterable[str], where: str
) -> tuple[Vocabulary, Callable[[], dict[str, np.ndarray]]]:
    """A trained model's vocabulary, or else one for `texts`; and `Pretrained.initial_params`."""
    if trained_on:
        return Vocabulary.from_bytes(trained_on.assets[VOCABULARY]), dict
    options, counts = config.data, count_words(texts)
    glove: vectors.Vectors = {}
    if options.glove:
        features = config.model.embedding_features
        glove = vectors.read_glove(options.glove, features, counts, options.vocabulary_size)
    vocabulary = vectors.choose_vocabulary(
        counts, glove, options.min_count, options.vocabulary_size
    )
    if not vocabulary.known:
        raise ValueError(f"No word occurs {options.min_count} times (data.min_count) in {where}.")
    return vocabulary, functools.partial(_initial_params, config, vocabulary, glove)


def _initial_params(
    config: ConfigDict, vocabulary: Vocabulary, glove: vectors.Vectors
) -> dict[str, np.ndarray]:
    """Embeddings from GloVe and from `init.from_workdir`, whose words have other numbers."""
    options, known, unknown = config.model, dict(glove), None
    if source := config.init.from_workdir:
        earlier = trained.restore(source, "best", None, None)
        if earlier.run.config.get("model.embedding_features") != options.embedding_features:
            raise ValueError(
                f"init.from_workdir is {source}, which has no word embeddings of "
                f"{options.embedding_features} features; give both the same architecture."
            )
        table = np.asarray(earlier.params["embed"]["embedding"])
        numbers = Vocabulary.from_bytes(earlier.run.data.assets[VOCABULARY]).numbers
        known |= {word: table[number] for word, number in numbers.items()}
        unknown = table[UNKNOWN]
    if not known:
        return {}
    table = vectors.embedding_table(
        vocabulary, known, options.embedding_features, options.embedding_scale, config.seed
    )
    if unknown is not None:
        table[UNKNOWN] = unknown
    return {"embed/embedding": table}
