"""The loop over one sequence: an outer loop over reads, and an inner one over each run of skims.

A read would spend half its time on x, whose product is ten times cheaper in a matmul of many
tokens than alone. Which tokens will be read is not known ahead, but the gate's own product with x
foretells it well. So tokens are ranked by that, and multiplied a block of ranks at a time, when a
read first needs the block. A poor forecast costs time and changes no result.

Axes: see `skim.cells`, without B. N blocks of M tokens.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim import masked
from skim.cells import SIDE_PRECISION, Cells, Sequences, State, Weights
from skim.tuned.common import Notes, Side, choose, full, get

_BLOCK = 32

# A dynamic slice fuses with its neighbours and is written in place; a gather or scatter may not.
_at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class _Blocks(NamedTuple):
    ready: jax.Array  # How many, from the first.
    products: tuple[jax.Array, ...]  # [N, M, D] for each gate of the big cell.


def run(cells: Cells, weights: Weights, side: Side, sequence: Sequences) -> tuple[State, Notes]:
    """The last state `[D]`, and the notes."""
    features, head = len(sequence.state[-1]), cells.head
    big_state = weights.big_state.fused()
    order, rank = _ranking(cells, side.from_input, sequence.lengths)
    size = order.shape[1]

    def skims(clock: jax.Array, state: State, notes: Notes) -> tuple[jax.Array, State, Notes]:
        from_tail = side.from_tail(state[-1][head:])

        def from_state(heads: State) -> jax.Array:
            return from_tail + jnp.dot(heads[-1], side.head_kernel, precision=SIDE_PRECISION)

        def choice(clock: jax.Array, product: jax.Array) -> jax.Array:
            return choose(cells, _at(side.from_input, clock), product)

        def skim(carry: tuple) -> tuple:
            clock, product, heads, choices, after_skim = carry
            options = cells.skim(_at(side.from_input, clock), product, heads, 0)
            chosen = choice(clock, product)
            heads = tuple(masked.select(chosen - 1, parts) for parts in zip(*options, strict=True))
            choices = _put(choices, chosen, clock) if len(options) > 1 else choices
            return clock + 1, from_state(heads), heads, choices, _put(after_skim, heads[-1], clock)

        heads = tuple(part[:head] for part in state)
        clock, _, heads, choices, after_skim = lax.while_loop(
            lambda carry: (carry[0] < sequence.lengths) & (choice(*carry[:2]) > 0),
            skim,
            (clock, from_state(heads), heads, notes.choices, notes.after_skim),
        )
        state = tuple(
            jnp.concatenate([new, old[head:]]) for new, old in zip(heads, state, strict=True)
        )
        return clock, state, Notes(choices, after_skim, notes.after_read)

    def multiply(blocks: _Blocks) -> _Blocks:
        new = weights.big_input(get(sequence.inputs, _at(order, blocks.ready)))
        parts = zip(blocks.products, new, strict=True)
        return _Blocks(
            blocks.ready + 1, tuple(_put(old, part, blocks.ready) for old, part in parts)
        )

    def read_then_skims(carry: tuple) -> tuple:
        clock, state, notes, blocks = carry
        place = _at(rank, clock)
        blocks = lax.while_loop(lambda blocks: blocks.ready * size <= place, multiply, blocks)
        from_input = [_at(product.reshape(-1, features), place) for product in blocks.products]
        state = cells.read(from_input, big_state(state[-1]), state)
        notes = notes._replace(
            choices=_put(notes.choices, 0, clock),
            after_read=_put(notes.after_read, state[-1], clock),
        )
        return *skims(clock + 1, state, notes), blocks

    like = side.from_input
    products = (full(like, 0, jnp.float32, (*order.shape, features)),) * len(cells.kind.gates)
    blocks = _Blocks(full(like, 0, jnp.int32, ()), products)
    start = skims(full(like, 0, jnp.int32, ()), sequence.state, Notes.blank(like, head, features))
    _, state, notes, _ = lax.while_loop(
        lambda carry: carry[0] < sequence.lengths, read_then_skims, (*start, blocks)
    )
    return state, notes


def _ranking(cells: Cells, from_input: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The steps in blocks `[N, M]`, those likeliest to be read first; and each one's rank `[T]`."""
    steps = jnp.arange(len(from_input))
    read, small = from_input[:, cells.first_logit], from_input[:, cells.first_logit + 1 :]
    order = jnp.argsort(jnp.where(steps < length, small.max(1) - read, jnp.inf)).astype(jnp.int32)
    rank = jnp.zeros_like(order).at[order].set(steps.astype(jnp.int32))
    size = min(_BLOCK, len(order))
    return jnp.pad(order, (0, -len(order) % size)).reshape(-1, size), rank
