"""`fconv_wmt_en_de` with 40,000 words on each side, against fairseq with the same weights.

The weights are fresh, and such a model never ends a sentence, so both get a fixed length.
"""

import argparse
import functools
import logging
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

import convs2s
import gatework
from convs2s import flops
from races import fairseq_client, inputs, predictors
from races.modules import compiled, raced
from races.processes import run, write_lines
from races.rows import LEVEL, Row

_WORDS, _LENGTH = 40_000, 23
_FAIRSEQ = {"fairseq": LEVEL}


def wmt(args: argparse.Namespace) -> Iterator[Row]:
    """`search` and the gradient under `jit`, and `load().predict`."""
    logging.getLogger("gatework").setLevel(logging.ERROR)  # Every answer reaches its cap.
    folder = _fresh_model(args)
    predictor = gatework.load(inputs.imported(args, folder, "wmt-imported"))
    model: Any = predictor.model
    network, shape = model.network, model.network.architecture
    folded = jax.jit(convs2s.fold_weight_norm)({"params": predictor.params})
    tokens = np.random.default_rng(0).integers(4, _WORDS, (13, _LENGTH + 1), np.int32)
    tokens[:, -1] = convs2s.EOS
    texts = [" ".join(model.tokenisers.source.symbols[t] for t in row[:-1]) for row in tokens]
    lengths = {"min_length": _LENGTH, "max_length": _LENGTH}

    def work(count: int, beam: int) -> float:
        each = np.full(count, _LENGTH + 1)
        return flops.count(shape, predictor.params, each, each, beam)

    with fairseq_client.serving(args, folder) as call:

        def theirs(count: int, beam: int) -> dict[str, Any]:
            options = {"beam": beam, "batch": count, "min_len": _LENGTH, "max_len_b": _LENGTH}
            return {"fairseq": functools.partial(call, "translate", texts=texts[:count], **options)}

        for count, beam in ((1, 5), (13, 1), (13, 12)):
            options = convs2s.SearchOptions(beam, **lengths)
            search = functools.partial(convs2s.search, network, options=options)
            ours, name = (
                compiled(search, folded, tokens[:count]),
                f"`search`, {count} x {_LENGTH} tokens, beam {beam}",
            )
            yield raced(name, work(count, beam), ours, theirs(count, beam), _FAIRSEQ, rounds=1)
        del ours, folded

        def loss(params: Any, tokens: jax.Array) -> jax.Array:
            logits = network.apply({"params": params}, tokens, tokens).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

        ours = compiled(jax.grad(loss), predictor.params, tokens)
        rival = {"fairseq": functools.partial(call, "gradient", tokens=tokens.tolist())}
        yield raced(f"Gradient, 13 x {_LENGTH} tokens", 3 * work(13, 1), ours, rival, _FAIRSEQ, 2)
        predict = functools.partial(predictor.predict, texts, **lengths)
        row, _ = predictors.raced("`load().predict`, beam 5", predict, theirs(13, 5), _FAIRSEQ, 2)
        yield row._replace(flops=work(13, 5))


def _fresh_model(args: argparse.Namespace) -> pathlib.Path:
    """Has fairseq save a model after one step that changes nothing."""
    folder = args.workdir / "wmt-fairseq"
    if not (folder / "model.pt").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for language in ("de", "en"):
            write_lines(folder / f"dict.{language}.txt", [f"w{n} 1" for n in range(4, _WORDS)])
            write_lines(folder / f"train.{language}", ["w4 w5"] * 16)
        run(fairseq_client.preprocess(args, folder, folder))
        flags = "--arch fconv_wmt_en_de --optimizer sgd --lr 0 --max-update 1 --max-tokens 100"
        flags += " --disable-validation --no-epoch-checkpoints --no-save-optimizer-state"
        run(fairseq_client.command(args, "train", folder, "--save-dir", folder, *flags.split()))
        (folder / "checkpoint_last.pt").rename(folder / "model.pt")
    return folder
