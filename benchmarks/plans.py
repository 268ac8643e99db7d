"""Checks `gatework plan`: the large configs, their traffic, and its memory figure.

    python benchmarks/plans.py [large] [traffic] [memory]

Markdown tables go to stdout. The last one needs the extra `gpu-compile`, and no GPU.
"""

import argparse
from typing import Any

import jax
from ml_collections import ConfigDict
from timing import print_row

import gatework
from gatework import task as tasks

LARGEST = ("vmoe/l16", "vmoe/h14", "vmoe/15b")
# Each config, its changes, and the GPUs that it is compiled for.
COMPILED: list[tuple[str, dict[str, Any], int, str]] = [
    ("vmoe/finetune", {}, 1, "t4"),
    ("vmoe/finetune", {}, 1, "a100"),
    ("vmoe/s32_imagenet", {}, 32, "a100"),
    ("vmoe/b16_imagenet21k", {}, 32, "h100"),
    ("vmoe/b16_imagenet_384", {"train.accumulate": 4}, 8, "a100"),
    ("vmoe/l16", {}, 32, "h100"),
    ("vmoe/h14", {}, 64, "a100"),
    ("vmoe/15b", {}, 256, "h100"),
    ("skim/imdb", {}, 1, "t4"),
    ("skim/squad_bidaf", {}, 1, "t4"),
    ("convs2s/multi30k", {}, 1, "t4"),
    ("convs2s/wmt14_en_de", {}, 8, "a100"),
]


def config_of(name: str, fields: dict[str, Any]) -> ConfigDict:
    """A bundled config. One that leaves its architecture open takes that of B/16."""
    config = gatework.config.load(name)
    if name == "vmoe/finetune":
        tasks.find(config).inherit(config, gatework.config.load("vmoe/b16_imagenet21k"))
    gatework.config.override(config, fields)
    return config


def large() -> None:
    """Plans each config that needs several devices for v5e, which lowers its step for a TPU."""
    print_row("Config", "Devices", "Parameters", "GB", "Hours", "Examples a second", header=True)
    for name in gatework.config.bundled():
        if config_of(name, {}).mesh.expert == 1 and "wmt" not in name:
            continue
        for devices in (32, 256) if name in LARGEST else (8,) if "wmt" in name else (32,):
            plan = gatework.plan(config_of(name, {}), devices, "v5e")
            print_row(
                f"`{name}`",
                devices,
                f"{plan['parameters']:,}",
                f"{plan['memory_per_device']['total'] / 1e9:.3g}",
                f"{plan['hours']:.3g}",
                f"{plan['examples_per_second']:,.0f}",
            )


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
    """The estimate of a device's memory against the figure of XLA's GPU compiler."""
    print_row("Config", "GPUs", "Estimate, GB", "Compiler, GB", "Ratio", header=True)
    for name, fields, devices, chip in COMPILED:
        config = config_of(name, fields)
        estimate, compiled = (
            gatework.plan(config, devices, chip, compile=compile)["memory_per_device"]["total"]
            for compile in (False, True)
        )
        label = ", ".join([f"`{name}`", *(f"`{key}={value}`" for key, value in fields.items())])
        sizes = (f"{size / 1e9:.3g}" for size in (estimate, compiled))
        print_row(label, f"{devices} {chip}", *sizes, f"{estimate / compiled:.2f}")


def main() -> None:
    """Prints the tables named on the command line."""
    tables = {table.__name__: table for table in (large, traffic, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"{', '.join(tables)} (default: all)")
    jax.config.update("jax_platforms", "cpu")
    for name in parser.parse_args().tables or tables:
        tables[name]()
        print()


if __name__ == "__main__":
    main()
