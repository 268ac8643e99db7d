"""The expert layer on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy_moe
import pytest
from helpers import assert_trees_close, perturbed

from vmoe_jax import MoE

KEY = jax.random.key(0)
RNGS = {"routing": jax.random.key(1), "dropout": jax.random.key(2)}
LAYOUTS = ["tiles", "buffers"]


def build(shape=(4, 100, 8), seed=0, collapse=0.0, **fields):
    """With `collapse`, the tokens share a direction, and so crowd into the same experts."""
    moe = MoE(**{"num_experts": 8, "mlp_dim": 12, **fields})
    rng = np.random.default_rng(seed)
    tokens = rng.standard_normal(shape, np.float32) + np.float32(collapse)
    shapes = jax.eval_shape(moe.init, KEY, tokens)
    return moe, perturbed(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), 0.4), tokens


def apply(moe, variables, tokens, **options):
    mask = options.pop("mask", None)
    run = jax.jit(lambda v, x, mask: moe.apply(v, x, mask=mask, rngs=RNGS, **options))
    return run(variables, tokens, mask)


def gradients(moe, variables, tokens, **options):
    def loss(variables, tokens):
        outputs, aux = moe.apply(variables, tokens, rngs=RNGS, **options)
        return jnp.sin(outputs).sum() / 10 + aux.loss

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(variables, tokens)


@pytest.mark.parametrize("seed", range(16))
def test_equals_numpy_for_random_settings(seed):
    rng = np.random.default_rng(seed)
    experts = int(rng.choice([1, 3, 8, 21]))
    routing = {
        "k": int(rng.integers(1, min(experts, 3) + 1)),
        "capacity_factor": [None, None, 0.2, 1.05, 2.5][rng.integers(5)],
        "batch_priority": bool(rng.integers(2)),
        "group_size": int(rng.integers(20, 300)),
    }
    shape = (int(rng.integers(1, 6)), int(rng.integers(1, 150)), 7)
    moe, variables, tokens = build(
        shape, seed, rng.choice([0, 3]), num_experts=experts, layout=LAYOUTS[seed % 2], **routing
    )
    mask = rng.random(shape[:2]) < rng.choice([0.6, 1])
    want = numpy_moe.moe(variables["params"], tokens, mask, **routing)
    assert_trees_close(apply(moe, variables, tokens, mask=mask)[0], want, 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("collapse", [0, 3])
def test_dropless_gradients_equal_autodiff_through_all_experts(layout, collapse):
    moe, variables, tokens = build(collapse=collapse, layout=layout, importance_weight=0)

    def dense_loss(variables, tokens):
        router, (up, down) = variables["params"]["Router"], variables["params"]["Mlp"].values()
        gates = jax.nn.softmax(tokens @ router["dense"]["kernel"])
        gates *= gates >= jnp.sort(gates)[..., -2:-1]
        hidden = jnp.einsum("btd,edf->btef", tokens, up["kernel"]) + up["bias"][None, None]
        each = jnp.einsum("btef,efd->bted", jax.nn.gelu(hidden), down["kernel"])
        return (
            jnp.sin(jnp.einsum("bte,bted->btd", gates, each + down["bias"][None, None])).sum() / 10
        )

    want = jax.jit(jax.value_and_grad(dense_loss, (0, 1)))(variables, tokens)
    assert_trees_close(gradients(moe, variables, tokens), want, 2e-4)


@pytest.mark.parametrize("capacity_factor", [None, 1.05])
def test_layouts_agree_in_training_with_noise_and_dropout(capacity_factor):
    moe, variables, tokens = build(collapse=1, dropout_rate=0.3, capacity_factor=capacity_factor)
    tiles, buffers = (
        gradients(moe.clone(layout=x), variables, tokens, train=True) for x in LAYOUTS
    )
    assert_trees_close(tiles, buffers, 2e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("capacity_factor", [None, 1.05])
def test_the_backward_pass_has_no_scatter(layout, capacity_factor):
    moe, variables, tokens = build(layout=layout, capacity_factor=capacity_factor)

    def loss(variables, tokens):
        outputs, aux = moe.apply(variables, tokens, train=True, rngs=RNGS)
        return (outputs**2).sum() + aux.loss

    text = jax.jit(jax.grad(loss, (0, 1))).lower(variables, tokens).as_text()
    assert "stablehlo.gather" in text
    assert "stablehlo.scatter" not in text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_changes_no_output_loss_or_gradient(layout):
    moe, variables, tokens = build((3, 90, 8), capacity_factor=0.7, layout=layout)
    padded = np.pad(tokens, ((0, 2), (0, 30), (0, 0)), constant_values=np.nan)
    mask = ~np.isnan(padded[..., 0])
    outputs, aux = apply(moe, variables, padded, mask=mask)
    assert aux.dropped > 0.2
    assert not np.asarray(outputs)[~mask].any()
    assert_trees_close((outputs[:3, :90], aux), apply(moe, variables, tokens), 1e-5)
    got, want = gradients(moe, variables, padded, mask=mask), gradients(moe, variables, tokens)
    assert_trees_close(got[1][0], want[1][0], 1e-4)


def test_a_batch_of_padding_alone_is_all_zeros():
    moe, variables, tokens = build(capacity_factor=1.0)
    result = gradients(moe, variables, tokens, train=True, mask=np.zeros((4, 100), bool))
    assert all(not np.asarray(leaf).any() for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_in_one_sequence_stays_there(layout):
    moe, variables, tokens = build(layout=layout)
    want = apply(moe, variables, tokens)[0]
    tokens[0] = np.nan
    assert_trees_close(apply(moe, variables, tokens)[0][1:], want[1:], 1e-5)


def test_first_only_gives_the_first_token_of_the_full_result():
    moe, variables, tokens = build((90, 5, 8), capacity_factor=0.4, group_size=150)
    outputs, aux = apply(moe, variables, tokens)
    assert_trees_close(apply(moe, variables, tokens, first_only=True), (outputs[:, :1], aux), 1e-5)


def test_a_training_capacity_does_not_reach_inference():
    moe, variables, tokens = build(collapse=3, train_capacity_factor=1.05)
    training, inference = (apply(moe, variables, tokens, train=t)[1] for t in (True, False))
    assert training.dropped > 0.3
    assert training.load_loss > 0
    assert inference.dropped == inference.load_loss == 0
    assert inference.load.sum() == pytest.approx(1)


def test_routing_noise_has_a_standard_deviation_of_one_over_experts():
    moe, variables, tokens = build((1, 20_000, 1), num_experts=2, k=1, mlp_dim=1)
    variables["params"]["Router"]["dense"]["kernel"][:] = [0.5 * np.sqrt(2), 0]
    load = apply(moe, variables, np.ones_like(tokens), train=True)[1].load
    assert load[0] == pytest.approx(0.8413, abs=0.01)  # The lead is one sigma of the difference.


def test_dropout_zeroes_its_share_and_keeps_the_mean():
    moe, variables, tokens = build((1, 20_000, 4), k=1, noise_std=0.0, dropout_rate=0.25)
    tokens[:] = tokens[0, 0]
    outputs = np.asarray(apply(moe, variables, tokens, train=True)[0][0])
    assert (outputs == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert_trees_close(outputs.mean(0), apply(moe, variables, tokens)[0][0, 0], 0.02)


def test_bfloat16_matmuls_leave_routing_in_float32():
    moe, variables, tokens = build()
    outputs, aux = apply(moe.clone(dtype=jnp.bfloat16), variables, tokens)
    want, want_aux = apply(moe, variables, tokens)
    assert outputs.dtype == jnp.float32
    assert 1e-4 < np.abs(outputs - want).max() < 0.1
    assert_trees_close(aux, want_aux, 1e-6)


def test_works_under_vmap_and_without_jit():
    moe, variables, tokens = build((2, 80, 8))
    mapped = jax.jit(jax.vmap(lambda rows: moe.apply(variables, rows)[0]))(tokens)
    assert_trees_close(mapped, moe.apply(variables, tokens)[0], 1e-5)


def test_the_nnx_bridge():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError, reason="NNX fails with this jax")
    moe, _, tokens = build((2, 5, 8))
    bridged = nnx.bridge.ToNNX(moe, rngs=nnx.Rngs(0)).lazy_init(tokens)
    variables = {"params": nnx.to_pure_dict(nnx.state(bridged, nnx.Param))}
    assert_trees_close(bridged(tokens), apply(moe, variables, tokens), 1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": (0, 5, 8)}, "at least one token"),
        ({"k": 9}, "k is 9"),
        ({"k": 0}, "k is 0"),
        ({"capacity_factor": 0}, "capacity_factor is 0"),
        ({"capacity_factor": float("nan")}, "capacity_factor is nan"),
        ({"group_size": -1}, "group_size is -1"),
        ({"batch_priority": "no"}, "batch_priority is 'no'"),
        ({"dropout_rate": 1.0}, "dropout_rate is 1.0"),
        ({"layout": "rows"}, "layout is 'rows'"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        build(**fields)
