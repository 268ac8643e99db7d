"""The Gumbel-softmax mixture, sampled decisions, and the losses that steer the gate."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import skim_reference
from helpers import assert_trees_close, perturbed
from skim_helpers import FEATURES, everything, random_inputs, random_variables

import skim
from skim import SkimGRU, SkimLSTM, Trace

RNGS = {"skim": jax.random.key(0)}


def with_fixed_gate(layer, probabilities):
    variables = random_variables(layer)
    variables["params"]["gate"]["kernel"] *= 0
    variables["params"]["gate"]["bias"] = np.log(np.float32(probabilities))
    return variables


@pytest.mark.parametrize("layer", [SkimLSTM(FEATURES, 3), SkimGRU(FEATURES, (4, 0))])
def test_training_mixes_the_states_as_numpy_does(layer, monkeypatch):
    monkeypatch.setattr(jax.random, "gumbel", lambda key, shape, dtype: jnp.zeros(shape))
    variables, x = random_variables(layer), random_inputs(1, 8)
    _, y, _ = everything(layer, train=True)(variables, x, temperature=0.7, rngs=RNGS)
    zeros = np.zeros((layer.kind.parts, FEATURES))
    want = skim_reference.run(variables["params"], x[0], zeros, mix_at=0.7)[1]
    np.testing.assert_allclose(y[0], want, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (SkimLSTM(FEATURES, 3), 2),
        (SkimLSTM(FEATURES, ()), 64),
        (SkimGRU(FEATURES, (4, 0)), 2),
        (SkimLSTM(FEATURES, 3), 1),
    ],
)
def test_every_gradient_is_numpy_s(layer, rows, monkeypatch):
    monkeypatch.setattr(jax.random, "gumbel", lambda key, shape, dtype: jnp.zeros(shape))
    lengths, first = np.array([5, 3] + [0] * rows)[:rows], random_inputs(2, rows, 3)
    first = first.reshape(2, rows, -1)[: layer.kind.parts, :, :FEATURES]
    point = random_variables(layer)["params"], random_inputs(rows, 5), first, np.float32(0.7)

    def ours(params, x, first, temperature):
        carry = tuple(first) if len(first) > 1 else first[0]
        options = {"initial_carry": carry, "seq_lengths": lengths, "temperature": temperature}
        y = layer.apply({"params": params}, x, train=True, rngs=RNGS, **options)
        return (y**2).sum()

    def reference(step, moved, direction):
        params, x, first, temperature = (
            jax.tree.map(lambda a, b: a + step * np.float64(b), part, direction)
            if i == moved
            else part
            for i, part in enumerate(point)
        )
        params = {"gate": {"kernel": np.zeros((17, 2)), "bias": np.zeros(2)}, **params}
        mixing = {"mix_at": temperature} if layer.small_features else {"threshold": 1}
        runs = (
            skim_reference.run(params, x[row, :n], first[:, row], **mixing)
            for row, n in enumerate(lengths[:2])
        )
        return sum(np.square(run[1]).sum() for run in runs)

    for moved, gradient in enumerate(jax.jit(jax.grad(ours, range(4)))(*point)):
        direction = perturbed(jax.tree.map(np.zeros_like, point[moved]), 1, seed=1)
        want = (reference(1e-4, moved, direction) - reference(-1e-4, moved, direction)) / 2e-4
        assert optax.tree.vdot(gradient, direction) == pytest.approx(want, rel=2e-3, abs=1e-5)


def test_training_at_the_highest_threshold_is_plain_training():
    layer, x = SkimLSTM(FEATURES, 3), random_inputs(2, 5)
    variables = random_variables(layer)
    plain = layer.clone(small_features=()).apply(variables, x)
    assert_trees_close(layer.apply(variables, x, train=True, threshold=1, rngs=RNGS), plain, 1e-6)


@pytest.mark.parametrize("mode", ["train", "sample"])
def test_noise_differs_at_each_step_and_row_and_follows_the_gate(mode):
    layer = SkimLSTM(FEATURES, (3, 0))
    variables, run = with_fixed_gate(layer, [0.2, 0.5, 0.3]), everything(layer, **{mode: True})
    x = 0 * random_inputs(40, 100)
    choices = np.asarray(run(variables, x, rngs=RNGS)[2].choices)
    np.testing.assert_allclose(np.bincount(choices.ravel()) / 4000, [0.2, 0.5, 0.3], atol=0.03)
    by_chance = pytest.approx(0.2**2 + 0.5**2 + 0.3**2, abs=0.03)
    assert (choices[:, 1:] == choices[:, :-1]).mean() == by_chance
    assert (choices[1:] == choices[:-1]).mean() == by_chance
    other_key = run(variables, x, rngs={"skim": jax.random.key(1)})[2].choices
    assert (choices == other_key).mean() == by_chance


def test_the_task_loss_reaches_every_parameter_and_padding_changes_no_loss_or_gradient():
    layer = SkimLSTM(FEATURES, 3)
    variables, x, lengths = random_variables(layer), random_inputs(2, 5), np.array([5, 2])

    @jax.jit
    def measure(x, lengths):
        def task_loss(variables):
            _, y, trace = everything(layer, train=True)(
                variables, x, seq_lengths=lengths, rngs=RNGS
            )
            return y.sum(), (trace.skim_loss(0.1), trace.rate_loss(0.6), trace.skim_rate)

        return jax.grad(task_loss, has_aux=True)(variables)

    gradient, losses = measure(x, lengths)
    assert all(abs(leaf).max() > 1e-3 for leaf in jax.tree.leaves(gradient))
    padded = np.full((3, 9, x.shape[-1]), np.nan, np.float32)
    padded[0, :5], padded[1, :2] = x[0], x[1, :2]
    assert_trees_close(measure(padded, np.array([5, 2, 0])), (gradient, losses), 1e-5)


def test_bidirectional_trains_both_directions_with_their_own_noise():
    both = skim.Bidirectional(SkimLSTM(FEATURES, 3), SkimGRU(FEATURES, 3))
    params = {
        name: with_fixed_gate(layer, [0.5, 0.5])["params"]
        for name, layer in [("forward_rnn", both.forward_rnn), ("backward_rnn", both.backward_rnn)]
    }
    x, options = random_inputs(2, 60), {"seq_lengths": np.array([60, 20]), "rngs": RNGS}
    run = everything(both, train=True)
    (forward_carry, backward_carry), y, (forward, backward) = run({"params": params}, x, **options)
    assert_trees_close((forward_carry[1][1], backward_carry), (y[1, 19, :12], y[:, 0, 12:]), 1e-6)
    np.testing.assert_array_equal(forward.valid, backward.valid)
    assert (forward.choices[0] != backward.choices[0, ::-1]).any()
    traces = run({"params": params}, x, threshold=0.0, **options)[2]
    assert [float(trace.skim_rate) for trace in traces] == [1, 1]


def test_skim_loss_is_the_papers():
    p = np.float32([[[0.5, 0.3, 0.2], [0.1, 0.8, 0.1]], [[0.2, 0.4, 0.4], [0.9, 0.05, 0.05]]])
    trace = Trace(np.array([[0, 1], [1, 0]]), jnp.log(p), np.float32([[0.5, 0.5], [1, 0]]))

    def mean_surprise(first, second, third):
        return -(np.log(first) / 2 + np.log(second) / 2 + np.log(third)) / 2

    assert trace.skim_loss(0.02) == pytest.approx(0.02 * mean_surprise(0.5, 0.9, 0.8), rel=1e-5)
    each = mean_surprise(0.3, 0.8, 0.4) + 2 * mean_surprise(0.2, 0.1, 0.4)
    assert trace.skim_loss(jnp.array([1.0, 2.0])) == pytest.approx(each, rel=1e-5)
    assert trace.skim_rate == pytest.approx(2 / 3)


def test_a_target_rate_is_met_at_inference():
    layer, optimizer = SkimGRU(FEATURES, 3), optax.adam(0.02)
    x = random_inputs(16, 16)

    @jax.jit
    def rate_after_training(variables, target):
        def loss(variables, key):
            _, trace = layer.apply(variables, x, train=True, return_trace=True, rngs={"skim": key})
            return trace.rate_loss(target)

        def step(state, key):
            updates, opt_state = optimizer.update(jax.grad(loss)(state[0], key), state[1])
            return (optax.apply_updates(state[0], updates), opt_state), None

        keys = jax.random.split(jax.random.key(0), 100)
        (variables, _), _ = jax.lax.scan(step, (variables, optimizer.init(variables)), keys)
        return layer.apply(variables, x, return_trace=True)[1].skim_rate

    for target in (0.2, 0.6, 0.9):
        assert rate_after_training(random_variables(layer), target) == pytest.approx(
            target, abs=0.06
        )


def test_init_gives_the_same_parameters_in_any_mode_and_sets_the_memory_bias():
    layer, x = SkimLSTM(FEATURES, 3, memory_bias=1.0), random_inputs(2, 3)
    params = jax.jit(lambda: layer.init(jax.random.key(0), x, train=True))()["params"]
    stock = random_variables(nn.RNN(nn.LSTMCell(FEATURES)))["params"]["cell"]
    assert jax.tree.map(np.shape, params["big"]) == jax.tree.map(np.shape, stock)
    assert jax.tree.structure(params) == jax.tree.structure(random_variables(layer)["params"])
    assert (params["big"]["hf"]["bias"] == 1).all()
    assert not params["big"]["hi"]["bias"].any()
