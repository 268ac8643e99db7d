"""Races `vmoe_jax` against the official V-MoE, with the same weights, in one process.

    python benchmarks/vmoe_official.py --vmoe=PATH --vision-transformer=PATH

The paths are checkouts of google-research/vmoe and google-research/vision_transformer. Their model
code needs `cachetools` beside this package's own dependencies. A Markdown table goes to stdout.

Contenders take turns in shuffled order, and each one's median time counts. Before any timing, our
outputs are held against the official model's with a float32 dispatch. Peak memory is XLA's own
figure for the compiled program: arguments, outputs and temporaries.
"""

import argparse
import importlib
import logging
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import vmoe_jax
from vmoe_jax.vit import expert_blocks

CLASSES, K = 1000, 2
SIZE = vmoe_jax.SIZES["S"]

# (params, images, train) -> (logits, balance loss)
Forward = Callable[[Any, jax.Array, bool], tuple[jax.Array, jax.Array]]


class Workload(NamedTuple):
    """A model of size S's width, and what is asked of it."""

    depth: int
    placement: str
    patch_size: int
    image_size: int
    images: int
    capacity_factor: float
    gradient: bool
    experts: int = 8
    group_images: int = 8


WORKLOADS = {
    "S/32 inference": Workload(8, "last-2", 32, 224, 32, 4.0, gradient=False),
    "S/32 training": Workload(8, "last-2", 32, 224, 32, 1.05, gradient=True),
    "384 px training": Workload(4, "every-2", 16, 384, 8, 1.5, gradient=True),
    # Sizes that the tuning did not aim at.
    "One image": Workload(8, "last-2", 32, 224, 1, 4.0, gradient=False, group_images=1),
    "32 experts": Workload(8, "every-2", 16, 176, 24, 2.0, gradient=False, experts=32),
}


def our_model(work: Workload, capacity_factor: float | None, dtype: str) -> vmoe_jax.VMoE:
    """Our model, routing as the official one does."""
    return vmoe_jax.VMoE(
        num_classes=CLASSES,
        patch_size=work.patch_size,
        **{**SIZE, "depth": work.depth},
        placement=work.placement,
        pre_logits=SIZE["width"],
        num_experts=work.experts,
        k=K,
        capacity_factor=capacity_factor,
        batch_priority=False,
        group_images=work.group_images,
        dtype=dtype,
    )


