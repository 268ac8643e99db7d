"""The modules, against fairseq's numbers and against each other."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fconv_helpers import MODEL, TINY, full_pass, random_sources, reference_variables, unpadded
from helpers import assert_trees_close, perturbed

import convs2s
from convs2s import ARCHITECTURES, EOS, PAD, Architecture, ConvS2S, shift_right
from convs2s.architecture import parse
from convs2s.data.packing import PackedBatches, Tokens
from convs2s.objective import losses

EXPECTED = dict(np.load(TINY / "expected.npz"))
SOURCE, PREVIOUS = EXPECTED["src_tokens"], EXPECTED["prev_output_tokens"]


def test_folding_gives_each_word_of_a_large_vocabulary_its_norm():
    kernel = np.random.default_rng(0).standard_normal((256, 40_000), np.float32)
    layer = {"kernel": kernel, "scale": np.linspace(1, 2, 40_000), "bias": np.zeros(40_000)}
    folded = jax.jit(convs2s.fold_weight_norm)(layer)["kernel"]
    np.testing.assert_allclose(np.linalg.norm(folded, axis=0), layer["scale"], 1e-5)


@pytest.mark.parametrize("prepare", [dict, convs2s.fold_weight_norm])
def test_matches_fairseq(prepare):
    variables = prepare(reference_variables())
    encoded = jax.jit(functools.partial(MODEL.apply, method="encode"))(variables, SOURCE)
    got = full_pass(variables, SOURCE, PREVIOUS)._asdict() | encoded._asdict()
    for name in ("logits", "attention", "keys", "values"):
        np.testing.assert_allclose(got[name], EXPECTED[name], atol=1e-4, err_msg=name)


def test_the_side_and_amount_of_padding_do_not_matter():
    right = np.full((3, 20), PAD)
    for row, tokens in zip(right, map(unpadded, SOURCE), strict=True):
        row[: len(tokens)] = tokens
    logits = full_pass(reference_variables(), right, PREVIOUS).logits
    np.testing.assert_allclose(logits, EXPECTED["logits"], atol=1e-4)


def test_steps_equal_the_full_pass():
    variables, source = reference_variables(), random_sources(3, 9)
    previous = np.random.default_rng(1).integers(2, 24, (3, 2, 11))  # Two hypotheses a source.

    @jax.jit
    def stepwise(previous):
        model = MODEL.bind(variables)
        encoded = model.encode(source)

        def step(frames, now):
            inputs = now[0], jnp.full(3, now[1]), encoded, frames
            return MODEL.apply(variables, *inputs, method="step")[::-1]

        frames = convs2s.blank_frames(MODEL.architecture, 3, 2)
        return jax.lax.scan(step, frames, (previous.transpose(2, 0, 1), jnp.arange(11)))[1]

    got = stepwise(previous)
    for beam in range(2):
        want = full_pass(variables, source, previous[:, beam])
        assert_trees_close(
            jax.tree.map(lambda x, k=beam: x[:, :, k].swapaxes(0, 1), got), want, 2e-4
        )


def test_a_packed_batch_has_the_smoothed_loss_of_its_pairs_alone():
    variables, sources = reference_variables(), random_sources(20, 9)
    targets = np.minimum(random_sources(20, 7, seed=1), 23)
    pairs = Tokens(zip(map(unpadded, sources), map(unpadded, targets), strict=True))
    batch = PackedBatches(pairs, 1000, 0, devices=8).batch(0)
    assert batch.source_segments.max() > 2
    loss = jax.jit(lambda params: losses(MODEL, params, batch, 0.1, None))

    logits = np.float64(full_pass(variables, sources, shift_right(targets)).logits)[targets != PAD]
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    right = np.eye(24)[targets[targets != PAD]]
    smoothed = np.where(right, 0.9, 0.1 / 23)
    want = -(smoothed * log_probs).sum(), -(right * log_probs).sum(), len(right)
    np.testing.assert_allclose(loss(variables["params"]), want, rtol=1e-5)


@pytest.mark.parametrize("length", [1, 2])
def test_a_kernel_may_be_longer_than_the_sequence(length):
    conv, x = convs2s.GatedConv(3, 7), np.random.default_rng(0).normal(size=(2, length, 4))
    variables = conv.init(jax.random.key(0), x)
    kernel, padded = variables["params"]["kernel"], np.pad(x, ((0, 0), (3, 3), (0, 0)))
    both = sum(padded[:, tap : tap + length] @ np.asarray(kernel[tap]) for tap in range(7))
    want = both[..., :3] / (1 + np.exp(-both[..., 3:]))
    assert_trees_close(conv.apply(variables, x, np.ones((2, length), int)), want, 1e-5)


def test_initialisation_is_the_papers():
    shape = Architecture("[(128, 3)]", "[(128, 5)]", features=64, output_features=96)
    params = jax.jit(ConvS2S(300, 400, shape, 0.2).init)(jax.random.key(0), SOURCE, PREVIOUS)
    encoder, decoder = params["params"]["encoder"], params["params"]["decoder"]
    for layer, variance in [
        (encoder["input"], 0.8 / 64),
        (encoder["conv_0"], 4 * 0.8 / (3 * 128)),
        (encoder["output"], 1 / 128),
        (decoder["conv_0"], 4 * 0.8 / (5 * 128)),
        (decoder["attention_0"]["query"], 1 / 128),
        (decoder["logits"], 0.8 / 96),
    ]:
        kernel = np.reshape(layer["kernel"], (-1, len(layer["bias"])))
        assert np.var(kernel) == pytest.approx(variance, rel=0.06)
        np.testing.assert_allclose(layer["scale"], np.linalg.norm(kernel, axis=0), rtol=1e-5)
        assert not np.any(layer["bias"])
    for table in map(np.asarray, decoder["embed"].values()):
        assert (table.std(), table[PAD].any()) == (pytest.approx(0.1, rel=0.03), False)


def test_tied_logits_come_from_the_target_embeddings():
    shape = dataclasses.replace(MODEL.architecture, output_features=12)
    untied, tied = (MODEL.clone(architecture=dataclasses.replace(shape, tied=t)) for t in (0, 1))
    variables = perturbed(jax.jit(tied.init)(jax.random.key(0), SOURCE, PREVIOUS))
    got = jax.jit(tied.apply)(variables, SOURCE, PREVIOUS)
    decoder = variables["params"]["decoder"]
    decoder["logits"] = {"kernel": decoder["embed"]["tokens"].T, "bias": decoder.pop("logits_bias")}
    assert_trees_close(got, jax.jit(untied.apply)(variables, SOURCE, PREVIOUS), 1e-5)


def test_dropout_keeps_the_mean():
    conv, x = convs2s.GatedConv(6, 1, dropout_rate=0.3), np.ones((50, 200, 6), np.float32)
    # The gate is one half, so the output is half the input.
    params = {"kernel": np.eye(6, 12, dtype=np.float32)[None], "bias": np.zeros(12, np.float32)}
    y = 2 * conv.apply({"params": params}, x, train=True, rngs={"dropout": jax.random.key(0)})
    assert (np.mean(y == 0), np.mean(y)) == pytest.approx((0.3, 1), abs=0.01)


def test_bfloat16_is_close_and_lowers_for_accelerators():
    model, variables = MODEL.clone(dtype=jnp.bfloat16), reference_variables()
    logits = jax.jit(model.apply)(variables, SOURCE, PREVIOUS).logits
    assert logits.dtype == jnp.float32
    assert 0 < np.abs(logits - EXPECTED["logits"]).mean() < 0.05 * EXPECTED["logits"].std()

    def both(variables):
        gradient = jax.grad(lambda tree: model.apply(tree, SOURCE, PREVIOUS).logits.sum())
        return gradient(variables), convs2s.search(model, variables, SOURCE).tokens

    exported = jax.export.export(jax.jit(both), platforms=["tpu", "cuda"])(variables)
    assert "bf16" in exported.mlir_module()


def test_rows_beyond_a_position_table_are_refused():
    variables, fits, beyond = reference_variables(), np.full((1, 62), EOS), np.full((1, 63), EOS)
    assert np.isfinite(full_pass(variables, fits, fits).logits).all()
    with pytest.raises(ValueError, match="source has 63 positions, and the model holds 62"):
        full_pass(variables, beyond, fits)
    with pytest.raises(ValueError, match="target has 63 positions"):
        full_pass(variables, fits, beyond)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("fconv", 75_698_064),
        ("fconv_iwslt_de_en", 4_072_848),
        ("fconv_wmt_en_ro", 75_880_848),
        ("fconv_wmt_en_de", 127_903_120),
        ("fconv_wmt_en_fr", 176_444_816),
    ],
)
def test_a_named_architecture_has_as_many_weights_as_in_fairseq(name, count):
    model = ConvS2S(100, 200, ARCHITECTURES[name])
    shapes = jax.eval_shape(model.init, jax.random.key(0), SOURCE, PREVIOUS)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "[(1, 3) for _ in range(2)]",
        "[(8, 3)] * 10**9",
        "[(8, 3)] * 999 * 999",
        "[[[1] * 999] * 999] * 999",
        "99999999 * 99999999",
        "[(8, 3)] + 1",
        "(" * 5000,
        "'ab' * 3",
    ],
)
def test_layer_text_is_never_run_and_stays_small(text):
    with pytest.raises(ValueError, match="Cannot read the layers"):
        parse(text)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"encoder": "[]"}, "encoder is"),
        ({"decoder": [(8, 0)]}, "decoder is"),
        ({"encoder": "(8, 3)"}, "encoder is"),
        ({"encoder": [(8, 3, 2)]}, "span 2"),
        ({"encoder": [(3, 512)]}, "kernel of 512"),
        ({"attention": "[True]"}, "each of the 20"),
        ({"attention": False}, "at least one True"),
        ({"tied": True}, "tied embeddings need"),
    ],
)
def test_impossible_architectures_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Architecture(**fields)
