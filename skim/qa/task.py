"""The task "skim_qa": reads a config into batches of questions and a reader.

`configs/skim/squad_attention.py` explains each field.
"""

import itertools
from collections.abc import Sequence

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework.config import COUNT, FRACTION, WHOLE, one_of
from gatework.task import Assets, DataRecord, Sweep
from skim import fields
from skim.data.tokens import Vocabulary
from skim.fields import VOCABULARY
from skim.qa import exported
from skim.qa.answerer import Answerer
from skim.qa.batches import Batch, QuestionBatches, collate
from skim.qa.dataset import check_dataset
from skim.qa.encoding import Encoder
from skim.qa.files import read_splits
from skim.qa.trial import trial as trial
from skim.readers import AttentionReader, BiDAF, Embedding

_READERS = {"attention": AttentionReader, "bidaf": BiDAF}

rules = fields.RULES | {
    "model.reader": one_of(*_READERS),
    "model.layers": COUNT,
    "model.character_filters": WHOLE,
    "model.highway_layers": WHOLE,
    "model.max_answer_words": COUNT,
    "train.skim_from": FRACTION,
}

export_fields, program = fields.export_fields, exported.program


def sweep(config: ConfigDict, values: Sequence[float]) -> Sweep:
    """See `gatework.task.Dialled`."""
    return Sweep(fields.thresholds(config, values), "f1", 100)


def guess_assets(config: ConfigDict) -> Assets:
    """See `gatework.task.Plannable`."""
    return fields.full_vocabulary(config)


def batch_shapes(config: ConfigDict, devices: int) -> Batch:
    """See `gatework.task.Plannable`."""
    return jax.tree.map(
        lambda row: jax.ShapeDtypeStruct((config.train.batch_size, *row.shape[1:]), row.dtype),
        collate([], 1, config.data.max_train_tokens),
    )


def open_data(config: ConfigDict, trained_on: DataRecord | None) -> QuestionBatches:
    """See `gatework.task.Task`."""
    options = config.data
    found = read_splits(options.path, options.tfds_dir, options.encoding)
    known = trained_on.fingerprint if trained_on else None
    splits, fingerprint = check_dataset(found, options.path, options.val_fraction, known)
    questions = [] if trained_on else splits["train"]
    texts = itertools.chain({q.context for q in questions}, (q.question for q in questions))
    vocabulary, initial_params = fields.open_vocabulary(config, trained_on, texts, options.path)
    data = QuestionBatches(
        splits,
        Encoder(vocabulary),
        DataRecord({VOCABULARY: vocabulary.to_bytes()}, fingerprint),
        initial_params,
        **fields.batching(config),
    )
    if not trained_on and "val" in splits:
        data.examples("val")  # A passage that is too long must not end a run half-way.
    return data


def build_model(config: ConfigDict, assets: Assets, mesh: Mesh) -> Answerer:
    """See `gatework.task.Task`."""
    options, vocabulary = config.model, Vocabulary.from_bytes(assets[VOCABULARY])
    embedding = Embedding(
        len(vocabulary),
        options.embedding_features,
        # Moving the training words' vectors would part them from those of unseen words.
        trainable=not config.data.glove,
        scale=options.embedding_scale,
        filters=options.character_filters,
        highway_layers=options.highway_layers,
        dropout_rate=options.dropout_rate,
    )
    network = _READERS[options.reader](
        embedding,
        options.features,
        fields.small_features(config),
        options.layers,
        options.dropout_rate,
        **fields.compute(config, mesh),
    )
    return Answerer(
        network,
        mesh,
        Encoder(vocabulary),
        config.data.encoding,
        fields.steering(config),
        int(config.train.skim_from * config.train.steps),
        options.threshold,
        options.max_answer_words,
        config.train.eval_batch_size,
    )
