"""The task "skim": reads a config into text batches and a classifier.

`configs/skim/text.py` explains each field.
"""

import collections
import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework.config import COUNT, FLAG, FRACTION, TEXT, WHOLE, Rule, between, one_of
from gatework.data.splitting import held_out_shares
from gatework.task import Assets, DataRecord, Setting, Sweep
from skim import exported, fields
from skim.classifier import Classifier
from skim.data import corpora
from skim.data.batches import Batch, TextBatches
from skim.data.dataset import Dataset, Location, open_dataset
from skim.data.source import Columns
from skim.data.tokens import Vocabulary
from skim.fields import VOCABULARY
from skim.jump import JumpClassifier
from skim.jumper import Jumper
from skim.layers import SkimGRU, SkimLSTM
from skim.network import POOLINGS, TextClassifier
from skim.objective import Objective
from skim.trial import trial as trial

log = logging.getLogger("gatework.skim")

_CLASSES = "classes.json"
_CELLS = {"lstm": SkimLSTM, "gru": SkimGRU}
_NAME = Rule(lambda value: isinstance(value, str) and bool(value.strip(", ")), "a column's name")

rules = fields.RULES | {
    "data.text_columns": _NAME,
    "data.label_column": _NAME,
    "data.corpus": one_of(*corpora.READERS).or_none(),
    "data.extra_train": TEXT,
    "data.test_fraction": FRACTION,
    "model.cell": one_of(*_CELLS),
    "model.memory_bias": between(-10, 10),
    "model.pooling": one_of(*POOLINGS),
    "model.word_dropout": FRACTION,
    "loss.adversarial": FRACTION,
    "loss.balance": between(0, 1),
    "jump.enabled": FLAG,
    "jump.run": COUNT,
    "jump.longest": COUNT,
    "jump.count": WHOLE,
    "train.metric": one_of("macro_f1", "accuracy"),
}

later_fields = {"jump.enabled": False, "jump.run": 8, "jump.longest": 10, "jump.count": 3}
export_fields, program = fields.export_fields, exported.program


def sweep(config: ConfigDict, values: Sequence[float]) -> Sweep:
    """See `gatework.task.Dialled`. The dial of LSTM-Jump is its count of jumps."""
    settings = fields.thresholds(config, values)
    if config.jump.enabled:
        counts = sorted(values or range(config.jump.count + 3), reverse=True)
        settings = [Setting({"jumps": n}, {"jump.count": n}, "jumps") for n in counts]
    return Sweep(settings, config.train.metric, 1)


def guess_assets(config: ConfigDict) -> Assets:
    """See `gatework.task.Plannable`: a full vocabulary, and two classes."""
    return {_CLASSES: b'{"0": 1, "1": 1}', **fields.full_vocabulary(config)}


def batch_shapes(config: ConfigDict, devices: int) -> Batch:
    """See `gatework.task.Plannable`."""
    rows, width = config.train.batch_size, config.data.max_train_tokens
    arrays = ((rows, width), np.int32), ((rows,), np.int32), ((rows,), np.int32), ((rows,), bool)
    return Batch._make(jax.ShapeDtypeStruct(*array) for array in arrays)


def open_data(config: ConfigDict, trained_on: DataRecord | None) -> TextBatches:
    """See `gatework.task.Task`."""
    options = config.data
    location = Location(
        options.path, options.extra_train, options.tfds_dir, options.corpus, _columns(options)
    )
    known = trained_on and (list(json.loads(trained_on.assets[_CLASSES])), trained_on.fingerprint)
    dataset = open_dataset(location, held_out_shares(options), known)
    vocabulary, initial_params = fields.open_vocabulary(
        config,
        trained_on,
        (example.text for example in dataset.splits.get("train", [])),
        f"the column(s) {options.text_columns} of {options.path}; check data.text_columns",
    )
    classes = trained_on.assets[_CLASSES] if trained_on else _class_counts(dataset)
    record = DataRecord({_CLASSES: classes, VOCABULARY: vocabulary.to_bytes()}, dataset.fingerprint)
    return TextBatches(dataset, vocabulary, record, initial_params, **fields.batching(config))


def build_model(config: ConfigDict, assets: Assets, mesh: Mesh) -> Classifier:
    """See `gatework.task.Task`."""
    counts, vocabulary = json.loads(assets[_CLASSES]), Vocabulary.from_bytes(assets[VOCABULARY])
    options, loss, jump = config.model, config.loss, config.jump
    rnn = _CELLS[options.cell](
        options.features,
        () if jump.enabled else fields.small_features(config),
        memory_bias=options.memory_bias,
        **fields.compute(config, mesh),
    )
    jumping = functools.partial(
        JumpClassifier, run=jump.run, longest_jump=jump.longest, jumps=jump.count
    )
    network: Any = (jumping if jump.enabled else TextClassifier)(
        len(vocabulary),
        len(counts),
        rnn,
        options.embedding_features,
        options.pooling,
        options.embedding_scale,
        options.word_dropout,
        options.dropout_rate,
    )
    return (Jumper if jump.enabled else Classifier)(
        network,
        mesh,
        vocabulary,
        list(counts),
        _columns(config.data),
        Objective(list(counts.values()), loss.balance, loss.adversarial, fields.steering(config)),
        float(options.threshold),
        config.train.metric,
        config.train.eval_batch_size,
    )


def _columns(options: ConfigDict) -> Columns:
    texts = tuple(name.strip() for name in options.text_columns.split(",") if name.strip())
    return Columns(texts, options.label_column, options.encoding)


def _class_counts(dataset: Dataset) -> bytes:
    found = collections.Counter(example.label for example in dataset.splits["train"])
    counts = {name: found[name] for name in dataset.classes}
    log.info("Training texts by class: %.500s", counts)
    return json.dumps(counts).encode()
