"""Checks `gatework plan`: that every bundled config lowers, its traffic, and its memory figure.

    python benchmarks/plans.py [lowering] [traffic] [memory]

Markdown tables go to stdout. Nothing runs on an accelerator.
"""

import argparse
from typing import Any

import jax
from ml_collections import ConfigDict
from timing import print_row

import gatework
from gatework import mesh as meshes
from gatework import task as tasks
from gatework.planning import planner
from gatework.training.state import Stepper

SIMULATED_DEVICES = 8
LARGE = ("vmoe/l16", "vmoe/h14", "vmoe/15b")
# Settings whose float32 step compiles on the simulated devices.
COMPILED: list[tuple[str, dict[str, Any]]] = [
    ("vmoe/cifar10", {"train.batch_size": 512}),
    ("vmoe/s32_imagenet", {"train.batch_size": 256}),
    ("vmoe/b16_cifar10", {"train.batch_size": 128}),
    ("vmoe/b16_cifar10", {"train.batch_size": 128, "compute.remat": True}),
    ("vmoe/b16_cifar10", {"train.batch_size": 128, "mesh.shard_params": True}),
    ("vmoe/b16_cifar10", {"train.batch_size": 512, "train.accumulate": 4}),
    ("skim/imdb", {}),
    ("convs2s/multi30k", {}),
    ("convs2s/wmt14_en_de", {}),
]


def config_of(name: str, fields: dict[str, Any]) -> ConfigDict:
    """A bundled config. One that leaves its architecture open takes that of B/16."""
    config = gatework.config.load(name)
    if name == "vmoe/finetune":
        tasks.find(config).inherit(config, gatework.config.load("vmoe/b16_imagenet21k"))
    gatework.config.override(config, fields)
    return config


def lowering() -> None:
    """Plans each config for a TPU and for a GPU, which lowers its step for each."""
    print_row("Config", "Devices", "Parameters", "GB per device", "Bound on v5e, s", header=True)
    for name in gatework.config.bundled():
        pod = config_of(name, {}).mesh.expert > 1
        for devices in (32, 256) if name in LARGE else (32,) if pod else (8,):
            tpu, _ = (gatework.plan(config_of(name, {}), devices, c) for c in ("v5e", "h100"))
            memory, bound = tpu["memory_per_device"]["total"] / 1e9, tpu["step_seconds_at_least"]
            print_row(name, devices, f"{tpu['parameters']:,}", f"{memory:.3g}", f"{bound:.2g}")


def traffic() -> None:
    """All-to-all megabytes per device, for B/16 with 16 images on each."""
    counts = (8, 32, 256)
    print_row("Experts", *(f"{devices} devices" for devices in counts), header=True)
    for experts in (8, 32):
        cells = []
        for devices in counts:
            fields = {"model.num_experts": experts, "mesh.expert": min(experts, devices)}
            config = config_of("vmoe/b16_imagenet21k", fields | {"train.batch_size": 16 * devices})
            cells.append(
                f"{gatework.plan(config, devices)['all_to_all_bytes_per_device'] / 1e6:.1f}"
            )
        print_row(experts, *cells)


def memory() -> None:
    """The estimate against XLA's analysis of the same step, compiled for simulated CPUs."""
    print_row("Config", "Changes", "Plan, MB", "XLA, MB", "Ratio", "Without the state", header=True)
    for name, fields in COMPILED:
        config = config_of(name, fields | {"compute.dtype": "float32"})
        config, planned, batch = planner.sketch(config, SIMULATED_DEVICES)
        estimate = planner.memory_per_device(planned, batch)
        task, mesh = tasks.find(config), meshes.for_training(config.mesh.expert)
        stepper = Stepper(config, task.build_model(config, task.guess_assets(config), mesh), mesh)
        xla = stepper.trace(batch).lower().compile().memory_analysis()
        total = xla.argument_size_in_bytes + xla.temp_size_in_bytes
        total += xla.output_size_in_bytes - xla.alias_size_in_bytes
        ratios = estimate["total"] / total, estimate["working"] / xla.temp_size_in_bytes
        sizes = (f"{size / 1e6:.0f}" for size in (estimate["total"], total))
        changes = ", ".join(f"{key}={value}" for key, value in fields.items())
        print_row(name, changes, *sizes, *(f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    """Prints the tables named on the command line."""
    tables = {table.__name__: table for table in (lowering, traffic, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"{', '.join(tables)} (default: all)")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", SIMULATED_DEVICES)
    for name in parser.parse_args().tables or tables:
        tables[name]()
        print()


if __name__ == "__main__":
    main()
