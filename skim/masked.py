"""Runs every cell at every step.

Training needs this by definition (Seo et al. 2018, section 3.2). It is also the reference for the
tuned path, and the inference path on accelerators. Axes: see `cells`; here time comes first.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim import step
from skim.cells import Cells, Result, Sequences, State, Weights
from skim.step import Maps, Products


class _Operands(NamedTuple):
    """All that has a derivative."""

    maps: Maps
    inputs: jax.Array  # [T, B, E]
    offsets: jax.Array  # [T, B, 1 + L]
    state: State
    temperature: jax.Array | None


def run(
    cells: Cells, weights: Weights, sequences: Sequences, temperature: jax.Array | None = None
) -> Result:
    """With a `temperature`, mixes the cells' states by a softmax of the logits plus offsets."""
    valid, maps = sequences.valid, step.maps_of(cells, weights)
    inputs, offsets = (array.swapaxes(0, 1) for array in (sequences.inputs, sequences.offsets))
    operands = _Operands(maps, inputs, offsets, sequences.state, temperature)
    state, per_step = _scan(cells, valid.T, operands)
    outputs, logits = (_unpadded(array.swapaxes(0, 1), valid) for array in per_step)
    choices = step.highest(jnp.unstack(logits + sequences.offsets, axis=-1))
    return Result(state, outputs, choices * valid, logits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan(cells: Cells, valid: jax.Array, operands: _Operands) -> Any:
    """The last state, and each step's h and logits."""
    state, (results, _) = _recorded_scan(cells, valid, operands)
    return state, results


def _recorded_scan(cells: Cells, valid: jax.Array, operands: _Operands) -> Any:
    """Also gives each step's products and the state before it, which `jit` drops if unused."""
    multipliers = step.multipliers(cells, operands.maps, valid.shape[1])

    def take(state: State, at_step: tuple[jax.Array, ...]) -> tuple[State, Any]:
        x, valid, offsets = at_step
        products = step.multiply(cells, multipliers, x, state[-1])
        new, logits = step.advance(cells, products, state, valid, offsets, operands.temperature)
        return new, ((new[-1], logits), (products, state))

    return lax.scan(take, operands.state, (operands.inputs, valid, operands.offsets))


@_scan.defjvp
def _scan_jvp(cells: Cells, primals: Any, tangents: Any) -> Any:
    """Leaves only the recurrence in the loop.

    Autodiff would add to the weights' gradient at each step. Here that gradient, and the inputs',
    are matmuls over all steps at once.
    """
    (valid, operands), (_, d) = primals, tangents
    # A NaN in the padding would reach the gradient.
    operands, d = (each._replace(inputs=_unpadded(each.inputs, valid)) for each in (operands, d))
    last, (results, (products, before)) = _recorded_scan(cells, valid, operands)

    # Rows that are split over devices must come first, or each device would gather them all.
    rows_first = jax.typeof(operands.inputs).sharding.mesh.size > 1

    def flattened(array: jax.Array) -> jax.Array:
        return lax.collapse(array.swapaxes(0, 1) if rows_first else array, 0, 2)

    def by_step(flat: jax.Array) -> jax.Array:
        if rows_first:
            return flat.reshape(*valid.T.shape, flat.shape[1]).swapaxes(0, 1)
        return flat.reshape(*valid.shape, flat.shape[1])

    # The backward pass multiplies by transposes, up to four times as fast if they are stored so.
    x, d_x, h = map(flattened, (operands.inputs, d.inputs, before[-1]))
    linear = [tuple(affine.linear() for affine in pair) for pair in operands.maps]
    linear_t, rows_t = lax.optimization_barrier(_transposed((linear, (x, h))))
    if valid.shape[1] > 1:  # For a single row, XLA would turn them back at each step.
        linear = _transposed(linear_t)

    def plus(products: Products, term: int, d_operand: jax.Array) -> Products:
        """With the change that comes of a change in x, for term 0, or in h, for term -1."""
        sums = [list(terms) for terms in products]
        for terms, pair in zip(sums, linear, strict=True):
            terms[term] += step.apply(cells, pair[term], d_operand)
        return sums

    given = plus(step.multiply(cells, d.maps, *_transposed(rows_t)), 0, d_x)
    given = jax.tree.map(by_step, given)

    def take(d_state: State, at_step: Any) -> tuple[State, Any]:
        valid, offsets, d_offsets, given, recorded = at_step
        # Fused into the arithmetic, taking a step's slice would keep that from being vectorised.
        products, state = lax.optimization_barrier(recorded)
        _, (d_state, d_logits) = jax.jvp(
            lambda products, state, *rest: step.advance(cells, products, state, valid, *rest),
            (products, state, offsets, operands.temperature),
            (plus(given, -1, d_state[-1]), d_state, d_offsets, d.temperature),
        )
        return d_state, (d_state[-1], d_logits)

    steps = valid, operands.offsets, d.offsets, given, (products, before)
    return (last, results), lax.scan(jax.checkpoint(take, prevent_cse=False), d.state, steps)


def _unpadded(x: jax.Array, valid: jax.Array) -> jax.Array:
    return jnp.where(valid[..., None], x, 0)


def _transposed(tree: Any) -> Any:
    return jax.tree.map(jnp.transpose, tree)