def ours(model: vmoe_jax.VMoE) -> Forward:
    """The forward pass of our model."""

    def forward(params: Any, images: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        rngs = {"routing": jax.random.key(0)}
        output = model.apply({"params": params}, images, train=train, rngs=rngs)
        return output.logits, output.aux.loss

    return forward


def official(work: Workload, dispatcher: str, bfloat16: bool) -> Forward:
    """The forward pass of the official model; its published settings are ("einsum", True)."""
    router = {
        "num_selected_experts": K,
        "importance_loss_weight": 0.005,
        "load_loss_weight": 0.005,
        "dispatcher": {
            "name": dispatcher,
            "bfloat16": bfloat16,
            "capacity_factor": work.capacity_factor,
            "batch_priority": False,
        },
    }
    moe = {
        "layers": expert_blocks(work.placement, work.depth),
        "num_experts": work.experts,
        "group_size": work.group_images * ((work.image_size // work.patch_size) ** 2 + 1),
        "router": router,
    }
    encoder = {"num_layers": work.depth, "mlp_dim": SIZE["mlp_dim"], "num_heads": SIZE["num_heads"]}

    def forward(params: Any, images: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        model = importlib.import_module("vmoe.nn.vit_moe").VisionTransformerMoe(
            num_classes=CLASSES,
            patch_size=(work.patch_size, work.patch_size),
            hidden_size=SIZE["width"],
            representation_size=SIZE["width"],
            encoder={**encoder, "moe": moe},
            deterministic=not train,
        )
        rngs = {"gating": jax.random.key(0)}
        logits, metrics = model.apply({"params": params}, images, rngs=rngs)
        return logits, metrics["auxiliary_loss"].mean()

    return forward


def program(forward: Forward, gradient: bool, train: bool) -> Any:
    """The jitted logits, or the jitted gradient of the training loss."""

    def loss(params: Any, images: jax.Array) -> jax.Array:
        logits, balance_loss = forward(params, images, train)
        labels = jnp.arange(len(images))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + balance_loss

    return jax.jit(jax.grad(loss) if gradient else lambda *inputs: forward(*inputs, train)[0])


def random_inputs(work: Workload) -> tuple[Any, jax.Array]:
    """Fresh parameters, with experts that differ and a head that is not zero; and images."""
    image_key, init_key, noise_key = jax.random.split(jax.random.key(0), 3)
    shape = (work.images, work.image_size, work.image_size, 3)
    images = jax.random.uniform(image_key, shape, minval=-1)
    params = jax.jit(our_model(work, None, "float32").init)(init_key, images)["params"]
    noise = optax.tree.random_like(noise_key, params)
    return optax.tree.add_scale(params, 0.005, noise), images


def relative_error(work: Workload, inputs: tuple[Any, jax.Array]) -> float:
    """How far our float32 result is from the official one, both without routing noise."""
    with jax.default_matmul_precision("highest"):
        ours_in_float32 = ours(our_model(work, work.capacity_factor, "float32"))
        got = program(ours_in_float32, work.gradient, train=False)(*inputs)
        want = program(official(work, "indices", False), work.gradient, train=False)(*inputs)
    return float(optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want))


def race(name: str, work: Workload, dtype: str, repeats: int) -> None:
    """Prints one table row per contender."""
    inputs = random_inputs(work)
    error = relative_error(work, inputs)
    print(f"{name}: relative difference from the official result {error:.1e}", file=sys.stderr)
    if not error < 1e-3:
        raise SystemExit("The models disagree, so their times cannot be compared.")

    contenders = {
        "vmoe_jax": ours(our_model(work, work.capacity_factor, dtype)),
        "vmoe_jax, dropless": ours(our_model(work, None, dtype)),
        "official, as published": official(work, "einsum", True),
        "official, indices": official(work, "indices", True),
        "official, indices in float32": official(work, "indices", False),
    }
    compiled, compile_seconds = {}, {}
    for contender, forward in contenders.items():
        jax.clear_caches()
        start = time.perf_counter()
        compiled[contender] = (
            program(forward, work.gradient, work.gradient).lower(*inputs).compile()
        )
        compile_seconds[contender] = time.perf_counter() - start
    times: dict[str, list[float]] = {contender: [] for contender in compiled}
    for turn in range(1 + repeats):
        # What ran before decides how much freed memory the allocator still holds.
        for contender, run in random.Random(turn).sample(list(compiled.items()), len(compiled)):
            start = time.perf_counter()
            jax.block_until_ready(run(*inputs))
            times[contender].append(time.perf_counter() - start)

    seconds = {contender: statistics.median(runs[1:]) for contender, runs in times.items()}
    for contender, run in compiled.items():
        memory = run.memory_analysis()
        peak = memory.argument_size_in_bytes + memory.output_size_in_bytes
        peak += memory.temp_size_in_bytes
        ratio = seconds[contender] / seconds["vmoe_jax"]
        cells = f"{seconds[contender] * 1e3:.0f} | {ratio:.2f} | {peak / 1e6:.0f}"
        print(f"| {name} | {contender} | {cells} | {compile_seconds[contender]:.1f} |", flush=True)


def main() -> None:
    """Runs the workloads named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vmoe", required=True, help="checkout of google-research/vmoe")
    parser.add_argument("--vision-transformer", required=True, help="checkout of its dependency")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    parser.add_argument("--dtype", default="float32", help="of our matmuls")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    sys.path[:0] = [args.vmoe, args.vision_transformer]
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each rounded capacity.

    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print("| Workload | Model | ms | Time over ours | Peak MB | Compile s |\n" + "|---" * 6 + "|")
    for name in args.workload or WORKLOADS:
        race(name, WORKLOADS[name], args.dtype, args.repeats)


if __name__ == "__main__":
    main()
