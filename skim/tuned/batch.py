"""The loop over a batch, in which each row keeps its own clock.

All rows skim until enough of them wait for a read; then the big cell serves those in one full
matmul. In lockstep, the few rows that read at each step would not repay loading its weights.

Axes: see `skim.cells`. The head is held as `[K, B]`, as K is too short to fill a vector register.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim import masked
from skim.cells import SIDE_PRECISION, Affine, Cells, Sequences, State, Weights
from skim.tuned.common import Notes, Side, choose, full, get, put

# A read of fewer rows takes just as long, since it waits for the weights.
_MIN_READ_ROWS = 16


def run(cells: Cells, weights: Weights, side: Side, sequences: Sequences) -> tuple[State, Notes]:
    """The last state `[B, D]`, and the notes."""
    loop = _Loop(cells, weights.big_input.fused(), weights.big_state.fused(), side, sequences)
    done = lax.while_loop(lambda p: loop.unfinished(p).any(), loop.round, loop.start())
    parts = zip(done.head, done.tail, strict=True)
    return tuple(jnp.concatenate([head.T, tail], 1) for head, tail in parts), done.notes


class _Progress(NamedTuple):
    clock: jax.Array  # [B] the step that each row takes next.
    waiting: jax.Array  # [B] whether that step is known to be a read.
    head: State  # [K, B]
    tail: State  # [B, D - K]
    from_tail: jax.Array  # [S, B]
    notes: Notes


@dataclasses.dataclass
class _Loop:
    cells: Cells
    big_input: Affine
    big_state: Affine
    side: Side
    sequences: Sequences

    def __post_init__(self) -> None:
        self.rows = len(self.sequences.lengths)
        self.few = min(self.rows, max(self.rows // 4, _MIN_READ_ROWS))
        self.head_kernel = self.side.head_kernel.T  # [S, K]

    def start(self) -> _Progress:
        state, head, like = self.sequences.state, self.cells.head, self.side.from_input
        return _Progress(
            clock=full(like, 0, jnp.int32, (self.rows,)),
            waiting=full(like, 0, bool, (self.rows,)),
            head=tuple(part[:, :head].T for part in state),
            tail=tuple(part[:, head:] for part in state),
            from_tail=self.side.from_tail(state[-1][:, head:]).T,
            notes=Notes.blank(like, head, state[-1].shape[1]),
        )

    def unfinished(self, p: _Progress) -> jax.Array:
        return p.clock < self.sequences.lengths

    def should_skim(self, p: _Progress) -> jax.Array:
        return (self.unfinished(p) & ~p.waiting).any() & (p.waiting.sum() < self.few)

    def round(self, p: _Progress) -> _Progress:
        """Skims until a few rows wait or none can go on, then reads: all rows, if most wait."""
        p = lax.while_loop(self.should_skim, self.skim, p)
        if self.few < self.rows:
            most = max(self.rows - self.few, self.few)
            read_all = functools.partial(self.read, self.rows)
            # A loop of at most one turn: `cond` would copy the notes.
            p = lax.while_loop(lambda p: p.waiting.sum() > most, read_all, p)
        read_few = functools.partial(self.read, self.few)
        return lax.while_loop(lambda p: p.waiting.any() & ~self.should_skim(p), read_few, p)

    def skim(self, p: _Progress) -> _Progress:
        """Each row decides on its next token, and takes it if a small cell will do."""
        at = jnp.arange(self.rows), p.clock
        from_input = get(self.side.from_input, at).T  # [S, B]
        from_state = p.from_tail + jnp.dot(self.head_kernel, p.head[-1], precision=SIDE_PRECISION)
        choice = choose(self.cells, from_input, from_state) * self.unfinished(p)
        options = self.cells.skim(from_input, from_state, p.head, 0)
        head = tuple(
            masked.select(choice[None], parts) for parts in zip(p.head, *options, strict=True)
        )
        notes = p.notes._replace(
            choices=put(p.notes.choices, at, choice) if len(options) > 1 else p.notes.choices,
            after_skim=put(p.notes.after_skim, at, head[-1].T),
        )
        waiting = (choice == 0) & self.unfinished(p)
        return p._replace(clock=p.clock + (choice > 0), waiting=waiting, head=head, notes=notes)

    def read(self, count: int, p: _Progress) -> _Progress:
        """Runs the big cell for up to `count` waiting rows, those furthest behind first."""
        rows = _Rows(p, count)
        clock = rows.take(p.clock)
        state = tuple(
            jnp.concatenate([rows.take(head.T), rows.take(tail)], 1)
            for head, tail in zip(p.head, p.tail, strict=True)
        )
        x = get(self.sequences.inputs, (rows.index, clock))
        state = self.cells.read(self.big_input(x), self.big_state(state[-1]), state)
        heads, tails = zip(*(jnp.split(part, [self.cells.head], 1) for part in state), strict=True)
        at = rows.served, clock
        return _Progress(
            clock=rows.update(p.clock, clock + 1),
            waiting=rows.update(p.waiting, False),
            head=tuple(rows.update(old, new.T, 1) for old, new in zip(p.head, heads, strict=True)),
            tail=tuple(map(rows.update, p.tail, tails)),
            from_tail=rows.update(p.from_tail, self.side.from_tail(tails[-1]).T, 1),
            notes=p.notes._replace(
                choices=put(p.notes.choices, at, 0),
                after_read=put(p.notes.after_read, at, state[-1]),
            ),
        )


class _Rows:
    """The `count` rows that a read takes. All of the batch needs no gather and no scatter.

    Attributes:
        index: `[count]` the rows. Those that do not wait only fill up the matmul.
        served: the same, but out of bounds for those, so that their results are dropped.
    """

    def __init__(self, p: _Progress, count: int) -> None:
        self._waiting, self._all = p.waiting, count == len(p.waiting)
        urgency = jnp.where(p.waiting, p.clock, jnp.iinfo(jnp.int32).max)
        self.index = jnp.arange(count) if self._all else jnp.argsort(urgency)[:count]
        self.served = jnp.where(self.take(p.waiting), self.index, len(p.waiting))

    def take(self, array: jax.Array) -> jax.Array:
        return array if self._all else get(array, self.index)

    def update(self, old: jax.Array, new: jax.Array | bool, axis: int = 0) -> jax.Array:
        if self._all:
            return jnp.where(lax.broadcast_in_dim(self._waiting, old.shape, (axis,)), new, old)
        return put(old, (*[slice(None)] * axis, self.served), new)
