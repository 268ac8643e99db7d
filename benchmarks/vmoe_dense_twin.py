"""Trains V-MoE and its dense twin from scratch, at equal FLOPs and at equal time.

    python benchmarks/vmoe_dense_twin.py --data=FOLDER --workdir=DIR --plot=FILE.png

For each number of V-MoE steps, the twin gets as many steps as cost the same FLOPs, and then as many
as take the same time; the two training steps race first, to learn that ratio. Every run has a whole
schedule of its own, and its last checkpoint is tested. A Markdown table goes to stdout.
"""

import argparse
import copy
import json
import pathlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict
from timing import print_row, race

import gatework
from gatework import mesh as meshes
from gatework.training.state import Stepper
from vmoe_jax import task


class Cost(NamedTuple):
    """Of one training step."""

    flops: float
    seconds: float


def step_costs(configs: dict[str, ConfigDict]) -> dict[str, Cost]:
    """What a step of each config costs, with the times taken side by side."""
    data = task.open_data(configs["V-MoE"], None)
    flops, calls = {}, {}

    def stepping(stepper: Stepper, batch: Any) -> Callable[[], None]:
        state = stepper.initial_state("", {})

        def step() -> None:
            nonlocal state
            state, _ = jax.block_until_ready(stepper.step(state, batch, np.int32(0)))

        return step

    for name, config in configs.items():
        mesh = meshes.for_training(config.mesh.expert)
        model = task.build_model(config, data.record.assets, mesh)
        flops[name] = model.training_flops(data.batch_shapes())
        batch = jax.device_put(data.train_batch(0), meshes.batch_sharding(mesh))
        calls[name] = stepping(Stepper(config, model, mesh), batch)
    return {name: Cost(flops[name], t) for name, t in race(calls, seconds=1).items()}


def train(config: ConfigDict, steps: int, workdir: pathlib.Path) -> dict[str, float]:
    """The seconds that `gatework.train` takes, and the test accuracy."""
    config = copy.deepcopy(config)
    config.train.update(steps=steps, eval_every=steps, checkpoint_every=steps)
    start = time.perf_counter()
    gatework.train(config, workdir)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "accuracy": gatework.evaluate(workdir)["accuracy"]}


def plot(runs: list[dict[str, Any]]) -> Figure:
    """Accuracy against FLOPs and against time."""
    figure = Figure((8, 3.2), layout="constrained")
    panels = (
        ("tflop", "Training TFLOP", "Dense, equal FLOPs"),
        ("seconds", "Seconds of training, start-up included", "Dense, equal time"),
    )
    for axes, (cost, label, twin) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for arm in ("V-MoE", twin):
            points = [(run[cost], 100 * run["accuracy"]) for run in runs if run["arm"] == arm]
            axes.plot(*zip(*points, strict=True), marker="o", label=arm)
        axes.set(xlabel=label, ylabel="Test accuracy, %")
        axes.label_outer()
        axes.legend()
    return figure


def main() -> None:
    """Runs three arms for each budget."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="data.path, with a test split")
    parser.add_argument("--workdir", required=True, type=pathlib.Path, help="a new folder")
    parser.add_argument("--plot", required=True, help="the picture to write")
    parser.add_argument("--config", default="vmoe/cifar10")
    parser.add_argument("--steps", type=int, nargs="+", default=[500, 1500, 4500], help="of V-MoE")
    args = parser.parse_args()
    args.workdir.mkdir(parents=True)  # A run that resumed would seem to take no time.

    configs = {name: gatework.config.load(args.config) for name in ("V-MoE", "Dense")}
    for config in configs.values():
        config.data.path = args.data
    configs["Dense"].model.placement = "dense"
    costs = step_costs(configs)
    sparse, dense = costs.values()
    print(json.dumps({name: cost._asdict() for name, cost in costs.items()}), end="\n\n")
    arms = {
        "V-MoE": ("V-MoE", 1.0),
        "Dense, equal FLOPs": ("Dense", sparse.flops / dense.flops),
        "Dense, equal time": ("Dense", sparse.seconds / dense.seconds),
    }

    runs = []
    print_row("Model", "Steps", "TFLOP", "Seconds", "Accuracy", header=True)
    for budget in args.steps:
        for arm, (name, ratio) in arms.items():
            steps = round(budget * ratio)
            run = train(configs[name], steps, args.workdir / str(len(runs)))
            tflop = steps * costs[name].flops / 1e12
            runs.append({"arm": arm, "tflop": tflop, **run})
            print_row(arm, steps, f"{tflop:.1f}", f"{run['seconds']:.0f}", f"{run['accuracy']:.1%}")
    plot(runs).savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
