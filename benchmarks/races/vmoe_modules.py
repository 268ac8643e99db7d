"""`VMoE` against the official model with the same random weights; `MoE` against its capacity."""

import argparse
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from timing import race

import vmoe_jax
from races import official, official_peer
from races.modules import compiled, raced, use_8_devices
from races.rows import LEVEL, LINEAR, Ratio, Row

Forward = Callable[[Any, jax.Array, bool], tuple[jax.Array, jax.Array]]  # To logits and a loss.

_S32 = vmoe_jax.VMoE(
    1000, 32, **vmoe_jax.SIZES["S"], placement="last-2", pre_logits=512, batch_priority=False
)
_ODD = _S32.clone(
    patch_size=16, depth=4, width=333, mlp_dim=777, num_heads=3, placement="every-2", pre_logits=333
)
_BOTH = {"published": LEVEL, "indices": LEVEL}


class _Work(NamedTuple):
    model: vmoe_jax.VMoE
    image_size: int
    images: int
    gradient: bool = False
    collapsed: bool = False


def model(args: argparse.Namespace) -> Iterator[Row]:
    """The three workloads that have targets, and then others."""
    official.put_on_path(args)
    work = _Work(_S32.clone(capacity_factor=4.0), 224, 32)
    yield _race("S/32, 32 images", work, {"published": 2, "indices": 1.2})
    yield _tenfold("S/32, 320 images", work)
    one = _Work(work.model.clone(group_images=1), 224, 1)
    yield _race("S/32, one image", one, _BOTH)
    work = _Work(_S32.clone(capacity_factor=1.05), 224, 32, gradient=True)
    yield _race("S/32, gradient, capacity 1.05", work, {"published": 1.2, "indices": 1.2})
    large = _S32.clone(patch_size=16, depth=4, placement="every-2", capacity_factor=1.5)
    targets = {"published": 3, "indices": 1.2, "its memory": 2}
    yield _race("384 px, gradient, capacity 1.5", _Work(large, 384, 8, gradient=True), targets)
    for experts in (4, 32, 128):
        work = _Work(_ODD.clone(num_experts=experts, capacity_factor=1.5), 112, 24)
        name = f"Width 333, {experts} experts"
        yield _race(name, work, _BOTH)
        yield _race(f"{name}, collapsed", work._replace(collapsed=True), _BOTH)
        yield _race(f"{name}, gradient", work._replace(gradient=True), _BOTH)


def on_8_devices(args: argparse.Namespace) -> Iterator[Row]:
    """Both models have their images and their experts split over the devices."""
    mesh = use_8_devices()
    official.put_on_path(args)
    work = _Work(_ODD.clone(num_experts=16, capacity_factor=1.5, mesh=mesh), 112, 64)
    yield _race("Width 333, 16 experts, 64 images", work, _BOTH)
    yield _race("Its gradient", work._replace(gradient=True), _BOTH)
    work = work._replace(model=work.model.clone(capacity_factor=None))
    yield _race("Dropless", work, _BOTH)
    yield _race("Dropless, collapsed", work._replace(collapsed=True), _BOTH)


def layer(args: argparse.Namespace) -> Iterator[Row]:
    """One layer of B/16's width, on 32 images. A capacity of 0.25 may take 35% of 1's time."""
    size, key = vmoe_jax.SIZES["B"], jax.random.key(0)
    tokens = jax.random.normal(key, (32, 197, size["width"]))
    for experts in (8, 32):
        moe = vmoe_jax.MoE(experts, size["mlp_dim"], group_size=8 * 197, capacity_factor=1.0)
        variables = jax.jit(moe.init)(key, tokens)
        whole, quarter = (
            compiled(moe.clone(capacity_factor=c).apply, variables, tokens) for c in (1.0, 0.25)
        )
        flops = 4 * tokens.size * size["mlp_dim"] * moe.k * (1 - float(quarter()[1].dropped))
        name = f"{experts} experts, capacity 0.25"
        yield raced(name, flops, quarter, {"capacity 1": whole}, {"capacity 1": 1 / 0.35})


