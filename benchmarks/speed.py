"""Times each family through each interface, against its best peer or a stated baseline.

    python benchmarks/speed.py --data=FOLDER --workdir=DIR --vmoe=PATH --vision-transformer=PATH \
        --fairseq=VENV --fairseq-model=FOLDER [PART ...]

`docs/speed.md` explains the arguments and the table, which goes to stdout as Markdown. The exit
status is 1 if any ratio is under its target. Needs the extras "benchmarks", "demo" and "fairseq".
"""

import argparse
import importlib
import multiprocessing
import os
import pathlib
import traceback
from concurrent.futures import ProcessPoolExecutor

from races import rows

# Each is a function in `races`, and runs in a process of its own. The training runs come first,
# since they leave the workdirs that predictors and commands use.
PARTS = {
    "training.vmoe": "V-MoE: `train`",
    "training.skim": "Skim-RNN: `train`",
    "training.convs2s": "ConvS2S: `train`",
    "commands.start_up": "Start-up",
    "commands.vmoe": "V-MoE: `predict` and `eval`",
    "commands.skim": "Skim-RNN: `predict` and `eval`",
    "commands.convs2s": "ConvS2S: `predict` and `eval`",
    "predictors.vmoe": "V-MoE: `load().predict`",
    "predictors.skim": "Skim-RNN: `load().predict`",
    "predictors.convs2s": "ConvS2S: `load().predict`",
    "predictors.on_8_devices": "`load().predict` on 8 devices",
    "vmoe_modules.model": "V-MoE: `VMoE` under `jit`",
    "vmoe_modules.layer": "V-MoE: `MoE` under `jit`",
    "vmoe_modules.on_8_devices": "V-MoE: `VMoE` on 8 devices",
    "skim_modules.inference": "Skim-RNN: `SkimLSTM` under `jit`",
    "skim_modules.training": "Skim-RNN: its gradient",
    "skim_modules.on_8_devices": "Skim-RNN: `SkimLSTM` on 8 devices",
    "convs2s_modules.wmt": "ConvS2S: a WMT-size model",
}


def run_part(name: str, args: argparse.Namespace, matmul_rate: float) -> int:
    """Prints a part's rows as they come. Returns how many miss a target."""
    module, function = name.split(".")
    missed = 0
    for row in getattr(importlib.import_module(f"races.{module}"), function)(args):
        row.print(matmul_rate)
        missed += not row.holds
    return missed


def survey() -> tuple[str, float]:
    """What this machine is, and its FLOPs per second in a large matmul."""
    return importlib.import_module("races.modules").survey()


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    for name in ("data", "workdir", "vmoe", "vision-transformer", "fairseq", "fairseq-model"):
        parser.add_argument(f"--{name}", required=True, type=lambda p: pathlib.Path(p).absolute())
    parser.add_argument("--steps", type=float, default=1, help="multiplies those of the long runs")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)!r}.")
    args.workdir.mkdir(parents=True, exist_ok=True)
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ |= {
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",  # For fairseq.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # A part shares its GPU with its commands.
    }

    fresh, missed, failed = multiprocessing.get_context("spawn"), 0, []
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        machine, matmul_rate = pool.submit(survey).result()
        print(f"{machine}; its matmul rate is {matmul_rate / 1e9:,.0f} GFLOP/s.")
        for name in args.parts or PARTS:
            rows.print_header(PARTS[name])
            part = pool.submit(run_part, name, args, matmul_rate)
            if failure := part.exception():  # The other parts are still worth their time.
                traceback.print_exception(failure)
                failed.append(name)
            else:
                missed += part.result()
    if missed or failed:
        raise SystemExit(f"{missed} row(s) miss a target. Parts that failed: {failed}.")


if __name__ == "__main__":
    main()
