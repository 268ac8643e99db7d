"""Races fairseq on one of its own models: translating warm, as a whole command, and training.

    python benchmarks/convs2s_fairseq.py --fairseq=VENV --model=FOLDER --data=FOLDER

VENV is an existing environment with fairseq 0.12, sacremoses and subword-nmt. The model's folder
holds `model.pt`, `dict.de.txt`, `dict.en.txt` and `bpecodes`; fairseq unpickles it without
protection, so it must be trusted. The data is Multi30k's raw files. Markdown tables go to stdout.
"""

import argparse
import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timing import print_row, race

import gatework
from convs2s.text import tokenisers
from gatework import textfiles, workdir

GATEWORK = [sys.executable, "-m", "gatework"]
PEER_BATCHES = (64, 128, 256)
WARM_STEPS, TIMED_STEPS = 25, 125


def main() -> None:
    """Prints the tables."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("fairseq", "model", "data"):
        parser.add_argument(f"--{name}", required=True, type=lambda p: pathlib.Path(p).absolute())
    # Commands come first: a child's peak memory counts its parent's, which grows in `warm`.
    parts = {"command": command, "warm": warm, "training": training}
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = pathlib.Path(scratch)
        args.workdir = args.scratch / "imported"
        run([*GATEWORK, "import", "fairseq", args.model, "--workdir", args.workdir])
        for name, part in parts.items():
            if args.only in (None, name):
                part(args)
                print()


def read(folder: pathlib.Path, name: str) -> list[str]:
    """The lines of a file of the dataset, gzipped or not."""
    return list(textfiles.sentences(workdir.absolute(min(folder.glob(f"{name}*"))), "utf-8"))


def run(words: Sequence[Any]) -> tuple[float, float, str]:
    """A process's seconds, its peak memory in GB, and its output."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if status:
        raise RuntimeError(text)
    return seconds, usage.ru_maxrss * 1024 / 1e9, text


