"""Accuracy, FLOPs and time of a trained V-MoE against its capacity, with and without priority.

    python benchmarks/vmoe_capacity.py --workdir=RUN --plot=FILE.png

The test images are shuffled, since neighbours compete for slots, and a folder lists one class after
another. All settings take turns on each batch. The time is the model's, without reading or
compiling. A Markdown table goes to stdout.
"""

import argparse
import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from timing import print_row

import gatework
import vmoe_jax
from gatework import classification
from gatework import mesh as meshes
from vmoe_jax import task
from vmoe_jax.analysis.measures import classifier_of
from vmoe_jax.classifier import infer
from vmoe_jax.data.batches import Batch, collate, shapes

ROUTINGS = {"Plain": False, "Priority": True}


class Point(NamedTuple):
    """One setting, and its results per image."""

    routing: str
    capacity: float | None
    accuracy: float
    dropped: float
    gflop: float
    milliseconds: float


@functools.partial(jax.jit, static_argnums=0)
def classify(network: vmoe_jax.VMoE, params: Any, batch: Batch) -> tuple[jax.Array, Any]:
    """The number of right answers, and each block's drop rate."""
    logits, _, aux = infer(network, params, batch)
    # Asking a dropless model for it would add work that `predict` does not do.
    dropped = aux.dropped if network.capacity_factor else np.zeros(aux.dropped.shape)
    return (logits.argmax(-1) == batch.labels).sum(), dropped


def measure(workdir: str, capacities: list[float], images: int, batch_size: int) -> list[Point]:
    """A point without a capacity, and then one for each routing and capacity."""
    predictor = gatework.load(workdir)
    model = classifier_of(predictor)
    splits, classes = task.labelled_examples(predictor.config)
    labels = classification.match_classes(classes, model.classes, predictor.config.data.path)
    examples = splits["test" if "test" in splits else "val"]
    order = np.random.default_rng(0).permutation(len(examples))[:images].tolist()
    rows = [(model.framing(examples[i][0]), labels[examples[i][1]]) for i in order]
    like = shapes(batch_size, model.framing)
    starts = range(0, len(rows) - batch_size + 1, batch_size)
    parts = [rows[start : start + batch_size] for start in starts]
    batches = [collate(part.__getitem__, len(part), like, remote=False) for part in parts]
    batches = jax.device_put(batches, meshes.batch_sharding(model.mesh))

    settings = [("Dropless", None), *((name, c) for name in ROUTINGS for c in capacities)]
    networks = [
        model.network.clone(capacity_factor=capacity, batch_priority=ROUTINGS.get(name))
        for name, capacity in settings
    ]
    results: list[list[Any]] = [[] for _ in settings]
    for batch in [batches[0], *batches]:  # The first turn compiles.
        for network, turns in zip(networks, results, strict=True):
            start = time.perf_counter()
            right, dropped = jax.device_get(classify(network, predictor.params, batch))
            turns.append((right, dropped, time.perf_counter() - start))

    points = []
    for setting, network, turns in zip(settings, networks, results, strict=True):
        right, dropped, seconds = (np.array(x) for x in zip(*turns[1:], strict=True))
        framing = model.framing
        flops = vmoe_jax.count_flops(network, framing.size, framing.channels, dropped.mean(0))
        accuracy, milliseconds = right.mean() / batch_size, 1e3 * np.median(seconds) / batch_size
        points.append(Point(*setting, accuracy, dropped.mean(), flops / 1e9, milliseconds))
    return points


def plot(points: list[Point]) -> Figure:
    """Each result against the capacity."""
    figure = Figure((9, 3), layout="constrained")
    panels = {
        "Test accuracy, %": lambda point: 100 * point.accuracy,
        "GFLOP per image": lambda point: point.gflop,
        "Milliseconds per image": lambda point: point.milliseconds,
    }
    for axes, (label, value) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, marker in zip(ROUTINGS, "os", strict=True):
            own = [point for point in points if point.routing == name]
            axes.plot([p.capacity for p in own], list(map(value, own)), marker=marker, label=name)
        axes.axhline(value(points[0]), color="grey", linestyle=":", label="Dropless")
        axes.set(xlabel="Capacity factor", ylabel=label)
    figure.axes[0].legend()
    return figure


def main() -> None:
    """Prints the table and draws the plot."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", required=True, help="a trained V-MoE, with its data in place")
    parser.add_argument("--plot", required=True, help="the picture to write")
    parser.add_argument("--capacities", type=float, nargs="+", default=[0.1, 0.25, 0.5, 0.75, 1])
    parser.add_argument("--images", type=int, default=1000, help="at most; only whole batches run")
    parser.add_argument("--batch-size", type=int, default=40)
    args = parser.parse_args()
    points = measure(args.workdir, args.capacities, args.images, args.batch_size)
    print_row("Routing", "Capacity", "Accuracy", "Dropped", "GFLOP", "ms", header=True)
    for name, capacity, accuracy, dropped, gflop, milliseconds in points:
        cells = f"{accuracy:.1%}", f"{dropped:.0%}", f"{gflop:.3g}", f"{milliseconds:.3g}"
        print_row(name, capacity or "", *cells)
    plot(points).savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
