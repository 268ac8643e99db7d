"""Takes all rows of a batch through every cell, for as long as most of them read.

Giving each row a clock of its own costs gathers and scatters, which only many skims repay.
Axes: see `skim.cells`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim import step
from skim.cells import Cells, Sequences, State, Weights
from skim.tuned.common import MAX_SINGLE_ROWS, MAX_SKIMMING_SINGLE_ROWS, full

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


def run(cells: Cells, weights: Weights, sequences: Sequences) -> Begun:
    """Stops, perhaps before the first step, once too few rows read; a plain RNN never does."""
    rows, longest = len(sequences.lengths), sequences.lengths.max()
    if not cells.small:
        take = _stepper(cells, weights, sequences)
        return lax.while_loop(lambda b: b.clock < longest, lambda b: take(b)[0], blank(sequences))

    reads, valid = _forecast(cells, weights, sequences)
    begun = _while_all_read(cells, weights, sequences, (reads == valid).all())
    take = _stepper(cells, weights, sequences)
    # The fewer the rows, the less a read of some of them saves over a read of all.
    least_share, pace = 0.65 * rows / (rows + 12), min(rows / _REMEMBERED_ROWS, 0.25)
    if rows <= MAX_SKIMMING_SINGLE_ROWS:  # Each is then on its own, and waits for no other.
        least_share = 0.5

    def goes_on(carry: tuple[Begun, jax.Array]) -> jax.Array:
        (clock, *_), share = carry
        # Rows that end look like rows that skim, but a last few steps would not repay a change.
        return (clock < longest) & ((share > least_share) | (4 * (longest - clock) < clock))

    def turn(carry: tuple[Begun, jax.Array]) -> tuple[Begun, jax.Array]:
        (before, share), (after, choice) = carry, take(carry[0])
        reading = jnp.mean((before.clock < sequences.lengths) & (choice == 0))
        return after, share + pace * (reading - share)

    return lax.while_loop(goes_on, turn, (begun, reads.mean()))[0]


def _while_all_read(
    cells: Cells, weights: Weights, sequences: Sequences, is_likely: jax.Array
) -> Begun:
    """Runs the big cell and the gate alone, up to the first step at which any row skims."""
    skipping = Cells(cells.kind, (0,) * len(cells.small), cells.target)
    take = _stepper(skipping, Weights(*weights[:2], *weights.gate(cells)), sequences)

    def turn(carry: tuple[Begun, jax.Array]) -> tuple[Begun, jax.Array]:
        before, (after, choice) = carry[0], take(carry[0])
        stands = ~((choice > 0) & (before.clock < sequences.lengths)).any()
        # A step that is taken back leaves notes, which the next loop must find blank.
        choices = _put(after.choices, jnp.where(stands, choice, 1), before.clock)
        clock, state = jax.tree.map(functools.partial(jnp.where, stands), after[:2], before[:2])
        return Begun(clock, state, after.outputs, choices), stands

    return lax.while_loop(
        lambda carry: carry[1] & (carry[0].clock < sequences.lengths.max()),
        turn,
        (blank(sequences), is_likely),
    )[0]


def _stepper(
    cells: Cells, weights: Weights, sequences: Sequences
) -> Callable[[Begun], tuple[Begun, jax.Array]]:
    """A function that takes one step, and also gives its choices `[B]`."""
    rows = len(sequences.lengths)
    maps = step.multipliers(cells, step.maps_of(cells, weights), rows)
    # A row or two would not repay loading x's weights at each step.
    ahead = maps[0][0](sequences.inputs)[0] if rows <= MAX_SINGLE_ROWS and len(maps) == 1 else None

    def take(begun: Begun) -> tuple[Begun, jax.Array]:
        clock, state, outputs, choices = begun
        valid, offsets = clock < sequences.lengths, _at(sequences.offsets, clock)
        if ahead is None:
            products = step.multiply(cells, maps, _at(sequences.inputs, clock), state[-1])
        else:
            products = [[_at(ahead, clock), *maps[0][1](state[-1])]]
        state, logits = step.advance(cells, products, state, valid, offsets, None)
        choice = step.highest(jnp.unstack(logits + offsets, axis=1))
        outputs = _put(outputs, jnp.where(valid[:, None], state[-1], 0), clock)
        return Begun(clock + 1, state, outputs, _put(choices, choice, clock)), choice

    return take


def blank(sequences: Sequences) -> Begun:
    """Before the first step. A choice of 1 stands until another is noted."""
    like, state = sequences.inputs, sequences.state
    outputs = full(like, 0, jnp.float32, (*like.shape[:2], state[-1].shape[1]))
    choices = full(like, 1, jnp.int32, like.shape[:2])
    return Begun(full(like, 0, jnp.int32, ()), state, outputs, choices)


def _forecast(cells: Cells, weights: Weights, sequences: Sequences) -> tuple[jax.Array, jax.Array]:
    """Which of the first tokens would be read if the state stood still, and which are valid."""
    of_input, of_state = weights.gate(cells)
    x, offsets, valid = (
        array[:, :_FORECAST_STEPS]
        for array in (sequences.inputs, sequences.offsets, sequences.valid)
    )
    logits = of_input(x)[0] + of_state(sequences.state[-1])[0][:, None] + offsets
    return valid & (step.highest(jnp.unstack(logits, axis=-1)) == 0), valid