def warm(args: argparse.Namespace) -> None:
    """Raw text to raw text through each one's Python interface."""
    peer = subprocess.Popen(
        [
            args.fairseq / "bin/python",
            pathlib.Path(__file__).parent / "fairseq_peer.py",
            args.model,
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    predictor = gatework.load(args.workdir)

    def theirs(calls: list[list[str]], beam: int, batch: int) -> list[str]:
        texts = []
        for call in calls:
            request = json.dumps({"texts": call, "beam": beam, "batch": batch})
            print(request, file=peer.stdin, flush=True)
            texts += json.loads(next(line for line in peer.stdout if line.startswith("="))[1:])
        return texts

    def ours(calls: list[list[str]], beam: int) -> list[str]:
        return [answer["text"] for call in calls for answer in predictor.predict(call, beam=beam)]

    test, val = read(args.data, "test_2016_flickr.de"), read(args.data, "val.de")
    joined = [" ".join(val[i : i + 4]) for i in range(0, 400, 4)]
    singles = [[text] for text in test[:50]]
    print_row("Input", "Beam", "fairseq, ms", "Ours, ms", "Gain", "Same text", header=True)
    for name, calls, beam in [
        ("1,000 test sentences", [test], 5),
        ("1,000 test sentences", [test], 1),
        ("One sentence, mean of 50", singles, 5),
        ("One sentence, mean of 50", singles, 1),
        ("300 validation sentences", [val[:300]], 12),
        ("20 validation sentences", [val[:20]], 3),
        ("100 runs of four sentences", [joined], 5),
    ]:
        batches = PEER_BATCHES if len(calls[0]) > PEER_BATCHES[0] else PEER_BATCHES[:1]
        rivals = {batch: functools.partial(theirs, calls, beam, batch) for batch in batches}
        times = race({"ours": functools.partial(ours, calls, beam), **rivals}, rounds=3)
        mine, best = times.pop("ours") / len(calls), min(times.values()) / len(calls)
        same = list(map(str.__eq__, ours(calls, beam), theirs(calls, beam, 128)))
        cells = f"{1e3 * best:.1f}", f"{1e3 * mine:.1f}", f"{best / mine:.2f}x"
        print_row(name, beam, *cells, f"{sum(same)} of {len(same)}")
    peer.communicate()


def command(args: argparse.Namespace) -> None:
    """Whole processes at beam 5, with no compilation cache."""
    lines = [*read(args.data, "test_2016_flickr.de"), *read(args.data, "val.de")]
    lines += read(args.data, "train.de")
    file = args.scratch / "input.txt"
    theirs = [args.fairseq / "bin/fairseq-interactive", args.model, "--input", file, "--cpu"]
    theirs += ["--path", args.model / "model.pt", "-s", "de", "-t", "en", "--buffer-size", 3000]
    theirs += ["--tokenizer", "moses", "--bpe", "subword_nmt", "--batch-size", 128]
    theirs += ["--bpe-codes", args.model / "bpecodes"]
    ours = [*GATEWORK, "predict", "--workdir", args.workdir, file]
    print_row("Sentences", "fairseq, s", "Ours, s", "Gain", "fairseq, GB", "Ours, GB", header=True)
    for count in (3000, 1):
        file.write_text("\n".join(lines[:count]) + "\n", "utf-8")
        rounds = [(*run(theirs)[:2], *run(ours)[:2]) for _ in range(3)]
        slow, heavy, fast, light = map(statistics.median, zip(*rounds, strict=True))
        cells = f"{slow:.1f}", f"{fast:.1f}", f"{slow / fast:.2f}x", f"{heavy:.2f}", f"{light:.2f}"
        print_row(f"{count:,}", *cells)


def training(args: argparse.Namespace) -> None:
    """Both `train` commands, on the same tokens, architecture, batch size and optimizer."""
    text = tokenisers.from_assets(workdir.read(args.workdir).data.assets)
    for language, tokeniser in (("de", text.source), ("en", text.target)):
        pieces = (tokeniser.split(line) for line in read(args.data, f"train.{language}"))
        lines = "".join(" ".join(line) + "\n" for line in pieces)
        (args.scratch / f"train.{language}").write_text(lines, "utf-8")
    binary, steps = args.scratch / "binary", WARM_STEPS + TIMED_STEPS
    prepare = [args.fairseq / "bin/fairseq-preprocess", "-s", "de", "-t", "en", "--destdir", binary]
    prepare += ["--srcdict", args.model / "dict.de.txt", "--tgtdict", args.model / "dict.en.txt"]
    run([*prepare, "--trainpref", args.scratch / "train"])

    def theirs() -> float:
        flags = f"""--arch fconv_iwslt_de_en --optimizer adam --lr 1e-3 --clip-norm 1 --dropout 0.2
            --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 2000 --cpu
            --max-update {steps} --log-interval {WARM_STEPS} --log-format json --no-save
            --disable-validation"""
        log = run([args.fairseq / "bin/fairseq-train", binary, *flags.split()])[2].splitlines()
        rows = [json.loads(line.split("|")[-1]) for line in log if "| train_inner |" in line]
        return statistics.harmonic_mean(float(row["wps"]) for row in rows[1:])

    def ours() -> float:
        folder = pathlib.Path(tempfile.mkdtemp(dir=args.scratch))
        fields = {"data.path": args.data, "init.from_workdir": args.workdir, "train.log_every": 1}
        # The last step is logged only after its evaluation, so it is not counted.
        flags = [f"--config.{k}={v}" for k, v in (fields | {"train.steps": steps + 1}).items()]
        run([*GATEWORK, "train", "--config=convs2s/parallel", "--workdir", folder, *flags])
        events = EventAccumulator(str(folder / workdir.TENSORBOARD)).Reload().Scalars("tokens")
        seconds = events[steps - 1].wall_time - events[WARM_STEPS - 1].wall_time
        return sum(event.value for event in events[WARM_STEPS:steps]) / seconds

    slow, fast = map(statistics.median, zip(*((theirs(), ours()) for _ in range(3)), strict=True))
    print_row("fairseq, target tokens/s", "Ours", "Gain", header=True)
    print_row(f"{slow:,.0f}", f"{fast:,.0f}", f"{fast / slow:.2f}x")


if __name__ == "__main__":
    main()
