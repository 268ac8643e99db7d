"""Experts split over 8 simulated devices give what one device gives."""

import contextlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import REFERENCE, assert_trees_close, perturbed
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import vmoe_jax
from vmoe_jax import MoE, partition_specs

KEY = jax.random.key(0)
AXES = ("data", "expert")


def make_mesh(shape, names=AXES, kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def place(tree, mesh, axis="expert"):
    return jax.device_put(
        tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), partition_specs(tree, axis))
    )


def layer_and_inputs(shape, collapse=0.0, **fields):
    moe = MoE(num_experts=16, mlp_dim=12, **fields)
    tokens = np.random.default_rng(0).standard_normal(shape, np.float32) + np.float32(collapse)
    return moe, perturbed(jax.jit(moe.init)(KEY, tokens)), tokens


def training_pass(moe):
    def loss(variables, tokens):
        outputs, aux = moe.apply(
            variables, tokens, train=True, rngs={"routing": KEY, "dropout": KEY}
        )
        return jnp.sin(outputs).sum() / 100 + aux.loss, (outputs, aux)

    return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))


@pytest.mark.parametrize(
    ("mesh_shape", "shape", "collapse", "fields"),
    [
        ((1, 8), (8, 100, 8), 0, {"capacity_factor": 1.05}),
        (
            (2, 4),
            (16, 50, 8),
            0,
            {"capacity_factor": 0.5, "batch_priority": True, "dropout_rate": 0.2},
        ),
        ((2, 4), (8, 200, 8), 3, {"dropout_rate": 0.2}),  # Takes several rounds.
        ((8, 1), (8, 200, 8), 3, {}),
        (
            (4, 2),
            (3, 333, 8),
            3,
            {"capacity_factor": 1.5, "group_size": 70},
        ),  # Groups span devices.
        ((1, 8), (1, 3, 8), 0, {}),  # Fewer tokens than devices.
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_one_device(mesh_shape, shape, collapse, fields):
    moe, variables, tokens = layer_and_inputs(shape, collapse, **fields)
    mesh = make_mesh(mesh_shape)
    got = training_pass(moe.clone(mesh=mesh))(place(variables, mesh), tokens)
    assert_trees_close(got, training_pass(moe)(variables, tokens), 1e-4)


def test_one_crowded_device_makes_all_take_more_rounds():
    moe, variables, tokens = layer_and_inputs((8, 200, 8))
    tokens[5] += 5
    mesh = make_mesh((2, 4))
    got = jax.jit(moe.clone(mesh=mesh).apply)(place(variables, mesh), tokens)
    assert_trees_close(got, jax.jit(moe.apply)(variables, tokens), 1e-4)


class UsersModel(nn.Module):
    mesh: jax.sharding.Mesh | None = None
    expert_axis: str = "expert"

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x)
        moe = MoE(16, 12, train_capacity_factor=1.05, mesh=self.mesh, expert_axis=self.expert_axis)
        y, aux = moe(nn.LayerNorm()(x), train=True)
        return nn.Dense(1)(x + y), aux


def users_training(model, mesh=None, batch_spec=None, steps=20):
    """A training loop that knows of this package only `MoE` and `partition_specs`."""
    x = np.random.default_rng(0).standard_normal((8, 40, 5), np.float32)
    optimizer = optax.adam(1e-2, eps=1e-4)
    params = perturbed(jax.jit(UsersModel().init)({"params": KEY, "routing": KEY}, x))
    state = (params, optimizer.init(params))
    if mesh is not None:
        state = place(state, mesh, model.expert_axis)
        x = jax.device_put(x, NamedSharding(mesh, batch_spec))

    @jax.jit
    def step(state, x, index):
        def loss(params):
            y, aux = model.apply(params, x, rngs={"routing": jax.random.fold_in(KEY, index)})
            return ((y - jnp.sin(x[..., :1])) ** 2).mean() + aux.loss

        value, gradient = jax.value_and_grad(loss)(state[0])
        updates, opt_state = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), value

    losses = []
    for index in range(steps):
        state, value = step(state, x, index)
        losses.append(float(value))
    return state, losses, step.lower(state, x, 0)


@pytest.fixture(scope="module")
def on_one_device():
    state, losses, _ = users_training(UsersModel())
    assert losses[-1] < losses[0] / 2
    return state, losses


