"""The Vision Transformer around the expert layers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy_moe
import pytest
from helpers import assert_trees_close, perturbed

from vmoe_jax import SIZES, VMoE, hardware, layers
from vmoe_jax.vit import expert_blocks

KEY = jax.random.key(0)
TINY = {"num_classes": 5, "patch_size": 4, "depth": 2, "width": 16, "mlp_dim": 24, "num_heads": 2}


def build(count=8, **fields):
    model = VMoE(**{**TINY, **fields})
    images = np.random.default_rng(0).uniform(-1, 1, (count, 16, 12, 3)).astype(np.float32)
    return model, perturbed(jax.jit(model.init)(KEY, images)), images


@pytest.mark.parametrize(
    ("size", "patch", "placement", "millions"),
    [
        ("S", 32, "dense", 36.5),
        ("S", 32, "last-2", 166.7),
        ("S", 32, "every-2", 296.9),
        ("B", 32, "dense", 102.1),
        ("B", 32, "every-2", 980.6),
        ("B", 16, "dense", 100.5),
        ("B", 16, "last-2", 393.3),
        ("B", 16, "every-2", 979.0),
        ("L", 16, "dense", 323.1),
        ("L", 16, "every-2", 3446.0),
        ("H", 14, "dense", 655.8),
        ("H", 14, "last-5", 2688.6),
        ("H", 14, "every-2", 7160.8),
    ],
)
def test_parameter_counts_of_the_paper(size, patch, placement, millions):
    fields = {"placement": placement, "num_experts": 32, "pre_logits": SIZES[size]["width"]}
    model = VMoE(num_classes=18_291, patch_size=patch, **SIZES[size], **fields)
    shapes = jax.eval_shape(model.init, KEY, jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32))
    assert round(sum(x.size for x in jax.tree.leaves(shapes)) / 1e6, 1) == millions


def numpy_vit(params, images, pooling):
    """Every token through every block, in float64."""

    def norm(p, x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]

    def dense(p, x):
        return x @ p["kernel"] + p["bias"]

    def mlp(p, x):
        return dense(p["Dense_1"], numpy_moe.gelu(dense(p["Dense_0"], x)))

    def attention(p, queries, x):
        q, k, v = (
            np.einsum("btd,dhw->bthw", source, p[name]["kernel"]) + p[name]["bias"]
            for name, source in [("query", queries), ("key", x), ("value", x)]
        )
        weights = numpy_moe.softmax(np.einsum("bqhw,bthw->bhqt", q, k) / np.sqrt(q.shape[-1]))
        mixed = np.einsum("bhqt,bthw->bqhw", weights, v)
        return np.einsum("bqhw,hwd->bqd", mixed, p["out"]["kernel"]) + p["out"]["bias"]

    patches = images.astype(np.float64).reshape(len(images), 4, 4, 3, 4, 3)
    x = np.einsum("brhcwk,hwkd->brcd", patches, params["embedding"]["kernel"])
    x = x.reshape(len(images), 12, -1) + params["embedding"]["bias"]
    if pooling == "token":
        x = np.concatenate([params["cls"].repeat(len(x), 0), x], 1)
    x += params["Encoder"]["posembed_input"]["pos_embedding"]
    for block in (params["Encoder"][f"encoderblock_{i}"] for i in range(2)):
        x += attention(block["SelfAttention"], *[norm(block["LayerNorm_0"], x)] * 2)
        y = norm(block["LayerNorm_1"], x)
        routing = {"k": 2, "capacity_factor": None, "batch_priority": False, "group_size": 99}
        valid = np.ones(y.shape[:2], bool)
        x += (
            numpy_moe.moe(block["Moe"], y, valid, **routing)
            if "Moe" in block
            else mlp(block["Mlp"], y)
        )
    x = norm(params["Encoder"]["encoder_norm"], x)
    if pooling == "attention":
        head = params["MapHead"]
        x = attention(head["MultiHeadDotProductAttention"], head["probe"].repeat(len(x), 0), x)
        x += mlp(head["Mlp"], norm(head["LayerNorm"], x))
    return dense(params["head"], x.mean(1) if pooling == "mean" else x[:, 0])


@pytest.mark.parametrize("placement", ["every-2", "dense", (0,)])
@pytest.mark.parametrize("pooling", ["token", "mean", "attention"])
def test_equals_numpy(pooling, placement):
    model, variables, images = build(pooling=pooling, placement=placement)
    out = jax.jit(model.apply)(variables, images)
    assert_trees_close(out.logits, numpy_vit(variables["params"], images, pooling), 1e-4)
    assert len(out.aux.dropped) == (placement != "dense")
    assert (out.aux.loss == 0) == (placement == "dense")


def test_attention_on_long_sequences_equals_jax():
    inputs = jax.random.normal(KEY, (2, 300, 16))

    def gradient(kernel):
        layer = layers.Attention(4, jnp.float32, hardware.local_target(), kernel)
        variables = layer.init(KEY, inputs, inputs)
        run = jax.jit(jax.value_and_grad(lambda v, x: jnp.sin(layer.apply(v, x, x)).mean(), (0, 1)))
        return run(variables, inputs), "while" in run.lower(variables, inputs).as_text()

    (got, looped), (want, _) = gradient("cpu"), gradient("xla")
    assert looped
    assert_trees_close(got, want, 1e-6)


@pytest.mark.parametrize("placement", ["dense", "every-1"])
def test_a_class_token_spares_the_last_block_most_of_its_work(placement):
    def flops(pooling):
        model, variables, images = build(depth=1, mlp_dim=512, pooling=pooling, placement=placement)
        logits = jax.jit(lambda *inputs: model.clone(layout="buffers").apply(*inputs).logits)
        return logits.lower(variables, images).cost_analysis()["flops"]

    assert flops("token") < flops("mean") / 3


def test_padding_rows_take_no_slots():
    model, variables, images = build(capacity_factor=0.4, placement="every-1")
    padded = jax.jit(model.apply)(variables, images, mask=np.arange(8) < 3)
    alone = jax.jit(model.apply)(variables, images[:3])
    assert_trees_close((padded.logits[:3], padded.aux), (alone.logits, alone.aux), 1e-5)


def test_dropout_follows_its_key_and_survives_remat():
    model, variables, images = build(dropout_rate=0.2)

    def gradient(model):
        def loss(variables, key):
            rngs = {"routing": KEY, "dropout": key}
            return (model.apply(variables, images, train=True, rngs=rngs).logits ** 2).mean()

        return jax.jit(jax.value_and_grad(loss))

    plain, other_key = gradient(model), jax.random.key(1)
    assert plain(variables, KEY)[0] != plain(variables, other_key)[0]
    assert_trees_close(
        gradient(model.clone(remat=True))(variables, KEY), plain(variables, KEY), 1e-5
    )


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_accelerator_path_is_close_to_float32_and_lowers(platform):
    model, variables, images = build(k=8)  # With every expert chosen, rounding flips no route.
    fast = model.clone(dtype=jnp.bfloat16, attention="xla", layout="buffers")
    logits = jax.jit(fast.apply)(variables, images).logits
    assert logits.dtype == jnp.float32
    assert_trees_close(logits, jax.jit(model.apply)(variables, images).logits, 0.05)

    gradient = jax.jit(jax.grad(lambda v: fast.clone(k=2).apply(v, images).logits.sum()))
    assert "bf16" in gradient.trace(variables).lower(lowering_platforms=(platform,)).as_text()


def test_placements():
    assert expert_blocks("last-5", 32) == (23, 25, 27, 29, 31)
    assert expert_blocks("every-3", 8) == (2, 5)
    for bad in ["last-5", "every-0", "every-9", "some", (8,)]:
        with pytest.raises(ValueError, match="placement is"):
            expert_blocks(bad, 8)


def test_integer_pixels_are_refused():
    with pytest.raises(ValueError, match=r"scale them to floats in \[-1, 1\]"):
        VMoE(**TINY).init(KEY, np.zeros((1, 8, 8, 3), np.uint8))
