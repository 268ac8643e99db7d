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

from skim import step
from skim.cells import Cells, Sequences, State, Weights
from skim.tuned.common import Notes, Side, choose, full, get, put
from skim.tuned.lockstep import Begun

# A read of fewer rows takes just as long, since it waits for the weights.
_MIN_READ_ROWS = 16
_NOWHERE = 2**31 - 1  # A write to this index is dropped.


def run(
    cells: Cells, weights: Weights, side: Side, sequences: Sequences, begun: Begun
) -> tuple[State, Notes]:
    """Goes on from where all rows have `begun`. Returns the last state `[B, D]`, and the notes."""
    loop = _Loop(cells, weights, side, sequences)
    done = lax.while_loop(lambda p: loop.unfinished(p).any(), loop.round, loop.start(begun))
    parts = zip(done.head, done.tail, strict=True)
    state = tuple(jnp.concatenate([head.T, tail], 1) for head, tail in parts)
    shape = sequences.inputs.shape[:2]
    return state, jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), done.notes)


def _flat(array: jax.Array) -> jax.Array:
    """`[B * T, ...]`. A token then has one index, which is quicker to gather by than two."""
    return lax.collapse(array, 0, 2)


class _Progress(NamedTuple):
    place: jax.Array  # [B] the token that each row takes next, among all B * T.
    waiting: jax.Array  # [B] whether that step is known to be a read.
    head: State  # [K, B]
    tail: State  # [B, D - K]
    from_tail: jax.Array  # [S, B]
    notes: Notes


@dataclasses.dataclass
class _Loop:
    cells: Cells
    weights: Weights
    side: Side
    sequences: Sequences

    def __post_init__(self) -> None:
        self.rows = len(self.sequences.lengths)
        self.few = min(self.rows, max(self.rows // 4, _MIN_READ_ROWS))
        self.enough = min(self.few, -(-self.rows // 2))  # To wait for all would idle most rows.
        self.starts = jnp.arange(self.rows) * self.sequences.inputs.shape[1]
        self.ends = self.starts + self.sequences.lengths
        self.head_kernel = self.side.head_kernel.T  # [S, K]
        maps = step.big_cell_alone(self.weights)
        self.big_cell = {n: step.multipliers(self.cells, maps, n) for n in (self.few, self.rows)}

    def start(self, begun: Begun) -> _Progress:
        state, head, like = begun.state, self.cells.head, self.side.from_input
        blank = Notes.blank(_flat(like), head, state[-1].shape[1])
        return _Progress(
            place=self.starts + begun.clock,
            waiting=full(like, 0, bool, (self.rows,)),
            head=tuple(part[:, :head].T for part in state),
            tail=tuple(part[:, head:] for part in state),
            from_tail=self.side.from_tail(state[-1][:, head:]),
            notes=blank._replace(choices=_flat(begun.choices), after_read=_flat(begun.outputs)),
        )

    def unfinished(self, p: _Progress) -> jax.Array:
        return p.place < self.ends

    def should_skim(self, p: _Progress) -> jax.Array:
        return (self.unfinished(p) & ~p.waiting).any() & (p.waiting.sum() < self.enough)

    def round(self, p: _Progress) -> _Progress:
        """Skims until enough rows wait or none can go on, then reads: all rows, if most wait."""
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
        from_input = get(_flat(self.side.from_input), p.place).T  # [S, B]
        from_state = p.from_tail + jnp.dot(self.head_kernel, p.head[-1])
        choice = choose(self.cells, from_input, from_state) * self.unfinished(p)
        options = self.cells.skim(from_input, from_state, p.head, 0)
        head = tuple(
            step.select(choice[None], parts) for parts in zip(p.head, *options, strict=True)
        )
        at = jnp.where(self.unfinished(p), p.place, _NOWHERE)
        notes = p.notes._replace(
            choices=put(p.notes.choices, at, choice) if len(options) > 1 else p.notes.choices,
            after_skim=put(p.notes.after_skim, at, head[-1].T),
        )
        waiting = (choice == 0) & self.unfinished(p)
        return p._replace(place=p.place + (choice > 0), waiting=waiting, head=head, notes=notes)

    def read(self, count: int, p: _Progress) -> _Progress:
        """Runs the big cell for up to `count` waiting rows."""
        rows = _Rows(p.waiting, p.place - self.starts, count)
        place = rows.take(p.place)
        state = tuple(
            jnp.concatenate([rows.take(head.T), rows.take(tail)], 1)
            for head, tail in zip(p.head, p.tail, strict=True)
        )
        x = get(_flat(self.sequences.inputs), place)
        products = step.multiply(self.cells, self.big_cell[count], x, state[-1])
        state = step.read(self.cells, products, state)
        heads, tails = zip(*(jnp.split(part, [self.cells.head], 1) for part in state), strict=True)
        at = jnp.where(rows.take(p.waiting), place, _NOWHERE)
        return _Progress(
            place=rows.update(p.place, place + 1),
            waiting=rows.update(p.waiting, False),
            head=tuple(rows.update(old, new.T, 1) for old, new in zip(p.head, heads, strict=True)),
            tail=tuple(map(rows.update, p.tail, tails)),
            from_tail=rows.update(p.from_tail, self.side.from_tail(tails[-1]), 1),
            notes=p.notes._replace(
                choices=put(p.notes.choices, at, 0),
                after_read=put(p.notes.after_read, at, state[-1]),
            ),
        )


class _Rows:
    """The `count` rows that a read takes: waiting ones, those furthest behind first.

    Others may fill up the matmul; their results are dropped. All of the batch needs no gather.
    """

    def __init__(self, waiting: jax.Array, steps_done: jax.Array, count: int) -> None:
        self._waiting, self._all = waiting, count == len(waiting)
        if not self._all:
            _, self._index = lax.top_k(jnp.where(waiting, -1.0 * steps_done, -jnp.inf), count)
            self._served = jnp.where(self.take(waiting), self._index, _NOWHERE)

    def take(self, array: jax.Array) -> jax.Array:
        return array if self._all else get(array, self._index)

    def update(self, old: jax.Array, new: jax.Array | bool, axis: int = 0) -> jax.Array:
        if self._all:
            return jnp.where(lax.broadcast_in_dim(self._waiting, old.shape, (axis,)), new, old)
        return put(old, (*[slice(None)] * axis, self._served), new)
