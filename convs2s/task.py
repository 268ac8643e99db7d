"""The task "convs2s": reads a config into batches of pairs and a translator.

`configs/convs2s/parallel.py` explains each field.
"""

import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from convs2s import answers, exported
from convs2s.architecture import ARCHITECTURES, Architecture
from convs2s.data import files
from convs2s.data.dataset import ParallelData, make_splits
from convs2s.data.packing import Batch
from convs2s.hardware import Target
from convs2s.model import ConvS2S
from convs2s.symbols import FIRST_WORD
from convs2s.text import learning, tokenisers
from convs2s.translator import Translator
from convs2s.trial import trial as trial
from gatework import targets, workdir
from gatework.config import COUNT, FLAG, FRACTION, TEXT, one_of
from gatework.data.splitting import held_out_shares
from gatework.data.textfiles import ENCODING
from gatework.task import Assets, DataRecord, Setting, Sweep

log = logging.getLogger("gatework.convs2s")

_ARCHITECTURE = "architecture.json"
_PLANNED_WIDTH = 128  # Tokens in a row of four usual sentences.
_BEAMS = (1, 2, 3, 5, 8)
_SPLITS = ("train", "val", "test")
# Those of sacreBLEU that need neither a download nor another package.
_BLEU_TOKENISERS = ("13a", "intl", "zh", "char", "none")
_UNSPACED = {"zh": "zh", "ja": "char", "th": "char"}

rules = {
    "data.source": TEXT,
    "data.target": TEXT,
    **{f"data.{split}_name": TEXT for split in _SPLITS},
    "data.encoding": ENCODING,
    "data.val_fraction": FRACTION,
    "data.test_fraction": FRACTION,
    "data.vocabulary_size": COUNT.or_none(),
    "data.max_train_tokens": COUNT.or_none(),
    "model.architecture": one_of(*ARCHITECTURES),
    "model.encoder": TEXT.or_none(),
    "model.decoder": TEXT.or_none(),
    "model.attention": TEXT.or_none(),
    "model.features": COUNT.or_none(),
    "model.output_features": COUNT.or_none(),
    "model.tied": FLAG.or_none(),
    "model.source_positions": COUNT.or_none(),
    "model.target_positions": COUNT.or_none(),
    "model.dropout_rate": FRACTION,
    "loss.label_smoothing": FRACTION,
    "train.metric": one_of("bleu", "em", "loss"),
    "train.eval_tokeniser": one_of(*_BLEU_TOKENISERS).or_none(),
    "compute.dtype": one_of("float32", "bfloat16").or_none(),
    **{f"decode.{name}": rule for name, rule in answers.RULES.items()},
}

export_fields, program = exported.export_fields, exported.program


def sweep(config: ConfigDict, values: Sequence[float]) -> Sweep:
    """See `gatework.task.Dialled`."""
    settings = [
        Setting(
            {"beam": n}, {"decode.beam": n, "decode.nbest": min(config.decode.nbest, n)}, "beam"
        )
        for n in sorted(values or {*_BEAMS, config.decode.beam}, reverse=True)
    ]
    return Sweep(settings, "em" if config.train.metric == "em" else "bleu", 100)


def guess_assets(config: ConfigDict) -> Assets:
    """See `gatework.task.Plannable`: the source run's, or else the largest dictionaries."""
    words = list(map(str, range(FIRST_WORD, config.data.vocabulary_size or learning.LARGEST)))
    text = tokenisers.to_assets(tokenisers.Scheme("words", ("", "")), [words] * 2, [b""] * 2)
    shape = architecture_asset(_configured_architecture(config.model))
    return _inherited(config.init.from_workdir) or text | shape


