"""Start-up, `gatework predict` and `gatework eval`, as whole processes."""

import argparse
import json
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

from flax import serialization

import gatework
import vmoe_jax
from races import fairseq_client, inputs, official, official_peer
from races.processes import GATEWORK, raced, run, write_lines
from races.rows import LEVEL, Ratio, Row

_UNIT = "`import flax.linen`"


def start_up(args: argparse.Namespace) -> Iterator[Row]:
    """Each may take so many times as long as importing Flax."""
    python, sentence = (sys.executable, "-c"), _german(args, 1)
    for work, words, units in [
        ("`gatework --help`", [*GATEWORK, "--help"], 0.5),
        ("Importing the three families", [*python, "import convs2s, skim, vmoe_jax"], 1.5),
        ("Translating one sentence", _predict(inputs.multi30k_model(args), sentence), 5),
    ]:
        row, times = raced(work, 0, words, {_UNIT: [*python, "import flax.linen"]}, rounds=3)
        yield row.against(_UNIT, times[_UNIT], 1 / units)


def vmoe(args: argparse.Namespace) -> Iterator[Row]:
    """Against the shortest script that runs the official model on the same files."""
    official.put_on_path(args)
    predictor = gatework.load(workdir := inputs.trained(args, "cifar10"))
    saved = args.workdir / "official.msgpack"
    saved.write_bytes(serialization.msgpack_serialize(official.saved(predictor)))
    flops, test = (
        vmoe_jax.count_flops(predictor.model.network, 32),
        inputs.find(args, "cifar10/test"),
    )

    def theirs(path: Any) -> dict[str, list[Any]]:
        script = sys.executable, official_peer.__file__, saved
        return {f"official, {name}": [*script, name, path] for name in official_peer.DISPATCHERS}

    image = inputs.images(args)[0]
    row, times = raced("`predict`, one image", flops, _predict(workdir, image), theirs(image), 2)
    yield row.against_each(times, {"official": LEVEL})
    row, times = raced("`predict`, 10,000", 10_000 * flops, _predict(workdir, test), theirs(test))
    yield row.against_each(times, {"official": LEVEL})
    row, _ = raced("`eval`, 10,000", 10_000 * flops, _eval(workdir), {})
    yield row.against_each(times, {"official": LEVEL})


def skim(args: argparse.Namespace) -> Iterator[Row]:
    """Against the same commands on the plain twin."""
    ours, twin = (inputs.trained(args, name) for name in ("imdb", "imdb-twin"))
    examples, predictor = inputs.reviews(args, "test")[:10_000], gatework.load(ours)
    texts = [" ".join(example.text.split()) for example in examples]
    flops = 10 * inputs.skim_work(predictor, texts[:1000], predictor.predict(texts[:1000]))[0]
    for count, rounds in ((1, 3), (10_000, 1)):
        file = write_lines(args.workdir / "reviews.txt", texts[:count])
        work, rival = f"`predict`, {count:,} review(s)", {"twin": _predict(twin, file)}
        row, times = raced(work, flops * count / len(texts), _predict(ours, file), rival, rounds)
        yield row.against("twin", times["twin"])
    records = [json.dumps({"text": e.text, "label": e.label}) for e in examples[:3000]]
    data = f"--config.data.path={write_lines(args.workdir / 'reviews.jsonl', records)}"
    row, times = raced("`eval`, 3,000", 0.3 * flops, _eval(ours, data), {"twin": _eval(twin, data)})
    yield row.against("twin", times["twin"])


def convs2s(args: argparse.Namespace) -> Iterator[Row]:
    """At beam 5, against `fairseq-interactive` with batches of 128, which does not score."""
    workdir, model = inputs.multi30k_model(args), args.fairseq_model
    data = f"--config.data.path={inputs.find(args, 'multi30k')}"
    flops = run(_eval(workdir, data)).result["flops"]

    def theirs(file: pathlib.Path) -> dict[str, list[Any]]:
        words = [model, "--input", file, "--path", model / "model.pt", "--buffer-size", 3000]
        words += ["--tokenizer", "moses", "--bpe", "subword_nmt", "--bpe-codes", model / "bpecodes"]
        return {"fairseq": fairseq_client.command(args, "interactive", *words, "--batch-size", 128)}

    for count, rounds, target in ((1, 2, LEVEL), (3000, 1, 2)):
        file, work = _german(args, count), f"`predict`, {count:,} sentence(s)"
        row, times = raced(work, count * flops, _predict(workdir, file), theirs(file), rounds)
        first = times["fairseq"] / (row.seconds + row.compile_seconds)
        row = row.against("fairseq", times["fairseq"], target).also(
            Ratio("first time", first, target)
        )
        yield row.also(Ratio("1.5 GB", 1.5e9 / row.peak_bytes, LEVEL))
    row, times = raced(
        "`eval`, 1,000", 1000 * flops, _eval(workdir, data), theirs(_german(args, 1000))
    )
    yield row.against("fairseq", times["fairseq"])


def _german(args: argparse.Namespace, count: int) -> pathlib.Path:
    return write_lines(args.workdir / f"{count}.de", inputs.german(args)[:count])


def _predict(workdir: pathlib.Path, path: Any) -> list[Any]:
    return [*GATEWORK, "predict", "--workdir", workdir, path]


def _eval(workdir: pathlib.Path, *flags: str) -> list[Any]:
    return [*GATEWORK, "eval", "--workdir", workdir, *flags]