@pytest.mark.parametrize(
    ("kind", "shape", "names", "batch_spec", "pass_mesh", "set_mesh"),
    [
        (AxisType.Auto, (2, 4), AXES, P(AXES), True, False),
        (AxisType.Auto, (2, 4), AXES, P(AXES), False, True),
        (AxisType.Auto, (2, 2, 2), ("replica", "ep", "model"), P("replica"), True, False),
        (AxisType.Explicit, (2, 4), AXES, P(AXES), True, True),
        (AxisType.Explicit, (2, 4), AXES, P("data"), True, False),
        (AxisType.Explicit, (1, 8), AXES, P(AXES), False, True),
    ],
    ids=str,
)
def test_a_users_sharded_step(on_one_device, kind, shape, names, batch_spec, pass_mesh, set_mesh):
    mesh = make_mesh(shape, names, kind)
    model = UsersModel(mesh if pass_mesh else None, expert_axis=names[1])
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        state, losses, lowered = users_training(model, mesh, batch_spec)
    assert_trees_close((state, losses), on_one_device, 1e-4)
    assert "all_to_all" in lowered.as_text()
    for tree in (state[0], state[1][0].mu, state[1][0].nu):
        kernel = tree["params"]["MoE_0"]["Mlp"]["Dense_0"]["kernel"]
        assert kernel.addressable_shards[0].data.shape == (16 // shape[1], 8, 12)


def test_inside_a_users_own_shard_map():
    moe, variables, tokens = layer_and_inputs((8, 100, 8))

    def loss(variables, tokens):
        return jnp.sin(moe.apply(variables, tokens)[0]).sum() / 100

    mesh = make_mesh((8,), ("batch",))
    summed = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    assert_trees_close(
        jax.jit(summed)(variables, tokens), jax.jit(jax.grad(loss))(variables, tokens), 1e-4
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_initialises_and_runs_on_a_mesh_without_jit(kind):
    moe, variables, tokens = layer_and_inputs((2, 5, 8))
    sharded = moe.clone(mesh=(mesh := make_mesh((2, 4), kind=kind)))
    assert_trees_close(sharded.init(KEY, tokens), moe.init(KEY, tokens), 1e-6)
    got = sharded.apply(place(variables, mesh), tokens)
    assert_trees_close(got, jax.jit(moe.apply)(variables, tokens), 1e-5)


@pytest.mark.parametrize("placed", ["nothing", "variables"])
def test_an_explicit_mesh_with_inputs_that_are_not_on_it(placed):
    moe, variables, tokens = layer_and_inputs((8, 5, 8))
    want, mesh = training_pass(moe)(variables, tokens), make_mesh((2, 4), kind=AxisType.Explicit)
    if placed == "variables":
        variables = place(variables, mesh)
    assert_trees_close(training_pass(moe.clone(mesh=mesh))(variables, tokens), want, 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("capacity_factor", [None, 1.05])
def test_the_vit_exchanges_tokens_and_gathers_nothing(kind, capacity_factor):
    model, variables = vmoe_jax.load_official(
        REFERENCE / "vmoe" / "tiny", capacity_factor=capacity_factor, batch_priority=True
    )
    images = np.random.default_rng(0).uniform(-1, 1, (64, 32, 32, 3)).astype(np.float32)

    def step(model):
        def loss(variables, images):
            out = model.apply(variables, images, train=True, rngs={"routing": KEY})
            return jnp.sin(out.logits).mean() + out.aux.loss, out

        return jax.jit(jax.value_and_grad(loss, has_aux=True))

    mesh = make_mesh((2, 4), kind=kind)
    inputs = place(variables, mesh), jax.device_put(images, NamedSharding(mesh, P(AXES)))
    with jax.set_mesh(mesh):
        compiled = step(model.clone(mesh=mesh)).lower(*inputs).compile()
        got = compiled(*inputs)
    assert_trees_close(got, step(model)(variables, images), 1e-4)
    collectives = set(re.findall(r" (all-[a-z-]+)\(", compiled.as_text()))
    assert collectives == {"all-to-all", "all-reduce"}


def test_partition_specs_find_scanned_layers_and_ignore_lookalikes():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return MoE(4, 6)(nn.Dense(3, name="Mlp")(x))[0], None

    stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=5)()
    specs = partition_specs(jax.eval_shape(stack.init, KEY, jnp.ones((2, 3)), None))["params"]
    assert set(jax.tree.leaves(specs["MoE_0"]["Mlp"])) == {P(None, "expert")}
    assert set(jax.tree.leaves([specs["Mlp"], specs["MoE_0"]["Router"]])) == {P()}


def test_a_mesh_that_does_not_fit_is_refused():
    tokens = jnp.ones((8, 4, 4))
    with pytest.raises(ValueError, match="6 experts cannot be split over the 4 devices"):
        MoE(6, 4, mesh=make_mesh((2, 4))).init(KEY, tokens)
    with pytest.raises(ValueError, match="expert_axis is 'expert'"):
        MoE(8, 4, mesh=make_mesh((8,), ("model",))).init(KEY, tokens)
