"""How far a trained V-MoE's routes and answers depend on the batch, in each dtype.

    python benchmarks/vmoe_rounding.py --workdir=RUN

Each held-out image is run alone and in a batch of 128, with the kernels of an accelerator that has
no cuDNN. A Markdown table goes to stdout.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from timing import print_row

import gatework
from gatework import compilation
from vmoe_jax import task
from vmoe_jax.classifier import scaled

BATCH = 128
MOST_IMAGES = 7 * BATCH


class Answers(NamedTuple):
    """The `probabilities [N, classes]`, and whether each expert was `chosen [N, L, T, E]`."""

    probabilities: np.ndarray
    chosen: np.ndarray


def answers(run: Any, params: Any, images: np.ndarray, rows: int) -> Answers:
    """Runs `images` in batches of `rows`."""
    parts = [run(params, batch) for batch in np.split(images, len(images) // rows)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def forward(network: Any, params: Any, pixels: jax.Array) -> Answers:
    """The answers for one batch."""
    logits, _, aux = network.apply({"params": params}, scaled(pixels), return_gates=True)
    return Answers(jax.nn.softmax(logits), aux.gates.swapaxes(0, 1) > 0)


def print_difference(name: str, one: Answers, other: Answers) -> None:
    """Prints a row of the table."""
    rerouted = (one.chosen != other.chosen).any(-1)
    relabelled = one.probabilities.argmax(-1) != other.probabilities.argmax(-1)
    largest = np.abs(one.probabilities - other.probabilities).max()
    print_row(
        name,
        f"{rerouted.mean():.2%}",
        rerouted.any((1, 2)).sum(),
        relabelled.sum(),
        f"{largest:.1g}",
    )


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", required=True, help="a trained V-MoE")
    predictor = gatework.load(parser.parse_args().workdir)
    data = task.open_data(predictor.config, None)
    photos = data.inputs("test" if "test" in data.splits else "val")
    count = min(len(photos) // BATCH * BATCH, MOST_IMAGES)
    order = np.random.default_rng(0).permutation(len(photos))[:count].tolist()
    images = np.stack([predictor.model.framing(photos[index]) for index in order])

    columns = "Routes changed", "Images with one", "Labels changed", "Largest change of probability"
    print_row(f"{count} images", *columns, header=True)
    batched = []
    for dtype, is_ours in (("float32", True), ("bfloat16", False), ("bfloat16", True)):
        network = predictor.model.network.clone(dtype=dtype, attention="xla", layout="buffers")
        function = functools.partial(forward, network)
        run = compilation.jit(function, predictor.model.mesh, is_inference=is_ours)
        batched.append(answers(run, predictor.params, images, BATCH))
        name = f"{dtype}, alone and in a batch of {BATCH}" + ("" if is_ours else ", by `jax.jit`")
        print_difference(name, answers(run, predictor.params, images, 1), batched[-1])
    print_difference("bfloat16 and float32", batched[-1], batched[0])


if __name__ == "__main__":
    main()
