"""The loop over one sequence: an outer loop over reads, and an inner one over each run of skims.

A read would spend half its time on x, whose product is far cheaper in a matmul of many tokens
than alone. Which tokens will be read is not known ahead, but the gate's own product with x
foretells it well. So tokens are ranked by that, and multiplied a block of ranks at a time, when a
read first needs the block. A poor forecast costs time, and changes no result. A long sequence is
ranked a window at a time, which bounds the memory of the products.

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
from skim.tuned.lockstep import Begun

_BLOCK, _WINDOW = 32, 1024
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


class _Window:
    """The steps from `clock` to `stop`, with `order [N, M]`: those likeliest to be read first."""

    def __init__(
        self, cells: Cells, from_input: jax.Array, clock: jax.Array, length: jax.Array
    ) -> None:
        size = min(_WINDOW, len(from_input))
        self._first = jnp.minimum(clock, len(from_input) - size)
        self.stop, places = jnp.minimum(self._first + size, length), jnp.arange(size, dtype="i4")
        logits = lax.dynamic_slice_in_dim(from_input, self._first, size)[:, cells.first_logit :]
        is_due = (self._first + places >= clock) & (self._first + places < length)
        order = lax.top_k(jnp.where(is_due, logits[:, 0] - logits[:, 1:].max(1), -jnp.inf), size)[1]
        self._ranks, block = jnp.zeros_like(order).at[order].set(places), min(_BLOCK, size)
        self.order = self._first + jnp.pad(order, (0, -size % block)).reshape(-1, block)

    def rank(self, clock: jax.Array) -> jax.Array:
        return _at(self._ranks, clock - self._first)


def run(
    cells: Cells, weights: Weights, side: Side, sequences: Sequences, begun: Begun
) -> tuple[State, Notes]:
    """As `batch.run`, but takes the rows one after another."""

    def run_row(row: tuple) -> tuple[State, Notes]:
        from_input, sequence, state, outputs, choices = row
        blank = Notes.blank(from_input, cells.head, outputs.shape[1])
        start = _Progress(begun.clock, state, blank._replace(choices=choices, after_read=outputs))
        return _run_row(cells, weights, side._replace(from_input=from_input), sequence, start)[1:]

    return lax.map(run_row, (side.from_input, sequences, *begun[1:]))


def _run_row(
    cells: Cells, weights: Weights, side: Side, sequence: Sequences, start: _Progress
) -> _Progress:
    features, head = len(start.state[-1]), cells.head
    big_state = weights.big_state if features in _UNFUSED else weights.big_state.fused()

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

    def next_block(window: _Window, carry: tuple) -> tuple:
        """Multiplies one more block, then goes on until a read needs yet another."""
        progress, done, products = carry
        new = weights.big_input(get(sequence.inputs, _at(window.order, done)))
        products = [_put(old, part, done) for old, part in zip(products, new, strict=True)]
        ready = (done + 1) * window.order.shape[1]

        def can_read(progress: _Progress) -> jax.Array:
            return (progress.clock < window.stop) & (window.rank(progress.clock) < ready)

        def read_then_skims(progress: _Progress) -> _Progress:
            clock, state, notes = progress
            from_input = [_at(lax.collapse(part, 0, 2), window.rank(clock)) for part in products]
            state = cells.read(from_input, big_state(state[-1]), state)
            notes = notes._replace(
                choices=_put(notes.choices, jnp.int32(0), clock),
                after_read=_put(notes.after_read, state[-1], clock),
            )
            return skims(clock + 1, state, notes)

        return lax.while_loop(can_read, read_then_skims, progress), done + 1, products

    def next_window(progress: _Progress) -> _Progress:
        like = side.from_input
        window = _Window(cells, like, progress.clock, sequence.lengths)
        products = full(like, 0, jnp.float32, (*window.order.shape, features))
        return lax.while_loop(
            lambda carry: carry[0].clock < window.stop,
            functools.partial(next_block, window),
            (progress, full(like, 0, jnp.int32, ()), [products] * len(cells.kind.gates)),
        )[0]

    return lax.while_loop(lambda p: p.clock < sequence.lengths, next_window, skims(*start))
