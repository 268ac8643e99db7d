"""The networks that answer questions."""

import itertools

import jax
import numpy as np
import pytest
import reader_reference
from helpers import perturbed

from gatework.jaxprs import matmul_flops
from skim.qa.answerer import best_spans
from skim.readers import AttentionReader, BiDAF, Embedding, Words, flops

PASSAGES, QUESTIONS = [9, 4, 1, 0], [3, 1, 2, 0]


def words(lengths, seed):
    """Their padding holds junk."""
    rng, shape = np.random.default_rng(seed), (len(lengths), max(lengths))
    spelling = rng.integers(0, 256, (*shape, 12), np.uint8)
    cues = rng.random((*shape, 2), np.float32)
    return Words(rng.integers(0, 20, shape), spelling, cues, np.array(lengths))


def build(kind, small, layers):
    filters, highways = (3, 2) if kind is BiDAF else (0, 0)
    reader = kind(Embedding(20, 5, True, 0.3, filters, highways, 0.2), 4, small, layers, 0.2)
    shapes = jax.eval_shape(reader.init, jax.random.key(0), words([1], 0), words([1], 0))
    return reader, perturbed(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), 0.5)


@pytest.mark.parametrize(("kind", "layers"), [(AttentionReader, 2), (BiDAF, 1)])
def test_readers_agree_with_numpy_whatever_the_padding(kind, layers):
    reader, variables = build(kind, 2, layers)
    texts = words(PASSAGES, 1), words(QUESTIONS, 2)
    reading = jax.device_get(jax.jit(reader.apply)(variables, *texts, threshold=0.45))
    assert np.isfinite([reading.start, reading.end]).all()
    for row, length in enumerate(PASSAGES[:-1]):
        alone = [[part[row, : text.lengths[row]] for part in text[:3]] for text in texts]
        start, end, choices = reader_reference.read(variables["params"], *alone, 0.45)
        np.testing.assert_allclose(np.exp(reading.start[row, :length]), start, atol=1e-5)
        np.testing.assert_allclose(np.exp(reading.end[row, :length]), end, atol=1e-5)
        assert {n: t.choices[row, :length].tolist() for n, t in reading.traces.items()} == choices
    assert 0.2 < np.mean([t.choices[0] for t in reading.traces.values()]) < 0.8


@pytest.mark.parametrize("kind", [AttentionReader, BiDAF])
def test_flops_are_those_of_the_traced_matmuls(kind):
    plain, variables = build(kind, (), 2)
    texts = words([9, 9], 1), words([3, 3], 2)
    traced = jax.jit(plain.clone(implementation="masked").apply).trace(variables, *texts)
    names, params = list(traced.out_info.traces), variables["params"]
    work = flops.count(plain, params, {name: np.full((2, 1), 9) for name in names}, np.full(2, 3))
    assert work.used == work.plain == matmul_flops(traced.jaxpr.jaxpr)

    skimming, _ = build(kind, 2, 2)
    taken = {name: np.array([[9, 0], [0, 9]]) for name in names}
    saved = sum(8 * (4 - 2) * (flops.input_features(params, name) + 4) * 9 for name in names)
    steps = {name: 24 if name.startswith("encoder") else 18 for name in names}
    gates = sum(2 * 2 * (flops.input_features(params, name) + 4) * steps[name] for name in names)
    expected = work.plain - saved + gates, work.plain
    assert flops.count(skimming, params, taken, np.full(2, 3)) == expected


@pytest.mark.parametrize("longest", [1, 3, 50])
def test_the_best_span_is_that_of_a_full_search(longest):
    start, end = np.random.default_rng(longest).standard_normal((2, 20, 11), np.float32)
    found, scores = jax.jit(best_spans, static_argnums=2)(start, end, longest)
    for row, (span, score) in enumerate(zip(found.tolist(), scores.tolist(), strict=True)):
        pairs = itertools.combinations_with_replacement(range(11), 2)
        totals = {(i, j): start[row, i] + end[row, j] for i, j in pairs if j - i < longest}
        assert (tuple(span), score) == max(totals.items(), key=lambda item: item[1])
