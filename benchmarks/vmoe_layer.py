"""Times one expert layer of B/16's width at half its capacity, dropless, and with each router.

    python benchmarks/vmoe_layer.py

The tokens and weights are random. All settings take turns, and a Markdown table goes to stdout.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
from timing import print_row, race

import vmoe_jax

SIZE, TOKENS, GROUP_IMAGES = vmoe_jax.SIZES["B"], 197, 8
BASELINE = "Capacity 1"


def settings(experts: int) -> dict[str, dict[str, Any]]:
    """The fields of each column. All but the lower capacity run about 2 MLPs per token."""
    return {
        BASELINE: {"capacity_factor": 1.0},
        "0.5": {"capacity_factor": 0.5},
        "Dropless": {},
        "Expert choice": {"router": "expert_choice"},
        "Soft": {"router": "soft", "slots_per_expert": round(2 * TOKENS / experts)},
    }


def call(experts: int, tokens: jax.Array, fields: dict[str, Any]) -> Callable[[], Any]:
    """Runs the layer in inference, to completion."""
    moe = vmoe_jax.MoE(experts, SIZE["mlp_dim"], group_size=GROUP_IMAGES * TOKENS, **fields)
    variables = jax.jit(moe.init)(jax.random.key(1), tokens)
    apply = functools.partial(jax.jit(moe.apply), variables, tokens)
    return lambda: jax.block_until_ready(apply())


def main() -> None:
    """Prints a row for each number of experts and of images."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--images", type=int, nargs="+", default=[8, 32, 64])
    args = parser.parse_args()
    print_row("Experts", "Images", *settings(1), header=True)
    for experts in args.experts:
        for images in args.images:
            tokens = jax.random.normal(jax.random.key(0), (images, TOKENS, SIZE["width"]))
            seconds = race({n: call(experts, tokens, f) for n, f in settings(experts).items()})
            base = seconds.pop(BASELINE)
            shares = (f"{value / base:.0%}" for value in seconds.values())
            print_row(experts, images, f"{1e3 * base:.0f} ms", *shares)


if __name__ == "__main__":
    main()