def _race(name: str, work: _Work, targets: Mapping[str, float]) -> Row:
    inputs, capacity = _random_inputs(work), work.model.capacity_factor
    fields = official.fields_of(work.model, work.image_size, capacity)
    if work.model.mesh:
        fields["encoder"]["moe"]["router"]["dispatcher"]["partition_spec"] = "expert"
    forwards = {each: _theirs(fields, each) for each in official_peer.DISPATCHERS}
    if capacity == work.model.num_experts / work.model.k:
        forwards["dropless"] = _ours(work.model.clone(capacity_factor=None))
    with jax.set_mesh(work.model.mesh):
        if not work.gradient:  # Routing noise would differ.
            _check_agreement(name, work.model, forwards["indices, float32"], inputs)
        ours = compiled(_program(_ours(work.model), work.gradient), *inputs)
        rivals = {n: compiled(_program(f, work.gradient), *inputs) for n, f in forwards.items()}
        times = race(
            {"ours": ours, **rivals}, rounds=3 if work.image_size * work.images > 3000 else 5
        )
        dropped = jax.jit(work.model.apply)({"params": inputs[0]}, inputs[1]).aux.dropped.tolist()

    flops = work.images * vmoe_jax.count_flops(work.model, work.image_size, dropped=dropped)
    row = Row(name, times["ours"], *ours[1:], flops * (3 if work.gradient else 1))
    row = row.against_each(times, {name: targets[name] for name in _BOTH})
    if "its memory" in targets:
        ratio = rivals["published"].peak_bytes / ours.peak_bytes
        row = row.also(Ratio("published memory", ratio, targets["its memory"]))
    if "dropless" in times and work.images > 1:
        row = row.also(Ratio("this over dropless", times["ours"] / times["dropless"], LEVEL))
    return row


def _tenfold(name: str, tenth: _Work) -> Row:
    params, images = _random_inputs(tenth._replace(images=10 * tenth.images))
    program = _program(_ours(tenth.model), gradient=False)
    whole, part = (compiled(program, params, some) for some in (images, images[: tenth.images]))
    flops = len(images) * vmoe_jax.count_flops(tenth.model, tenth.image_size)
    rivals = {"ten tenths": lambda: [part() for _ in range(10)]}
    return raced(name, flops, whole, rivals, {"ten tenths": LINEAR}, rounds=3)


def _ours(model: vmoe_jax.VMoE) -> Forward:
    def forward(params: Any, images: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        rngs = {"routing": jax.random.key(0)}
        output = model.apply({"params": params}, images, train=train, rngs=rngs)
        return output.logits, output.aux.loss

    return forward


def _theirs(fields: Mapping[str, Any], dispatcher: str) -> Forward:
    def forward(params: Any, images: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        model, rngs = official_peer.build(fields, dispatcher, train), {"gating": jax.random.key(0)}
        logits, metrics = model.apply({"params": params}, images, rngs=rngs)
        return logits, metrics["auxiliary_loss"].mean()

    return forward


def _program(forward: Forward, gradient: bool) -> Callable[[Any, jax.Array], Any]:
    def loss(params: Any, images: jax.Array) -> jax.Array:
        logits, balance_loss = forward(params, images, True)
        labels = jnp.arange(len(images)) % logits.shape[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + balance_loss

    return jax.grad(loss) if gradient else lambda *inputs: forward(*inputs, False)[0]


def training_step(model: vmoe_jax.VMoE, image_size: int, images: int) -> float:
    """The seconds of the official model's gradient at its best, without optimizer or input."""
    model = model.clone(mesh=None)
    inputs = _random_inputs(_Work(model, image_size, images))
    fields = official.fields_of(model, image_size, model.train_capacity_factor)
    programs = {n: _program(_theirs(fields, n), True) for n in official_peer.DISPATCHERS}
    return min(race({name: compiled(f, *inputs) for name, f in programs.items()}).values())


def _check_agreement(name: str, model: vmoe_jax.VMoE, theirs: Forward, inputs: Any) -> None:
    with jax.default_matmul_precision("highest"):
        forwards = _ours(model.clone(dtype="float32")), theirs
        got, want = (jax.jit(_program(forward, False))(*inputs) for forward in forwards)
    # Rounding may send the odd token to another expert, and so change a few images.
    if not np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)) < 1e-3:
        raise SystemExit(f"{name}: the models disagree, so their times cannot be compared.")


def _random_inputs(work: _Work) -> tuple[Any, jax.Array]:
    """Parameters, with experts that differ and a head that is not zero; and images."""
    rng, mesh = np.random.default_rng(0), work.model.mesh
    images = 2 * rng.random((work.images, work.image_size, work.image_size, 3), np.float32) - 1
    shapes = jax.eval_shape(work.model.clone(mesh=None).init, jax.random.key(0), images)["params"]

    def draw(path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        name, noise = jax.tree_util.keystr(path), rng.standard_normal(shape.shape, np.float32)
        if "LayerNorm_1']['bias" in name and work.collapsed:
            return 30 * noise  # All tokens then look alike to the router.
        return ("scale" in name) + noise * (0.5 if "pos_embedding" in name else 0.02)

    params = jax.tree.map_with_path(draw, shapes)
    return jax.device_put((params, images), mesh and _shardings(mesh, params))


def _shardings(mesh: Mesh, params: Any) -> Any:
    specs = vmoe_jax.partition_specs(params), P("expert")
    return jax.tree.map(functools.partial(NamedSharding, mesh), specs)
