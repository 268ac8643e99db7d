"""The loop over one sequence: an outer loop over reads, and an inner one over each run of skims.

A read would spend half its time on x, whose product is far cheaper in a matmul of many tokens
than alone. Which tokens will be read is not known ahead, but the gate's own product with x
foretells it well. So tokens are ranked by that, and multiplied a block of ranks at a time, when a
read first needs the block. A poor forecast costs time, and changes no result.

Axes: see `skim.cells`, without B. N blocks of M tokens.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim import step
from skim.cells import Cells, Sequences, State, Weights
from skim.tuned.common import Notes, Side, choose, full, get

_BLOCK = 32
# At these widths, copying the gates' kernels side by side costs more than one product saves over
# several. Below them the copy is trifling, and above them one product is split over threads.
_UNFUSED = range(129, 257)

# A dynamic slice fuses with its neighbours and is written in place; a gather or scatter may not.
_at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class _Progress(NamedTuple):
    clock: jax.Array  # The step to take next.
    state: State
    notes: Notes


def run(cells: Cells, weights: Weights, side: Side, sequence: Sequences) -> tuple[State, Notes]:
    """The last state `[D]`, and the notes."""
    features, head = len(sequence.state[-1]), cells.head
    big_state = weights.big_state if features in _UNFUSED else weights.big_state.fused()
    order, rank = _ranking(cells, side.from_input, sequence.lengths)

    def skims(clock: jax.Array, state: State, notes: Notes) -> _Progress:
        from_tail = side.from_tail(state[-1][head:])

        def from_state(heads: State) -> jax.Array:
            return from_tail + jnp.dot(heads[-1], side.head_kernel)

        def choice(clock: jax.Array, product: jax.Array) -> jax.Array:
            return choose(cells, _at(side.from_input, clock), product)

        def skim(carry: tuple) -> tuple:
            clock, product, heads, choices, after_skim = carry
            options = cells.skim(_at(side.from_input, clock), product, heads, 0)
            chosen = choice(clock, product)
            heads = tuple(step.select(chosen - 1, parts) for parts in zip(*options, strict=True))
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
        return _Progress(clock, state, Notes(choices, after_skim, notes.after_read))

    def next_block(carry: tuple) -> tuple:
        """Multiplies one more block, then goes on until a read needs yet another."""
        progress, done, products = carry
        new = weights.big_input(get(sequence.inputs, _at(order, done)))
        products = [_put(old, part, done) for old, part in zip(products, new, strict=True)]
        ready = (done + 1) * order.shape[1]

        def can_read(progress: _Progress) -> jax.Array:
            return (progress.clock < sequence.lengths) & (_at(rank, progress.clock) < ready)

        def read_then_skims(progress: _Progress) -> _Progress:
            clock, state, notes = progress
            from_input = [_at(lax.collapse(part, 0, 2), _at(rank, clock)) for part in products]
            state = cells.read(from_input, big_state(state[-1]), state)
            notes = notes._replace(
                choices=_put(notes.choices, jnp.int32(0), clock),
                after_read=_put(notes.after_read, state[-1], clock),
            )
            return skims(clock + 1, state, notes)

        return lax.while_loop(can_read, read_then_skims, progress), done + 1, products

    like = side.from_input
    zero = full(like, 0, jnp.int32, ())
    products = [full(like, 0, jnp.float32, (*order.shape, features))] * len(cells.kind.gates)
    start = skims(zero, sequence.state, Notes.blank(like, head, features))
    (_, state, notes), _, _ = lax.while_loop(
        lambda carry: carry[0].clock < sequence.lengths, next_block, (start, zero, products)
    )
    return state, notes


def _ranking(cells: Cells, from_input: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The steps in blocks `[N, M]`, those likeliest to be read first; and each one's rank `[T]`."""
    steps = jnp.arange(len(from_input))
    read, small = from_input[:, cells.first_logit], from_input[:, cells.first_logit + 1 :]
    order = lax.top_k(jnp.where(steps < length, read - small.max(1), -jnp.inf), len(steps))[1]
    rank = jnp.zeros_like(order).at[order].set(steps.astype(jnp.int32))
    size = min(_BLOCK, len(order))
    return jnp.pad(order, (0, -len(order) % size)).reshape(-1, size), rank
