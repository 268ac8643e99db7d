"""Both inference paths, against NumPy and against Flax's own cells."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skim_reference
from helpers import assert_trees_close, assert_trees_identical
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from skim_helpers import FEATURES, INPUTS, everything, random_inputs, random_variables

import skim
from skim import SkimGRU, SkimLSTM

# The masked path, and the tuned one for sequences one at a time and for a batch.
PATHS = pytest.mark.parametrize(("path", "rows"), [("masked", 3), ("tuned", 2), ("tuned", 24)])


@pytest.mark.parametrize(
    ("kind", "small", "path", "rows"),
    [
        (SkimLSTM, 3, "masked", 3),
        (SkimLSTM, 3, "masked", 64),
        (SkimLSTM, 3, "tuned", 1),
        (SkimLSTM, 3, "tuned", 70),
        (SkimLSTM, 0, "tuned", 2),
        (SkimLSTM, FEATURES, "tuned", 7),
        (SkimLSTM, (2, 5, 0), "tuned", 20),
        (SkimGRU, 0, "tuned", 7),
        (SkimGRU, (2, 5, 0), "masked", 3),
        (SkimGRU, (2, 5, 0), "tuned", 2),
        (SkimGRU, 4, "tuned", 20),
    ],
)
def test_agrees_with_numpy(kind, small, path, rows):
    layer, steps = kind(FEATURES, small, implementation=path), 37
    run = everything(layer)
    for seed, threshold in enumerate([0.5, 0.1, 0.9, 1.0]):
        rng, x = np.random.default_rng(seed), random_inputs(rows, steps, seed=seed)
        variables = random_variables(layer, seed=seed)
        lengths = rng.permutation([steps, 0, *rng.integers(0, steps, rows)][:rows])
        first = rng.uniform(-1, 1, (layer.kind.parts, rows, FEATURES)).astype(np.float32)
        initial = tuple(first) if kind is SkimLSTM else first[0]
        carry, y, trace = jax.device_get(
            run(variables, x, seq_lengths=lengths, initial_carry=initial, threshold=threshold)
        )
        for row, n in enumerate(lengths):
            state, outputs, choices, probabilities = skim_reference.run(
                variables["params"], x[row, :n], first[:, row], threshold
            )
            assert trace.choices[row].tolist() == choices + [0] * (steps - n)
            assert trace.valid[row].sum() == n
            assert not y[row, n:].any()
            got = (
                [part[row] for part in jax.tree.leaves(carry)],
                y[row, :n],
                trace.log_probs[row, :n],
            )
            for actual, desired in zip(got, (state, outputs, np.log(probabilities)), strict=True):
                np.testing.assert_allclose(np.ravel(actual), np.ravel(desired), atol=2e-5)
        if threshold == 0.5:
            assert len(np.unique(trace.choices)) == 1 + np.size(small)


@pytest.mark.parametrize(("kind", "rows"), [(SkimLSTM, 1), (SkimGRU, 2), (SkimLSTM, 64)])
def test_a_plain_layer_agrees_with_numpy(kind, rows):
    variables, x = random_variables(kind(FEATURES, 3)), random_inputs(rows, 6)
    _, y, _ = everything(kind(FEATURES, ()))(variables, x, seq_lengths=np.full(rows, 5))
    zeros = np.zeros((kind.kind.parts, FEATURES))
    want = skim_reference.run(variables["params"], x[-1, :5], zeros, threshold=1)[1]
    np.testing.assert_allclose(y[-1], np.pad(want, ((0, 1), (0, 0))), atol=2e-5)


@pytest.mark.parametrize("reads_first", [True, False])
@pytest.mark.parametrize(("rows", "steps"), [(24, 60), (3, 1500)])  # The second has two windows.
def test_a_batch_that_changes_between_reading_and_skimming_agrees_with_numpy(
    rows, steps, reads_first
):
    layer, x, lengths = SkimLSTM(FEATURES, 3), random_inputs(rows, steps), steps - np.arange(rows)
    variables = random_variables(layer)
    variables["params"]["gate"]["kernel"][0] = 4, -4
    x[..., 0] += np.where((np.arange(steps) % 60 < 20) == reads_first, 3, -3)[None]
    carry, y, trace = jax.device_get(everything(layer)(variables, x, seq_lengths=lengths))
    early, late = trace.skimmed[:, :20].mean(), trace.skimmed[:, 20:37].mean()
    assert (late - early if reads_first else early - late) > 0.8
    for row, n in enumerate(lengths):
        want = skim_reference.run(variables["params"], x[row, :n], np.zeros((2, FEATURES)))
        assert trace.choices[row, :n].tolist() == want[2]
        np.testing.assert_allclose([part[row] for part in carry], want[0], atol=2e-5)
        np.testing.assert_allclose(y[row], np.pad(want[1], ((0, steps - n), (0, 0))), atol=2e-5)


@PATHS
def test_a_skim_leaves_the_tail_bit_identical(path, rows):
    layer = SkimLSTM(FEATURES, 3, implementation=path)
    variables, x, run = random_variables(layer), random_inputs(rows, 20), everything(layer)
    before, y, trace = jax.device_get(run(variables, x))
    skimmed = trace.skimmed[:, 1:]
    assert 0 < skimmed.mean() < 1
    np.testing.assert_array_equal(y[:, 1:, 3:][skimmed], y[:, :-1, 3:][skimmed])
    assert (y[:, 1:, 3:] != y[:, :-1, 3:])[~skimmed].all()

    after, _, _ = run(variables, x, initial_carry=before, threshold=0.0)
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(new[:, 3:], old[:, 3:])
        assert (new[:, :3] != old[:, :3]).any(1).all()


@PATHS
def test_nan_in_the_big_cell_cannot_reach_an_all_skim_run(path, rows):
    layer = SkimLSTM(FEATURES, 3, implementation=path)
    params, x, run = random_variables(layer)["params"], random_inputs(rows, 9), everything(layer)
    poisoned = {**params, "big": jax.tree.map(lambda array: array * np.nan, params["big"])}
    clean, got = (run({"params": p}, x, threshold=0.0) for p in (params, poisoned))
    assert got[2].skimmed.all()
    assert np.isfinite(got[1]).all()
    assert_trees_identical(got, clean)
    assert np.isnan(run({"params": poisoned}, x, threshold=0.5)[1]).any()


@pytest.mark.parametrize(
    ("layer", "cell", "options"),
    [
        (SkimLSTM(FEATURES, 3), nn.OptimizedLSTMCell, {}),
        (SkimLSTM(FEATURES, ()), nn.LSTMCell, {"reverse": True}),
        (SkimGRU(FEATURES, 3), nn.GRUCell, {"reverse": True, "keep_order": True}),
        (SkimGRU(FEATURES, 3, implementation="masked"), nn.GRUCell, {"time_major": True}),
        (SkimLSTM(FEATURES, 3), nn.LSTMCell, {"time_major": True, "reverse": True}),
    ],
)
def test_always_reading_equals_flax(layer, cell, options):
    stock, x, lengths = nn.RNN(cell(FEATURES)), random_inputs(6, 6), np.array([6, 1, 3, 5, 2, 6])
    theirs, ours = random_variables(stock, seed=1), random_variables(layer)
    ours["params"]["big"] = theirs["params"]["cell"]
    want_carry, want = stock.apply(theirs, x, seq_lengths=lengths, return_carry=True, **options)
    carry, y, trace = everything(layer, **options)(ours, x, seq_lengths=lengths, threshold=1.0)
    valid = np.arange(6)[None] < lengths[:, None]
    valid = valid.T if options.get("time_major") else valid
    np.testing.assert_array_equal(trace.valid, valid)
    assert not trace.skimmed.any()
    assert_trees_close((carry, y), (want_carry, np.asarray(want) * valid[..., None]), 1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_padding_and_batching_change_nothing(reverse):
    layer = SkimLSTM(FEATURES, 3, reverse=reverse, keep_order=True)
    variables, x, run = random_variables(layer), random_inputs(20, 15), everything(layer)
    x[0, 9:] = np.nan
    carry, y, trace = run(variables, x, seq_lengths=np.arange(9, 29) % 16)
    alone = run(variables, x[:1, :9])
    assert_trees_close(jax.tree.map(lambda part: part[:1], carry), alone[0], 1e-5)
    assert_trees_close(jax.tree.map(lambda a: a[:1, :9], (y, trace)), alone[1:], 1e-5)
    assert np.isfinite(y).all()


def test_a_stream_can_be_fed_in_pieces():
    layer = SkimGRU(FEATURES, 3)
    variables, x = random_variables(layer), random_inputs(2, 12)
    carry, pieces = np.zeros((2, FEATURES), np.float32), []
    for piece in np.split(x, [4, 4, 8], axis=1):  # One is empty.
        carry, y = layer.apply(variables, piece, initial_carry=carry, return_carry=True)
        pieces.append(y)
    whole = layer.apply(variables, x, return_carry=True)
    assert_trees_close((carry, np.concatenate(pieces, 1)), whole, 1e-5)


def test_takes_any_number_of_batch_axes_and_vmap():
    layer = SkimLSTM(FEATURES, 3, reverse=True)
    variables, x, lengths = random_variables(layer), random_inputs(6, 5), np.arange(6)
    run = everything(layer)
    want = run(variables, x, seq_lengths=lengths)
    nested = run(variables, x.reshape(2, 3, 5, INPUTS), seq_lengths=lengths.reshape(2, 3))
    assert_trees_close(jax.tree.map(lambda a: a.reshape(6, *a.shape[2:]), nested), want, 1e-5)
    assert_trees_close(
        jax.vmap(lambda x, n: run(variables, x, seq_lengths=n))(x, lengths), want, 1e-5
    )


def test_a_new_threshold_needs_no_compilation():
    layer, traces = SkimLSTM(FEATURES, 3), []
    variables, x = random_variables(layer), random_inputs(1, 200)

    @jax.jit
    def rate(threshold):
        traces.append(threshold)
        return layer.apply(variables, x, threshold=threshold, return_trace=True)[1].skim_rate

    rates = [float(rate(threshold)) for threshold in (0.0, 0.3, 0.7, 1.0)]
    assert 1 == rates[0] > rates[1] > rates[2] > rates[3] == 0
    assert len(traces) == 1


@pytest.mark.parametrize("rows", [1, 20])
def test_the_default_on_a_cpu_runs_the_big_cell_in_a_loop_of_data_dependent_length(rows):
    def loops(layer):
        jaxpr = jax.make_jaxpr(layer.apply)(random_variables(layer), random_inputs(rows, 4))
        return "while[" in str(jaxpr)

    assert loops(SkimLSTM(FEATURES, 3))
    assert not loops(SkimLSTM(FEATURES, 3, implementation="masked"))


@pytest.mark.parametrize("rows", [1, 20])
def test_memory_grows_with_the_outputs_and_no_loop_copies_them(rows):
    layer = SkimLSTM(64, 3)
    lowered = jax.jit(layer.apply).lower(random_variables(layer), random_inputs(rows, 1000))
    compiled = lowered.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * rows * 1000 * 64 * 4
    loops = compiled.as_text().partition("ENTRY")[0]
    assert not re.search(rf"f32\[({rows},1000|{rows * 1000}),64\]\S* copy\(", loops)


def test_the_tuned_path_has_the_derivatives_of_numpy():
    layer, x = SkimGRU(FEATURES, 3), random_inputs(1, 6)
    variables, direction = random_variables(layer), random_inputs(1, 6, seed=1)

    def reference(step):
        inputs = x[0] + step * np.float64(direction[0])
        return np.sum(skim_reference.run(variables["params"], inputs, np.zeros((1, FEATURES)))[1])

    def total(x):
        return layer.apply(variables, x).sum()

    want = pytest.approx((reference(1e-6) - reference(-1e-6)) / 2e-6, rel=1e-3)
    assert np.vdot(jax.jit(jax.grad(total))(x), direction) == want
    assert jax.jit(lambda: jax.jvp(total, (x,), (direction,))[1])() == want


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
@pytest.mark.parametrize("path", ["tuned", "masked"])
def test_runs_on_a_batch_that_is_split_over_devices(how, path):
    layer = SkimLSTM(FEATURES, 3, implementation=path, reverse=True)
    variables, x, lengths = random_variables(layer), random_inputs(40, 5), np.arange(40) % 6

    def run(variables, x, lengths):
        return layer.apply(variables, x, seq_lengths=lengths)

    want = jax.jit(run)(variables, x, lengths)
    axis_type = AxisType.Explicit if how == "Explicit" else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((8,), ("data",), axis_types=(axis_type,))):
        if how == "shard_map":
            run = jax.shard_map(run, in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
        got = jax.jit(run)(variables, *jax.device_put((x, lengths), P("data")))
    assert_trees_close(got, want, 1e-5)


def test_bfloat16_keeps_a_float32_state_and_lowers_for_accelerators():
    layer = SkimLSTM(FEATURES, 3, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    x = random_inputs(2, 5)
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {jnp.dtype(jnp.bfloat16)}
    y = layer.apply(variables, x.astype(jnp.bfloat16), threshold=1.0)
    assert y.dtype == jnp.float32
    assert_trees_close(y, layer.clone(dtype=jnp.float32).apply(variables, x, threshold=1.0), 2e-2)
    masked = jax.jit(layer.clone(implementation="masked").apply)
    exported = jax.export.export(masked, platforms=["tpu", "cuda"])(variables, x)
    assert "bf16" in exported.mlir_module()


@pytest.mark.parametrize("rows", [1, 20])
def test_the_state_stays_float32_where_jax_allows_64_bits(rows):
    layer, x = SkimLSTM(FEATURES, (3, 0)), np.float64(random_inputs(rows, 5))
    variables = random_variables(layer)
    with jax.enable_x64():
        for options in ({}, {"train": True, "rngs": {"skim": jax.random.key(0)}}):
            y = jax.eval_shape(functools.partial(layer.apply, **options), variables, x)
            assert y.dtype == jnp.float32


def test_bidirectional_layers_stack_and_agree_with_flax():
    class Stack(nn.Module):
        wrapper: type

        @nn.compact
        def __call__(self, x, lengths):
            for name in ("lower", "upper"):
                forward, backward = SkimLSTM(FEATURES, 3, parent=None), SkimGRU(4, 1, parent=None)
                x = self.wrapper(forward, backward, name=name)(x, seq_lengths=lengths)
            return x

    inputs = random_inputs(2, 6), np.array([6, 4])
    variables = random_variables(Stack(skim.Bidirectional), *inputs)
    ours, theirs = (
        jax.jit(Stack(wrapper).apply)(variables, *inputs)
        for wrapper in (skim.Bidirectional, nn.Bidirectional)
    )
    assert ours.shape == (2, 6, FEATURES + 4)
    assert_trees_close(ours, theirs, 1e-6)


def test_flops_follow_the_formula():
    # The spec's worked example: E = D = 100, a small cell of 10, and 68% skimmed.
    flops = SkimLSTM(100, 10).flops(100, [32, 68])
    assert flops.plain == 100 * 2 * 4 * 100 * 200
    assert flops.reduction == pytest.approx(2.54, abs=0.005)
    assert SkimGRU(8, (2, 0)).flops(4, [1, 1, 1]).used == 2 * 12 * (3 * 8 + 3 * 2 + 0 + 3 * 3)
    assert SkimLSTM(8, ()).flops(4, [5]).reduction == 1


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"small_features": 13}, {}, "small_features is 13"),
        ({"small_features": (2, -1)}, {}, "small_features is"),
        ({"implementation": "fast"}, {}, "use tuned or masked"),
        ({}, {"threshold": 50}, "threshold is 50"),
        ({}, {"threshold": float("nan")}, "threshold is nan"),
        ({}, {"seq_lengths": [1, 5]}, "use 0 to 4"),
        ({}, {"seq_lengths": [1, 2, 3]}, r"integers of shape \(2,\)"),
        ({}, {"initial_carry": np.zeros((2, FEATURES))}, r"a pair \(c, h\)"),
        ({}, {"train": True}, 'rngs={"skim": key}'),
    ],
)
def test_mistakes_are_named(fields, options, message):
    variables = random_variables(SkimLSTM(FEATURES))
    with pytest.raises(ValueError, match=message):
        SkimLSTM(FEATURES, **fields).apply(variables, random_inputs(2, 4), **options)
