"""Picks the loop for a batch size, and turns its notes into outputs. Axes: see `skim.cells`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from skim import masked
from skim.cells import Cells, Result, Sequences, State, Weights
from skim.tuned import batch, lockstep, single
from skim.tuned.common import MAX_SINGLE_ROWS, Notes, Side, get
from skim.tuned.lockstep import Begun


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(cells: Cells, weights: Weights, sequences: Sequences) -> Result:
    """Equals `masked.run` without a temperature, which also gives its derivatives."""
    loop = _together if len(sequences.lengths) > MAX_SINGLE_ROWS else _singly
    _, state, outputs, choices = (loop if cells.small else lockstep.run)(cells, weights, sequences)
    # Few callers want the logits. Computed here and not in the loop, they cost nothing if unused.
    of_input, of_state = weights.gate(cells)
    (before,), (after,) = of_state(sequences.state[-1][:, None]), of_state(outputs)
    logits = of_input(sequences.inputs)[0] + jnp.concatenate([before, after[:, :-1]], 1)
    valid = sequences.valid
    return Result(state, outputs, choices * valid, jnp.where(valid[..., None], logits, 0))


@run.defjvp
def _run_jvp(cells: Cells, primals: Any, tangents: Any) -> tuple[Result, Result]:
    return jax.jvp(functools.partial(masked.run, cells), primals, tangents)


def _singly(cells: Cells, weights: Weights, sequences: Sequences) -> Begun:
    side = _side(cells, weights, sequences)
    state, notes = lax.map(
        lambda row: single.run(cells, weights, side._replace(from_input=row[0]), row[1]),
        (side.from_input, sequences),
    )
    return _finished(sequences, state, notes, 0)


def _together(cells: Cells, weights: Weights, sequences: Sequences) -> Begun:
    def on_own_clocks(begun: Begun) -> Begun:
        # Or else XLA would move the side's product out of this loop, and always compute it.
        own, _ = lax.optimization_barrier((sequences, begun.clock))
        state, notes = batch.run(cells, weights, _side(cells, weights, own), sequences, begun)
        return _finished(sequences, state, notes, begun.clock)

    # A loop of at most one turn: `cond` would copy the outputs.
    longest, begun = sequences.lengths.max(), lockstep.run(cells, weights, sequences)
    return lax.while_loop(lambda begun: begun.clock < longest, on_own_clocks, begun)


def _side(cells: Cells, weights: Weights, sequences: Sequences) -> Side:
    (from_input,) = weights.side_input(sequences.inputs)  # [B, T, S]
    (kernel,), (bias,) = weights.side_state
    offsets = jnp.pad(sequences.offsets, ((0, 0), (0, 0), (cells.first_logit, 0)))
    return Side(from_input + offsets, kernel[: cells.head], kernel[cells.head :].T, bias)


def _finished(sequences: Sequences, state: State, notes: Notes, whole: jax.Array | int) -> Begun:
    """Before step `whole`, the notes have all of each output, as they have at a read."""
    read = (notes.choices == 0) | (jnp.arange(notes.choices.shape[1]) < whole)[None]
    outputs = _outputs(notes, read, sequences.state[-1], sequences.valid)
    return Begun(sequences.lengths.max(), state, outputs, notes.choices)


def _outputs(notes: Notes, read: jax.Array, first: jax.Array, valid: jax.Array) -> jax.Array:
    """`[B, T, D]`, where a skim has its own head and the tail of the last `read`, or of `first`.

    It works in place, a row at a time: the fresh pages of a second array would cost more.
    """
    (rows, steps), head = read.shape, notes.after_skim.shape[-1]
    last_read = lax.cummax(jnp.where(read, jnp.arange(rows * steps).reshape(rows, steps), -1), 1)

    def gather(row: jax.Array | int, outputs: jax.Array) -> jax.Array:
        source = get(last_read, row)
        held = get(lax.collapse(outputs, 0, 2), source)
        held = jnp.where(source[:, None] < 0, get(first, row)[None], held)
        return jnp.where(get(valid, row)[:, None], held, 0)

    def write(row: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # A row is written a turn after it is gathered, or XLA would copy all rows at each turn.
        outputs, held = carry
        heads = jnp.where(get(skimmed, row)[:, None], get(notes.after_skim, row), held[:, :head])
        for part in (held, heads):
            outputs = lax.dynamic_update_index_in_dim(outputs, part, row, 0)
        return outputs, gather(row + 1, outputs)

    skimmed = valid & ~read
    return lax.fori_loop(0, rows, write, (notes.after_read, gather(0, notes.after_read)))[0]
