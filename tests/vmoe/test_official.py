"""Agreement with the official implementation, and reading its checkpoints."""

import json
import shutil

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pytest
from flax import traverse_util
from helpers import REFERENCE

import vmoe_jax
from vmoe_jax import balance, routing

FOLDER = REFERENCE / "vmoe"
CASES = json.loads((FOLDER / "cases.json").read_text())
ROUTING_CASES = json.loads((FOLDER / "routing.json").read_text())


def arrays(name):
    with np.load(FOLDER / name) as archive:
        return dict(archive)


@pytest.mark.parametrize(("number", "case"), list(enumerate(ROUTING_CASES)))
def test_routing_and_losses(number, case):
    saved = arrays("routing.npz")
    logits, noisy = saved[f"logits_{number}"][None], saved[f"noisy_logits_{number}"][None]
    _, tokens, experts = logits.shape
    k, factor = case["k"], case["capacity_factor"]

    @jax.jit
    def compute(logits, noisy):
        gates, valid = jax.nn.softmax(noisy), jnp.ones((1, tokens), bool)
        routes = routing.route(
            gates, valid, k=k, capacity_factor=factor, batch_priority=case["batch_priority"]
        )
        weights = jax.nn.one_hot(routes.experts, experts) * (routes.gates * routes.kept)[..., None]
        return weights.sum(2)[0], {
            "importance_loss": balance.importance_loss(jax.nn.softmax(logits), valid),
            "load_loss": balance.load_loss(logits, noisy, valid, k=k, noise_std=1 / experts),
            "gshard_loss": balance.gshard_loss(gates, valid),
        }

    weights, losses = compute(logits, noisy)
    assert routing.expert_capacity(tokens, experts, k, factor) == case["capacity"]
    np.testing.assert_allclose(weights, saved[f"weights_{number}"], atol=1e-6)
    assert losses == {name: pytest.approx(case[name], rel=1e-5) for name in losses}


@pytest.mark.parametrize("layout", ["tiles", "buffers"])
@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES)))
def test_logits(number, case, layout):
    expected = arrays("expected.npz")
    model, variables = vmoe_jax.load_official(FOLDER / "tiny", **case)
    logits = jax.jit(model.clone(layout=layout).apply)(variables, expected["images"]).logits
    np.testing.assert_allclose(logits, expected[f"logits_{number}"], atol=1e-5)


@pytest.mark.parametrize(
    "fields", [{}, {"layout": "buffers", "attention": "xla"}, {"remat": True}], ids=str
)
def test_gradients(fields):
    expected, gradients = arrays("expected.npz"), arrays("gradients.npz")
    model, variables = vmoe_jax.load_official(FOLDER / "tiny", **CASES[0])

    def loss(params):
        out = model.clone(**fields).apply({"params": params}, expected["images"])
        errors = optax.softmax_cross_entropy_with_integer_labels(out.logits, expected["labels"])
        return errors.mean() + out.aux.loss

    value, got = jax.jit(jax.value_and_grad(loss))(variables["params"])
    got = {"loss": value, **traverse_util.flatten_dict(got, sep="/")}
    assert got.keys() == gradients.keys()
    for name, want in gradients.items():
        np.testing.assert_allclose(got[name], want, atol=2e-6, rtol=1e-4, err_msg=name)


def test_defaults_drop_nothing_and_a_capacity_brings_priority():
    expected = arrays("expected.npz")
    for options, number in [({}, 4), ({"capacity_factor": 0.3}, 1)]:
        model, variables = vmoe_jax.load_official(FOLDER / "tiny.index", **options)
        logits = jax.jit(model.apply)(variables, expected["images"]).logits
        np.testing.assert_allclose(logits, expected[f"logits_{number}"], atol=1e-5)


@pytest.mark.parametrize("count", [1, 3, 11])
def test_an_image_is_the_same_in_any_batch(count):
    expected = arrays("expected.npz")
    model, variables = vmoe_jax.load_official(FOLDER / "tiny")
    logits = jax.jit(model.apply)(variables, expected["images"][-count:]).logits
    np.testing.assert_allclose(logits, expected["logits_4"][-count:], atol=1e-5)


@pytest.fixture
def copy(tmp_path):
    for file in FOLDER.glob("tiny.*"):
        shutil.copy(file, tmp_path)
    return tmp_path


def edit_index(folder, change):
    index = msgpack.unpackb((folder / "tiny.index").read_bytes())
    change(index)
    (folder / "tiny.index").write_bytes(msgpack.packb(index))


def test_reads_a_train_state_and_an_unversioned_tree(copy):
    _, want = vmoe_jax.load_official(FOLDER / "tiny")
    edit_index(copy, lambda index: index.pop("version"))
    jax.tree.map(np.testing.assert_array_equal, vmoe_jax.load_official(copy / "tiny")[1], want)

    state = {"version": "20220622"}
    edit_index(copy, lambda i: i.update(state, index={"opt_state": {}, "params": i["index"]}))
    jax.tree.map(np.testing.assert_array_equal, vmoe_jax.load_official(copy / "tiny")[1], want)


SHARD = "tiny.data-00002-of-00004"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda f: (f / "tiny.index").unlink(), "tiny.index is missing"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]), f"{SHARD} is damaged"),
        (lambda f: shutil.copy(f / "tiny.data-00001-of-00004", f / SHARD), f"{SHARD} is damaged"),
        (lambda f: (f / "tiny.index").write_text("<html>403</html>"), "tiny.index is damaged"),
        (lambda f: edit_index(f, lambda index: index.update(version="2030")), "version is '2030'"),
        (lambda f: edit_index(f, lambda index: index["index"].pop("cls")), "is damaged"),
        (
            lambda f: edit_index(f, lambda i: i["index"].update(x=i["index"].pop("pre_logits"))),
            "not supported; see x/bias",
        ),
    ],
)
def test_a_bad_checkpoint_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        vmoe_jax.load_official(copy / "tiny")
