"""Picks the loop for a batch size, and turns its notes into outputs. Axes: see `skim.cells`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from skim import masked
from skim.cells import SIDE_PRECISION, Affine, Cells, Result, Sequences, Weights
from skim.tuned import batch, single
from skim.tuned.common import Notes, Side, get

# Up to this many rows, taking them one at a time is faster.
_MAX_SINGLE_ROWS = 4


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(cells: Cells, weights: Weights, sequences: Sequences) -> Result:
    """Equals `masked.run` without a temperature, which also gives its derivatives."""
    (from_input,) = weights.side_input(sequences.inputs, SIDE_PRECISION)  # [B, T, S]
    (kernel,), biases = weights.side_state
    side = Side(
        from_input + jnp.pad(sequences.offsets, ((0, 0), (0, 0), (cells.first_logit, 0))),
        kernel[: cells.head],
        Affine((kernel[cells.head :],), biases),
    )
    if len(from_input) > _MAX_SINGLE_ROWS:
        state, notes = batch.run(cells, weights, side, sequences)
    else:
        state, notes = lax.map(
            lambda row: single.run(cells, weights, side._replace(from_input=row[0]), row[1]),
            (side.from_input, sequences),
        )

    first, valid = sequences.state[-1], sequences.valid
    outputs = _outputs(notes, first, valid)
    # Few callers want the logits. Computed here and not in the loop, they cost nothing if unused.
    gate = jax.tree.map(lambda array: array[..., cells.first_logit :], weights.side_state)
    (before,), (after,) = gate(first[:, None], SIDE_PRECISION), gate(outputs, SIDE_PRECISION)
    logits = from_input[..., cells.first_logit :] + jnp.concatenate([before, after[:, :-1]], 1)
    return Result(state, outputs, notes.choices * valid, jnp.where(valid[..., None], logits, 0))


@run.defjvp
def _run_jvp(cells: Cells, primals: Any, tangents: Any) -> tuple[Result, Result]:
    return jax.jvp(functools.partial(masked.run, cells), primals, tangents)


def _outputs(notes: Notes, first: jax.Array, valid: jax.Array) -> jax.Array:
    """`[B, T, D]`, where a skim has its own head and the tail of the last read, or of `first`.

    It works in place, a row at a time: the fresh pages of a second array would cost more.
    """
    read, head = notes.choices == 0, notes.after_skim.shape[-1]
    last_read = lax.cummax(jnp.where(read, jnp.arange(read.shape[1])[None], -1), 1)

    def fill(row: jax.Array, outputs: jax.Array) -> jax.Array:
        source = last_read[row]
        held = jnp.where(source[:, None] < 0, first[row][None], get(outputs, (row, source)))
        heads = jnp.where(read[row][:, None], held[:, :head], notes.after_skim[row])
        filled = jnp.where(valid[row][:, None], jnp.concatenate([heads, held[:, head:]], 1), 0)
        return lax.dynamic_update_index_in_dim(outputs, filled, row, 0)

    return lax.fori_loop(0, len(read), fill, notes.after_read)
