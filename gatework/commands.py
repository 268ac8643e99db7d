"""What each command does. Results go to stdout as JSON; progress and messages go to stderr."""

import argparse
import contextlib
import json
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gatework
from gatework import config as configs
from gatework.outputs import write_csv, write_lines


def _restoring(args: argparse.Namespace) -> dict[str, Any]:
    return {"checkpoint": args.checkpoint, "overrides": args.overrides}


def _checked_output(flag: str, path: pathlib.Path, suffixes: Sequence[str]) -> str:
    """The suffix of `path`, which must be one of these."""
    if not (path.suffix.lower() in suffixes and path.parent.is_dir()):
        kinds = " or ".join(suffixes)
        raise ValueError(f"{flag} is {path}; name a {kinds} file in a folder that exists.")
    return path.suffix.lower()


def _check_no_input(args: argparse.Namespace) -> None:
    if args.out.resolve() in [pathlib.Path(file).resolve() for file in args.files]:
        raise ValueError(f"--out is {args.out}, which is also an input; name another file.")


def list_configs(args: argparse.Namespace) -> None:
    """`gatework configs`."""
    files = configs.bundled()
    for name, file in files.items():
        print(f"{name:{max(map(len, files))}}  {configs.summary(file)}")


def _config(args: argparse.Namespace) -> Any:
    config = configs.load(args.config)
    configs.override(config, args.overrides)
    return config


def _on_hosts(args: argparse.Namespace, run: Callable[[], Any], *, may_use_cpu: bool) -> Any:
    """Returns `run()`, called with the other hosts if there are any. One of them prints it."""
    from gatework import backends, hosts

    place = args.coordinator_address, args.num_processes, args.process_id
    if not args.distributed and any(value is not None for value in place):
        raise ValueError(
            "--coordinator-address, --num-processes and --process-id need --distributed."
        )
    if not args.distributed and may_use_cpu:
        backends.start_alone()
    elif not args.distributed and not backends.is_slice_worker():  # There, `run` refuses.
        backends.start_or_exit()
    with hosts.joined(*place) if args.distributed else contextlib.nullcontext():
        result = run()
    if hosts.is_leader():
        print(json.dumps(result))
    return result


def _start_alone() -> None:
    from gatework import backends  # It imports JAX, which `gatework --help` does without.

    backends.start_alone()


def _use_cpu() -> None:
    from gatework import backends

    backends.use_cpu()


def train(args: argparse.Namespace) -> None:
    """`gatework train`."""
    config = _config(args)
    _on_hosts(args, lambda: gatework.train(config, args.workdir), may_use_cpu=False)


def check(args: argparse.Namespace) -> int:
    """`gatework check`. Returns its exit status."""
    if args.overrides:
        raise ValueError("check takes no --config fields; it tries the defaults.")
    report = _on_hosts(args, lambda: gatework.check(args.workdir, args.tasks), may_use_cpu=False)
    return 0 if report["ok"] else 1


def plan(args: argparse.Namespace) -> None:
    """`gatework plan`."""
    _use_cpu()
    options = {"compile": args.compile, "read_data": "data.path" in args.overrides}
    config = _config(args)
    devices = config.mesh.expert if args.devices is None else args.devices
    print(json.dumps(gatework.plan(config, devices, args.chip, **options)))


def convert(args: argparse.Namespace) -> None:
    """`gatework convert`."""
    from gatework.data.conversion import convert_folder

    print(json.dumps(convert_folder(args.source, args.tfds_dir, args.name, args.val_fraction)))


def evaluate(args: argparse.Namespace) -> None:
    """`gatework eval`."""
    _on_hosts(
        args,
        lambda: gatework.evaluate(args.workdir, args.split, **_restoring(args)),
        may_use_cpu=True,
    )


def fewshot(args: argparse.Namespace) -> None:
    """`gatework fewshot`."""
    _start_alone()
    print(json.dumps(gatework.fewshot(args.workdir, args.shots, **_restoring(args))))


def frontier(args: argparse.Namespace) -> None:
    """`gatework frontier`."""
    from gatework import workdir

    if args.plot:
        _checked_output("--plot", args.plot, [".png"])
    _start_alone()
    options = {"values": args.values, "max_drop": args.max_drop, "save": args.save}
    found = gatework.frontier(args.workdir, args.split, **options, **_restoring(args))
    print(found, file=sys.stderr)
    plot = args.plot or workdir.absolute(args.workdir) / workdir.FRONTIER
    try:
        plot.write_bytes(found.png())
    except OSError as error:  # The figures are worth more than their picture.
        print(f"Cannot write the plot ({error}); name another place with --plot.", file=sys.stderr)
        plot = None
    print(json.dumps(found.to_json() | {"plot": plot and str(plot)}))


def explain(args: argparse.Namespace) -> None:
    """`gatework explain`."""
    _checked_output("--out", args.out, [".html", ".htm"])
    _check_no_input(args)
    _start_alone()
    stdin = not sys.stdin.isatty()
    page = gatework.explain(args.workdir, args.files, stdin=stdin, **_restoring(args))
    args.out.write_text(page.html, "utf-8")
    print(json.dumps({"page": str(args.out)}))


def export(args: argparse.Namespace) -> None:
    """`gatework export`."""
    _use_cpu()
    options = {"batch_size": args.batch_size, "length": args.length}
    print(json.dumps(gatework.export(args.workdir, args.out, **options, **_restoring(args))))


def import_model(args: argparse.Namespace) -> None:
    """`gatework import`."""
    from gatework.importing import find_importer

    if args.overrides:
        raise ValueError("import takes no --config fields; give them to eval, predict or train.")
    parser = argparse.ArgumentParser(prog=f"gatework import {args.importer}")
    parser.add_argument(
        "path", metavar="SOURCE", help="the weights: a file, a folder or a hub name"
    )
    parser.add_argument("--workdir", required=True, help="a new or empty folder")
    find_importer(args.importer).add_arguments(parser)
    options = vars(parser.parse_args(args.words))
    _use_cpu()
    print(json.dumps(gatework.import_model(args.importer, options.pop("path"), **options)))


def predict(args: argparse.Namespace) -> None:
    """`gatework predict`."""
    suffix = args.out and _checked_output("--out", args.out, [".csv", ".txt"])
    # A CSV file keeps its input's columns, but plain lines would take the place of the input.
    if suffix == ".txt":
        _check_no_input(args)
    _start_alone()
    predictor = gatework.load(args.workdir, **_restoring(args))
    if suffix == ".csv":
        write_csv(predictor.tabulate_files(args.files), args.out)
    elif suffix == ".txt":
        write_lines(predictor.predict_files(args.files), args.out)
    else:
        for answer in predictor.predict_files(args.files):
            print(json.dumps(answer))
