"""What the loops over one sequence and over a batch share. Axes: see `skim.cells`.

Both rest on one fact. A skim leaves the tail of h alone, so the tail's product with the side's
weights holds from one read to the next, and a skim touches only the head.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from skim.cells import Cells
from skim.step import highest

# Up to this many rows, taking them one at a time is faster: always; and if they skim much.
MAX_SINGLE_ROWS, MAX_SKIMMING_SINGLE_ROWS = 2, 4


class Notes(NamedTuple):
    """What a loop writes down: the least from which the outputs follow.

    Attributes:
        choices: `[B, T]`. It starts as 1, so that a lone small cell need not be noted.
        after_skim: `[B, T, K]` the head of h at each skim.
        after_read: `[B, T, D]` h at each read.
    """

    choices: jax.Array
    after_skim: jax.Array
    after_read: jax.Array

    @classmethod
    def blank(cls, like: jax.Array, head: int, features: int) -> "Notes":
        """Notes for the rows and steps of `like [..., T, S]`."""
        shape = like.shape[:-1]
        return cls(
            full(like, 1, jnp.int32, shape),
            full(like, 0, jnp.float32, (*shape, head)),
            full(like, 0, jnp.float32, (*shape, features)),
        )


class Side(NamedTuple):
    """The side's products, split by how often they change.

    Attributes:
        from_input: `[B, T, S]` with x, for all steps at once; the offsets are included.
        head_kernel: `[K, S]`.
        tail_kernel: `[S, D - K]`. XLA multiplies a vector faster this way round.
        bias: `[S]` of the product with h.
    """

    from_input: jax.Array
    head_kernel: jax.Array
    tail_kernel: jax.Array
    bias: jax.Array

    def from_tail(self, tail: jax.Array) -> jax.Array:
        """`[S]` for `tail [D - K]`, or `[S, B]` for `tail [B, D - K]`."""
        product = jnp.dot(self.tail_kernel, tail.T)
        return product + lax.broadcast_in_dim(self.bias, product.shape, (0,))


def choose(cells: Cells, from_input: jax.Array, from_state: jax.Array) -> jax.Array:
    """The cell with the highest logit, from products `[S, ...]`."""
    columns = range(cells.first_logit, len(from_input))
    return highest([from_input[column] + from_state[column] for column in columns])


def full(like: jax.Array, value: int, dtype: Any, shape: tuple[int, ...]) -> jax.Array:
    """A constant array that, under `shard_map`, varies over the same mesh axes as `like`."""
    return jnp.full_like(like, value, dtype, shape)


def get(array: jax.Array, index: Any) -> jax.Array:
    """`array[index]`, with an index out of bounds clipped."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def put(array: jax.Array, index: Any, values: Any) -> jax.Array:
    """`array` with `values` at `index`. A write out of bounds is dropped."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)
