"""Calls fairseq, which lives in an environment of its own."""

import argparse
import contextlib
import json
import pathlib
import subprocess
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def serving(args: argparse.Namespace, model: pathlib.Path) -> Iterator[Callable[..., Any]]:
    """Gives `call(name, **arguments)` for the functions of `fairseq_peer.py`, on a warm model."""
    script = pathlib.Path(__file__).with_name("fairseq_peer.py")
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (args.workdir / "fairseq.log").open("w") as log,
        subprocess.Popen([args.fairseq / "bin/python", script, model], stderr=log, **pipes) as peer,
    ):

        def call(name: str, **arguments: Any) -> Any:
            print(json.dumps([name, arguments]), file=peer.stdin, flush=True)
            for line in peer.stdout:
                if line.startswith("="):
                    return json.loads(line[1:])
            raise SystemExit(f"fairseq failed; see {log.name}.")

        yield call


def command(args: argparse.Namespace, name: str, *words: Any) -> list[Any]:
    """The words of `fairseq-NAME`, from German to English."""
    return [args.fairseq / f"bin/fairseq-{name}", *words, "-s", "de", "-t", "en"]


def preprocess(args: argparse.Namespace, model: pathlib.Path, folder: pathlib.Path) -> list[Any]:
    """The command that turns the pieces in `folder` into fairseq's files, in the same folder."""
    words = ["--srcdict", model / "dict.de.txt", "--tgtdict", model / "dict.en.txt"]
    return command(args, "preprocess", *words, "--trainpref", folder / "train", "--destdir", folder)
