"""`gatework train` as a whole process, with nothing compiled beforehand.

The long runs take about five minutes each on 2 CPU cores, and leave workdirs for other parts.
"""

import argparse
import itertools
import json
import pathlib
import shutil
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gatework
from convs2s.text import tokenisers
from gatework import workdir as workdirs
from races import fairseq_client, inputs, official, vmoe_modules
from races.processes import GATEWORK, run, write_lines
from races.rows import SKIM_TRAINING, Ratio, Row

_TWIN_STEPS = 100
_FAIRSEQ_STEPS, _FAIRSEQ_INTERVAL = 100, 25


class _Run(NamedTuple):
    """A finished run, whose loop's clock stood still as it compiled, evaluated and saved."""

    row: Row
    workdir: pathlib.Path
    intervals: list[tuple[int, float, float]]  # The last step, seconds, and those spent on input.

    def in_steps(self, last: float = float("inf")) -> float:
        """The seconds of the steps up to `last`, without the wait for input."""
        return sum(seconds - wait for step, seconds, wait in self.intervals if step <= last)

    def long_row(self) -> Row:
        """With the share of the whole process that went into steps."""
        return self.row.against("its steps alone", self.in_steps(), 0.9)


def vmoe(args: argparse.Namespace) -> Iterator[Row]:
    """The demo, and CIFAR-10 against the official model's gradient alone."""
    official.put_on_path(args)
    yield _train(args, "demo", "vmoe/mnist5k", {}).row.against("3 minutes", 180)
    steps = round(2500 * args.steps)
    fields = {"data.path": inputs.find(args, "cifar10"), "train.steps": steps}
    done = _train(args, "cifar10", "vmoe/cifar10", fields)
    predictor = gatework.load(done.workdir)
    gradient = vmoe_modules.training_step(
        predictor.model.network, 32, predictor.config.train.batch_size
    )
    _, seconds, waited = map(sum, zip(*done.intervals, strict=True))
    row = done.long_row().against("official gradients alone", steps * gradient)
    yield row.also(Ratio("loop without input wait", 1 - waited / seconds, 0.95))


def skim(args: argparse.Namespace) -> Iterator[Row]:
    """IMDb, a user's table of its reviews, and a reader; the steps are held against a twin's."""
    fields = {"data.path": inputs.find(args, "imdb"), "train.steps": round(1000 * args.steps)}
    done = _train(args, "imdb", "skim/imdb", fields)
    yield done.long_row().also(_on_twin(args, done, "skim/imdb", fields, _TWIN_STEPS))

    examples = inputs.reviews(args, "train")[:5000]
    records = [json.dumps({"text": example.text, "label": example.label}) for example in examples]
    fields = {"data.path": write_lines(args.workdir / "table.jsonl", records)}
    fields |= {"train.steps": round(750 * args.steps), "train.patience": None}
    yield _train(args, "table", "skim/text", fields).long_row()

    fields = {"data.path": inputs.find(args, inputs.SQUAD_TRAIN), "train.skim_from": 0.0}
    done = _train(args, "reader", "skim/squad_attention", fields | {"train.steps": 80})
    yield done.row.also(_on_twin(args, done, "skim/squad_attention", fields, 30))


def convs2s(args: argparse.Namespace) -> Iterator[Row]:
    """Against `fairseq-train` on the same tokens, architecture, batch size and optimizer."""
    source = inputs.multi30k_model(args)
    fields = {"data.path": inputs.find(args, "multi30k"), "init.from_workdir": source}
    fields["train.steps"] = steps = round(700 * args.steps)
    done = _train(args, "multi30k", "convs2s/parallel", fields)
    tokens = steps * statistics.mean(
        row["tokens"] for row in _rows(done.workdir / workdirs.METRICS)
    )

    (folder := args.workdir / "pieces").mkdir(exist_ok=True)
    text = tokenisers.from_assets(workdirs.read(source).data.assets)
    for language, side in (("de", text.source), ("en", text.target)):
        lines = inputs.sentences(args, f"train.{language}")
        write_lines(folder / f"train.{language}", [" ".join(side.split(line)) for line in lines])
    run(fairseq_client.preprocess(args, args.fairseq_model, folder))
    flags = f"""--arch fconv_iwslt_de_en --optimizer adam --lr 1e-3 --clip-norm 1 --dropout 0.2
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 2000 --no-save
        --max-update {_FAIRSEQ_STEPS} --log-interval {_FAIRSEQ_INTERVAL} --log-format json
        --disable-validation"""
    log = run(fairseq_client.command(args, "train", folder, *flags.split())).output.splitlines()
    logged = [json.loads(line.split("|")[-1]) for line in log if "| train_inner |" in line]
    theirs = statistics.harmonic_mean(float(row["wps"]) for row in logged[1:])
    yield done.long_row().also(Ratio("fairseq's steps", tokens / done.in_steps() / theirs, 1.5))


def _on_twin(
    args: argparse.Namespace, done: _Run, config: str, fields: Mapping[str, Any], steps: int
) -> Ratio:
    """The plain twin's time over ours, for the same first `steps`."""
    fields = {**fields, "model.skim": False, "train.steps": steps}
    twin = _train(args, f"{done.workdir.name}-twin", config, fields)
    return Ratio("twin's steps", twin.in_steps() / done.in_steps(steps), SKIM_TRAINING)


def _train(args: argparse.Namespace, name: str, config: str, fields: Mapping[str, Any]) -> _Run:
    shutil.rmtree(workdir := args.workdir / name, ignore_errors=True)
    flags = [f"--config.{key}={value}" for key, value in fields.items()]
    finished = run([*GATEWORK, "train", f"--config={config}", f"--workdir={workdir}", *flags])
    intervals, flops = [], 0.0
    for before, row in itertools.pairwise([{"step": 0}, *_rows(workdir / workdirs.SPEED)]):
        seconds = (row["step"] - before["step"]) / row["steps_per_second"]
        intervals.append((row["step"], seconds, seconds * row["input_wait"]))
        flops += seconds * row["flops_per_second"]
    compiling = sum(row["compile_seconds"] for row in _rows(workdir / workdirs.SPEED))
    work = f"`{config}`, {finished.result['step']:,} steps"
    return _Run(
        Row(work, finished.seconds, compiling, finished.peak_bytes, flops), workdir, intervals
    )


def _rows(file: pathlib.Path) -> list[dict[str, float]]:
    return list(map(json.loads, file.read_text().splitlines()))
