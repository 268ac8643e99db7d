"""The arithmetic of one Skim-RNN step (Seo et al. 2018, section 3.1), for LSTM and GRU cells.

Axes: B rows, E input features, D state features, G gates of a cell, L small cells.
The *head* of the state is its first K entries, where K is the width of the widest small cell; the
*tail* is the rest, which only a read changes. The small cells and the gate together are the *side*.
Their products share one matrix of S columns: for each small cell its G gates, then 1 + L logits.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim.hardware import Target

State = tuple[jax.Array, ...]  # (c, h) for an LSTM, (h,) for a GRU.
Gates = Sequence[jax.Array]


def _lstm(from_input: Gates, from_state: Gates, state: State) -> State:
    i, f, g, o = map(jnp.add, from_input, from_state)
    c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return c, jax.nn.sigmoid(o) * jnp.tanh(c)


def _gru(from_input: Gates, from_state: Gates, state: State) -> State:
    r, z = (jax.nn.sigmoid(from_input[gate] + from_state[gate]) for gate in (0, 1))
    n = jnp.tanh(from_input[2] + r * from_state[2])
    return ((1 - z) * n + z * state[0],)


class Kind(NamedTuple):
    """A type of cell, in the terms of Flax's own.

    Attributes:
        gates: a letter for each. Its parameters are "i" + letter for x and "h" + letter for h.
        biased: the parameters that have a bias.
        memory: the parameter whose bias, when raised, makes the cell keep its state.
        parts: the number of arrays in the state.
        adds: whether it uses each gate's two products only as their sum.
        update: the next state, from each gate's products with x and with h.
    """

    gates: str
    biased: tuple[str, ...]
    memory: str
    parts: int
    adds: bool
    update: Callable[[Gates, Gates, State], State]


LSTM = Kind("ifgo", ("hi", "hf", "hg", "ho"), "hf", parts=2, adds=True, update=_lstm)
GRU = Kind("rzn", ("ir", "iz", "in", "hn"), "iz", parts=1, adds=False, update=_gru)


class Affine(NamedTuple):
    """A kernel and its bias, each in blocks of columns."""

    kernels: tuple[jax.Array, ...]
    biases: tuple[jax.Array, ...]

    def fused(self) -> "Affine":
        """The same map as one block."""
        return Affine((jnp.concatenate(self.kernels, 1),), (jnp.concatenate(self.biases),))

    def linear(self) -> "Affine":
        """The same map without its bias."""
        return self._replace(biases=jax.tree.map(jnp.zeros_like, self.biases))

    def __call__(self, x: jax.Array, precision: lax.PrecisionLike = None) -> list[jax.Array]:
        """The float32 product of `x` with each block, multiplied in the kernel's dtype."""
        options: dict[str, Any] = {"precision": precision, "preferred_element_type": jnp.float32}
        return [
            jnp.dot(x.astype(kernel.dtype), kernel, **options)
            + jnp.expand_dims(bias, range(x.ndim - 1))
            for kernel, bias in zip(self.kernels, self.biases, strict=True)
        ]


class Weights(NamedTuple):
    """The big cell's maps of x and of h, a block for each gate; and the side's, as one block."""

    big_input: Affine
    big_state: Affine
    side_input: Affine
    side_state: Affine

    def gate(self, cells: "Cells") -> tuple[Affine, Affine]:
        """The maps of x and of h onto the logits alone."""
        side = self.side_input, self.side_state
        return jax.tree.map(lambda array: array[..., cells.first_logit :], side)


@dataclasses.dataclass(frozen=True)
class Cells:
    """A big cell, and small ones of these widths, on a target device. A width of 0 skips."""

    kind: Kind
    small: tuple[int, ...]
    target: Target

    @property
    def head(self) -> int:
        """K."""
        return max(self.small, default=0)

    @property
    def first_logit(self) -> int:
        """The side's column that holds the logit of reading; those of the small cells follow."""
        return len(self.kind.gates) * sum(self.small)

    def read(self, from_input: Gates, from_state: Gates, state: State) -> State:
        """The big cell's next state `[B, D]`, from its products in one block or in G."""
        count = len(self.kind.gates)
        gates = (
            jnp.split(blocks[0], count, -1) if len(blocks) == 1 else blocks
            for blocks in (from_input, from_state)
        )
        return self.kind.update(next(gates), next(gates), state)

    def skim(
        self, from_input: jax.Array, from_state: jax.Array, head: State, axis: int
    ) -> list[State]:
        """The head that each small cell would leave. The S and K features lie along `axis`."""

        def cut(array: jax.Array, start: int, stop: int | None) -> jax.Array:
            return lax.slice_in_dim(array, start, stop, axis=axis)

        count, heads = len(self.kind.gates), []
        for width, before in zip(self.small, itertools.accumulate((0, *self.small)), strict=False):
            starts = [count * before + gate * width for gate in range(count)]
            written = self.kind.update(
                [cut(from_input, start, start + width) for start in starts],
                [cut(from_state, start, start + width) for start in starts],
                tuple(cut(part, 0, width) for part in head),
            )
            heads.append(
                tuple(
                    jnp.concatenate([new, cut(old, width, None)], axis)
                    for new, old in zip(written, head, strict=True)
                )
            )
        return heads


class Sequences(NamedTuple):
    """What a layer runs on.

    Attributes:
        inputs: `[B, T, E]`.
        lengths: `[B]`, from 0 to T.
        state: `[B, D]` each, before the first step.
        offsets: `[B, T, 1 + L]`, added to the gate's logits before the highest is chosen. They hold
            the threshold, and the Gumbel noise of sampling and training.
    """

    inputs: jax.Array
    lengths: jax.Array
    state: State
    offsets: jax.Array

    @property
    def valid(self) -> jax.Array:
        """`[B, T]` False for padding."""
        return jnp.arange(self.inputs.shape[1])[None] < self.lengths[:, None]


class Result(NamedTuple):
    """What a layer computes. Past a row's length, all but `state` is zero.

    Attributes:
        state: `[B, D]` each, after each row's last step.
        outputs: `[B, T, D]`.
        choices: `[B, T]` 0 for a read, or else the number of the small cell, from 1.
        logits: `[B, T, 1 + L]` of the gate, without offsets.
    """

    state: State
    outputs: jax.Array
    choices: jax.Array
    logits: jax.Array
