"""Picks the loop for a batch size, and turns its notes into outputs. Axes: see `skim.cells`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from skim import masked
from skim.cells import Cells, Result, Sequences, Weights
from skim.tuned import batch, single
from skim.tuned.common import Notes, Side, get

# Up to this many rows, taking them one at a time is faster.
_MAX_SINGLE_ROWS = 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(cells: Cells, weights: Weights, sequences: Sequences) -> Result:
    """Equals `masked.run` without a temperature, which also gives its derivatives."""
    (from_input,) = weights.side_input(sequences.inputs)  # [B, T, S]
    (kernel,), (bias,) = weights.side_state
    side = Side(
        from_input + jnp.pad(sequences.offsets, ((0, 0), (0, 0), (cells.first_logit, 0))),
        kernel[: cells.head],
        kernel[cells.head :].T,
        bias,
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
    (before,), (after,) = gate(first[:, None]), gate(outputs)
    logits = from_input[..., cells.first_logit :] + jnp.concatenate([before, after[:, :-1]], 1)
    return Result(state, outputs, notes.choices * valid, jnp.where(valid[..., None], logits, 0))


@run.defjvp
def _run_jvp(cells: Cells, primals: Any, tangents: Any) -> tuple[Result, Result]:
    return jax.jvp(functools.partial(masked.run, cells), primals, tangents)


def _outputs(notes: Notes, first: jax.Array, valid: jax.Array) -> jax.Array:
    """`[B, T, D]`, where a skim has its own head and the tail of the last read, or of `first`.

    It works in place, a row at a time: the fresh pages of a second array would cost more.
    """
    rows, steps = notes.choices.shape
    read, head = notes.choices == 0, notes.after_skim.shape[-1]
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
