"""Encodes many sources end to end, so that the encoder spends nothing on padding.

Axes: N sentences, S the widest, B slots, E embedding features.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convs2s.layers import Encoded
from convs2s.symbols import PAD

Encode = Callable[[jax.Array, jax.Array], Encoded]


class Sources(NamedTuple):
    """The encoded sentences, one after another.

    Attributes:
        memories: for each model, its keys and its values, `[tokens, E]`.
        starts: `[N]` where each sentence begins in those.
        lengths: `[N]`.
        width: S.
    """

    memories: list[tuple[jax.Array, jax.Array]]
    starts: jax.Array
    lengths: jax.Array
    width: int

    def of(self, sentences: jax.Array, width: int) -> list[Encoded]:
        """For each model, `sentences [B]` in a row of `width` each, padded on the right."""
        offsets = jnp.arange(width)[None]
        segments = offsets < self.lengths[sentences, None]
        rows = jnp.where(segments, self.starts[sentences, None] + offsets, 0)
        take = functools.partial(jnp.take, indices=rows, axis=0, mode="clip")
        return [Encoded(take(keys), take(values), segments) for keys, values in self.memories]


def encode_all(
    encoders: Sequence[Encode], features: Sequence[int], source: jax.Array, tile: int
) -> Sources:
    """Runs each of `encoders` over `source [N, S]`, about `tile` tokens at a time."""
    real, width = source != PAD, source.shape[1]
    lengths = real.sum(1, jnp.int32)
    ends = jnp.cumsum(lengths)
    # A sentence that a tile cuts is encoded again by the next, so a tile should hold several.
    tile = min(max(tile, 4 * width), source.size)
    size = source.size + tile
    places = jnp.where(real, (ends - lengths)[:, None] + jnp.cumsum(real, 1) - 1, size)
    numbers = jnp.broadcast_to(jnp.arange(1, len(source) + 1)[:, None], source.shape)
    tokens = jnp.full(size, PAD).at[places].set(source, mode="drop")
    segments = jnp.zeros(size, numbers.dtype).at[places].set(numbers, mode="drop")

    def encode_tile(carry: tuple[jax.Array, list]) -> tuple[jax.Array, list]:
        start, memories = carry
        piece = [lax.dynamic_slice_in_dim(x, start, tile)[None] for x in (tokens, segments)]
        memories = jax.tree.map(
            lambda memory, new: lax.dynamic_update_slice_in_dim(memory, new[0], start, 0),
            memories,
            [tuple(encode(*piece)[:2]) for encode in encoders],
        )
        return jnp.where(ends <= start + tile, ends, 0).max(), memories

    blank = [(jnp.zeros((size, count), jnp.float32),) * 2 for count in features]
    _, memories = lax.while_loop(lambda c: c[0] < ends[-1], encode_tile, (jnp.int32(0), blank))
    return Sources(memories, ends - lengths, lengths, width)
