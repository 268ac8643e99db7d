"""Parses the `gatework` command, and turns a failure into one message and an exit status."""

import argparse
import logging
import os
import pathlib
import sys
from collections.abc import Sequence

from gatework import commands, failures
from gatework.targets import CHIPS

_OVERRIDE = "--config."
_OVERRIDE_HELP = "Any config field can be set with --config.SECTION.FIELD=VALUE."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, or 2 for a user's mistake, or 1 for a failed check or run."""
    log = logging.getLogger("gatework")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.INFO)
    # They would print a traceback for each damaged array or refused request, which we report.
    for library in ("asyncio", "gcsfs"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        status = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush again at exit, and fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        message = failures.message_for(error)
        is_expected = message or isinstance(error, ValueError | OSError | FloatingPointError)
        if not is_expected or os.environ.get("GATEWORK_TRACEBACK"):
            raise
        print(f"gatework: {message or error}", file=sys.stderr)
        return 1 if isinstance(error, FloatingPointError) else 2
    except KeyboardInterrupt:
        return 130
    return status or 0


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """A command's arguments, with its `--config.` flags as `overrides`."""
    overrides, others, words = {}, [], iter(argv)
    for word in words:
        if not word.startswith(_OVERRIDE):
            others.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        overrides[key] = value if equals else next(words, "--")
        if not equals and overrides[key].startswith("--"):
            raise ValueError(f"{word} needs a value: {word}=VALUE.")
    return _parser().parse_args(others, argparse.Namespace(overrides=overrides))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gatework", description="Train and run gated models.")
    verbs = parser.add_subparsers(required=True, metavar="COMMAND")
    verbs.add_parser("configs", help="list the bundled configs").set_defaults(
        run=commands.list_configs
    )

    configured = argparse.ArgumentParser(add_help=False)
    configured.add_argument("--config", required=True, help="a bundled config's name, or a file")
    spanning = argparse.ArgumentParser(add_help=False)
    spanning.add_argument("--distributed", action="store_true", help="join the other hosts")
    spanning.add_argument("--coordinator-address", help="HOST:PORT of process 0, if not detected")
    spanning.add_argument("--num-processes", type=int, help="if not detected")
    spanning.add_argument("--process-id", type=int, help="from 0, if not detected")

    train = verbs.add_parser(
        "train", parents=[configured, spanning], help="train, or resume", epilog=_OVERRIDE_HELP
    )
    train.add_argument("--workdir", required=True, help="the run's folder")
    train.set_defaults(run=commands.train)

    check = verbs.add_parser("check", parents=[spanning], help="try this machine's devices")
    check.add_argument("--workdir", help="where to save and resume (default: a temporary folder)")
    check.add_argument("--tasks", type=_words, default=[], help="as in vmoe,skim (default: all)")
    check.set_defaults(run=commands.check)

    restoring = argparse.ArgumentParser(add_help=False)
    restoring.add_argument("--workdir", required=True, help="a trained run's folder")
    restoring.add_argument("--checkpoint", default="best", help="best (default), latest or a step")

    evaluate = verbs.add_parser(
        "eval", parents=[restoring, spanning], help="measure a model", epilog=_OVERRIDE_HELP
    )
    evaluate.add_argument("--split", help="train, val or test (default: test, else val)")
    evaluate.set_defaults(run=commands.evaluate)

    fewshot = verbs.add_parser(
        "fewshot", parents=[restoring], help="probe a model's features", epilog=_OVERRIDE_HELP
    )
    fewshot.add_argument(
        "--shots", type=_integers, default=[5], help="examples per class, as in 1,5,10 (default: 5)"
    )
    fewshot.set_defaults(run=commands.fewshot)

    predict = verbs.add_parser(
        "predict", parents=[restoring], help="answer for each input", epilog=_OVERRIDE_HELP
    )
    predict.add_argument(
        "files", nargs="*", metavar="FILE", help="files or folders; for text, stdin by default"
    )
    predict.add_argument("--out", type=pathlib.Path, help="write a .csv or .txt, not JSON lines")
    predict.set_defaults(run=commands.predict)

    frontier = verbs.add_parser(
        "frontier", parents=[restoring], help="sweep a model's dial", epilog=_OVERRIDE_HELP
    )
    frontier.add_argument("--split", help="train, val or test (default: val)")
    frontier.add_argument(
        "--values", type=_numbers, default=[], help="capacities, thresholds or beams, as in 1,0.5"
    )
    frontier.add_argument(
        "--max-drop", type=float, help="pick the fastest within this loss; 0.01 is one point"
    )
    frontier.add_argument("--save", action="store_true", help="make that the workdir's default")
    frontier.add_argument(
        "--plot", "--out", type=pathlib.Path, help="a .png file (default: in the workdir)"
    )
    frontier.set_defaults(run=commands.frontier)

    explain = verbs.add_parser(
        "explain", parents=[restoring], help="show where the compute went", epilog=_OVERRIDE_HELP
    )
    explain.add_argument(
        "files", nargs="*", metavar="FILE", help="as for predict; or else held-out examples"
    )
    explain.add_argument("--out", type=pathlib.Path, required=True, help="the .html file to write")
    explain.set_defaults(run=commands.explain)

    export = verbs.add_parser(
        "export", parents=[restoring], help="write a jax.export artifact", epilog=_OVERRIDE_HELP
    )
    export.add_argument("--out", required=True, help="the file to write; others go beside it")
    export.add_argument("--batch-size", type=int, help="fix it (default: any)")
    export.add_argument("--length", type=int, help="most tokens of a passage or a source sentence")
    export.set_defaults(run=commands.export)

    plan = verbs.add_parser(
        "plan", parents=[configured], help="size a run up, without devices", epilog=_OVERRIDE_HELP
    )
    plan.add_argument("--devices", type=int, help="chips in all (default: mesh.expert)")
    plan.add_argument("--chip", default="v5e", help=f"{', '.join(CHIPS)} (default: v5e)")
    plan.add_argument("--compile", action="store_true", help="run XLA's compiler, for a GPU")
    plan.set_defaults(run=commands.plan)

    convert = verbs.add_parser("convert", help="pack images, or TFRecords, as array_record")
    convert.add_argument(
        "source", metavar="FOLDER", help="of class folders, or with a dataset_info.json"
    )
    convert.add_argument("--tfds-dir", required=True, help="where to put NAME/VERSION")
    convert.add_argument("--name", help="for images: the NAME (default: the folder's)")
    convert.add_argument(
        "--val-fraction",
        type=float,
        help="for images without a val split: the share to hold out (default: 0.1, up to 50,000)",
    )
    convert.set_defaults(run=commands.convert)

    # Each importer declares its own flags, and is loaded only once it is named.
    importing = verbs.add_parser("import", help="turn foreign weights into a workdir")
    importing.add_argument("importer", metavar="FORMAT", help="vit, vmoe or fairseq")
    importing.add_argument(
        "words", nargs=argparse.REMAINDER, help="SOURCE --workdir=DIR; see `import FORMAT --help`"
    )
    importing.set_defaults(run=commands.import_model)
    return parser


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _integers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,5,10") from None


def _numbers(text: str) -> list[float]:
    try:
        return [int(word) if word.strip().isdigit() else float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,0.5") from None
