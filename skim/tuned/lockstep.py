"""Takes all rows of a batch through every cell, for as long as most of them read.

Giving each row a clock of its own costs gathers and scatters, which only many skims repay.
Axes: see `skim.cells`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim import step
from skim.cells import Cells, Sequences, State, Weights
from skim.tuned.common import full

_FORECAST_STEPS = 8
_REMEMBERED_ROWS = 256  # The share of reads is a running mean over about this many decisions.

_at = functools.partial(lax.dynamic_index_in_dim, axis=1, keepdims=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, axis=1)


class Begun(NamedTuple):
    """The steps before `clock` are done: their `outputs [B, T, D]` and `choices [B, T]` stand."""

    clock: jax.Array
    state: State
    outputs: jax.Array
    choices: jax.Array

    @classmethod
    def blank(cls, sequences: Sequences) -> "Begun":
        """Before the first step. A choice of 1 stands until a read is noted."""
        like, state = sequences.inputs, sequences.state
        outputs = full(like, 0, jnp.float32, (*like.shape[:2], state[-1].shape[1]))
        return cls(
            full(like, 0, jnp.int32, ()), state, outputs, full(like, 1, jnp.int32, like.shape[:2])
        )


def run(cells: Cells, weights: Weights, sequences: Sequences) -> Begun:
    """Stops, perhaps before the first step, once too few rows read; a plain RNN never does."""
    rows, longest = len(sequences.lengths), sequences.lengths.max()
    maps = step.multipliers(cells, step.maps_of(cells, weights), rows)
    # The fewer the rows, the less a read of some of them saves over a read of all.
    least_share, pace = 0.65 * rows / (rows + 12), min(rows / _REMEMBERED_ROWS, 0.25)

    def take(carry: tuple[Begun, jax.Array]) -> tuple[Begun, jax.Array]:
        (clock, state, outputs, choices), share = carry
        valid, offsets = clock < sequences.lengths, _at(sequences.offsets, clock)
        products = step.multiply(cells, maps, _at(sequences.inputs, clock), state[-1])
        state, logits = step.advance(cells, products, state, valid, offsets, None)
        choice = step.highest(jnp.unstack(logits + offsets, axis=1))
        outputs = _put(outputs, jnp.where(valid[:, None], state[-1], 0), clock)
        share += pace * (jnp.mean(valid & (choice == 0)) - share)
        return Begun(clock + 1, state, outputs, _put(choices, choice, clock)), share

    def goes_on(carry: tuple[Begun, jax.Array]) -> jax.Array:
        return (carry[0].clock < longest) & ((carry[1] > least_share) | (not cells.small))

    start = Begun.blank(sequences), _forecast(cells, weights, sequences)
    return lax.while_loop(goes_on, take, start)[0]


def _forecast(cells: Cells, weights: Weights, sequences: Sequences) -> jax.Array:
    """The share of rows that would read in the first steps, if their state stood still."""
    of_input, of_state = weights.gate(cells)
    x, offsets, valid = (
        array[:, :_FORECAST_STEPS]
        for array in (sequences.inputs, sequences.offsets, sequences.valid)
    )
    logits = of_input(x)[0] + of_state(sequences.state[-1])[0][:, None] + offsets
    return jnp.mean(valid & (step.highest(jnp.unstack(logits, axis=-1)) == 0))
