"""Picks the loop for a batch size, and turns its notes into outputs. Axes: see `skim.cells`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from skim import masked
from skim.cells import Cells, Result, Sequences, Weights
from skim.tuned import batch, lockstep, single
from skim.tuned.common import MAX_SINGLE_ROWS, MAX_SKIMMING_SINGLE_ROWS, Notes, Side, get
from skim.tuned.lockstep import Begun

_NUMBERS_AT_A_TIME = 2**14  # Enough to repay a turn of a loop, and few enough for the cache.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(cells: Cells, weights: Weights, sequences: Sequences) -> Result:
    """Equals `masked.run` without a temperature, which also gives its derivatives."""
    loop = _skimming if cells.small else lockstep.run
    _, state, outputs, choices = loop(cells, weights, sequences)
    # Few callers want the logits. Computed here and not in the loop, they cost nothing if unused.
    of_input, of_state = weights.gate(cells)
    (before,), (after,) = of_state(sequences.state[-1][:, None]), of_state(outputs)
    logits = of_input(sequences.inputs)[0] + jnp.concatenate([before, after[:, :-1]], 1)
    valid = sequences.valid
    return Result(state, outputs, choices * valid, jnp.where(valid[..., None], logits, 0))


@run.defjvp
def _run_jvp(cells: Cells, primals: Any, tangents: Any) -> tuple[Result, Result]:
    return jax.jvp(functools.partial(masked.run, cells), primals, tangents)


def _skimming(cells: Cells, weights: Weights, sequences: Sequences) -> Begun:
    rows, longest = len(sequences.lengths), sequences.lengths.max()
    loop = batch.run if rows > MAX_SKIMMING_SINGLE_ROWS else single.run

    def on_own_clocks(begun: Begun) -> Begun:
        # Or else XLA would move the side's product out of the loop below, and always compute it.
        own, _ = lax.optimization_barrier((sequences, begun.clock))
        state, notes = loop(cells, weights, _side(cells, weights, own), sequences, begun)
        # Before the hand-over, the notes have all of each output, as they have at a read.
        read = (notes.choices == 0) | (jnp.arange(notes.choices.shape[1]) < begun.clock)[None]
        outputs = _outputs(notes, read, sequences.state[-1], sequences.valid)
        return Begun(longest, state, outputs, notes.choices)

    if rows <= MAX_SINGLE_ROWS:
        return on_own_clocks(lockstep.blank(sequences))
    # A loop of at most one turn: `cond` would copy the outputs.
    begun = lockstep.run(cells, weights, sequences)
    return lax.while_loop(lambda begun: begun.clock < longest, on_own_clocks, begun)


def _side(cells: Cells, weights: Weights, sequences: Sequences) -> Side:
    (from_input,) = weights.side_input(sequences.inputs)  # [B, T, S]
    (kernel,), (bias,) = weights.side_state
    offsets = jnp.pad(sequences.offsets, ((0, 0), (0, 0), (cells.first_logit, 0)))
    return Side(from_input + offsets, kernel[: cells.head], kernel[cells.head :].T, bias)


def _outputs(notes: Notes, read: jax.Array, first: jax.Array, valid: jax.Array) -> jax.Array:
    """`[B, T, D]`, where a skim has its own head and the tail of the last `read`, or of `first`.

    It works in place, a few rows at a time: the fresh pages of a second array would cost more.
    """
    (rows, steps), head = read.shape, notes.after_skim.shape[-1]
    last_read = lax.cummax(jnp.where(read, jnp.arange(rows * steps).reshape(rows, steps), -1), 1)
    few = max(min(_NUMBERS_AT_A_TIME // notes.after_read[0].size, rows // 8), 1)

    def at(array: jax.Array, turn: jax.Array | int) -> jax.Array:
        """The last turn may take some rows again, which changes nothing."""
        return lax.dynamic_slice_in_dim(array, turn * few, few, allow_negative_indices=False)

    def gather(turn: jax.Array | int, outputs: jax.Array) -> jax.Array:
        source = at(last_read, turn)
        held = get(lax.collapse(outputs, 0, 2), source)
        held = jnp.where(source[..., None] < 0, at(first, turn)[:, None], held)
        return jnp.where(at(valid, turn)[..., None], held, 0)

    def write(turn: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Rows are written a turn after they are gathered, or XLA would copy all rows at each turn.
        outputs, held = carry
        own = at(notes.after_skim, turn)
        for part in (held, jnp.where(at(skimmed, turn)[..., None], own, held[..., :head])):
            outputs = lax.dynamic_update_slice_in_dim(
                outputs, part, turn * few, 0, allow_negative_indices=False
            )
        return outputs, gather(turn + 1, outputs)

    skimmed, start = valid & ~read, (notes.after_read, gather(0, notes.after_read))
    return lax.fori_loop(0, -(-rows // few), write, start)[0]