def batch_shapes(config: ConfigDict, devices: int) -> Batch:
    """See `gatework.task.Plannable`."""
    rows = max(config.train.batch_size // _PLANNED_WIDTH, 1)
    tokens = jax.ShapeDtypeStruct((rows + -rows % devices, _PLANNED_WIDTH), np.int32)
    return Batch._make([tokens] * 4)


def open_data(config: ConfigDict, trained_on: DataRecord | None) -> ParallelData:
    """See `gatework.task.Task`."""
    if trained_on:
        return _open(config, trained_on.assets, trained_on.fingerprint)
    return _open(config, _inherited(config.init.from_workdir), None)


def reopen_data(config: ConfigDict, saved: DataRecord) -> ParallelData:
    """See `gatework.task.Resumable`."""
    return _open(config, saved.assets, None)


def build_model(config: ConfigDict, assets: Assets, mesh: Mesh) -> Translator:
    """See `gatework.task.Task`."""
    text = tokenisers.from_assets(assets)
    sizes = len(text.source.symbols), len(text.target.symbols)
    source, target = text.scheme.languages
    chip = targets.of_mesh(mesh)
    network = ConvS2S(
        *sizes,
        _saved_architecture(assets),
        config.model.dropout_rate,
        config.compute.dtype,
        Target(chip.platform, chip.fast_dtypes),
    )
    return Translator(
        network,
        mesh,
        text,
        assets,
        [name for name in (config.data.source, source) if name],
        config.data.encoding,
        config.decode.to_dict(),
        config.loss.label_smoothing,
        config.train.metric,
        config.train.eval_tokeniser or _UNSPACED.get(target.partition("_")[0].lower(), "13a"),
        config.train.batch_size,
    )


def architecture_asset(architecture: Architecture) -> dict[str, bytes]:
    """How a workdir keeps its architecture, so that a model trained from it can take that over."""
    return {_ARCHITECTURE: json.dumps(dataclasses.asdict(architecture)).encode()}


def _saved_architecture(assets: Assets) -> Architecture:
    return Architecture(**json.loads(assets[_ARCHITECTURE]))


def _configured_architecture(options: ConfigDict) -> Architecture:
    fields = (field.name for field in dataclasses.fields(Architecture))
    changes = {name: options[name] for name in fields if options[name] is not None}
    return dataclasses.replace(
        ARCHITECTURES[options.architecture], **{"attention": True, **changes}
    )


def _inherited(source: str) -> Assets | None:
    if not source:
        return None
    earlier = workdir.read(source)
    if _ARCHITECTURE not in earlier.data.assets:
        raise ValueError(f"init.from_workdir is {source}, which holds no ConvS2S model.")
    log.info("The architecture, tokenisers and dictionaries are those of %s.", source)
    return earlier.data.assets


def _open(config: ConfigDict, assets: Assets | None, trained_on: str | None) -> ParallelData:
    options = config.data
    shape = _saved_architecture(assets) if assets else _configured_architecture(config.model)
    stems = {split: options[f"{split}_name"] for split in _SPLITS}
    location = files.Location(
        options.path, options.source, options.target, stems, options.encoding, options.tfds_dir
    )
    known = tokenisers.read_scheme(assets).languages if assets else ()
    corpus = files.open_corpus(location, known)
    if tuple(known[::-1]) == corpus.languages != tuple(known):
        raise ValueError(
            f"data.source and data.target are swapped: the model translates {' to '.join(known)}."
        )
    splits = make_splits(corpus, held_out_shares(options), trained_on)
    if not assets:
        stride = -(-splits.train_size // learning.SAMPLE)
        pairs = itertools.islice(splits.readers["train"](), 0, None, stride)
        sample = [(pair.source, pair.target) for pair in pairs]
        learned = learning.learn_tokenisers(sample, corpus.languages, options.vocabulary_size)
        assets = learned | architecture_asset(shape)
    return ParallelData(
        splits.readers,
        DataRecord(assets, splits.fingerprint),
        tokenisers.from_assets(assets),
        shape,
        config.seed,
        config.train.batch_size,
        config.train.eval_batch_size,
        options.max_train_tokens,
    )
