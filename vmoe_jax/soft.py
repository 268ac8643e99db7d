"""Soft MoE (Puigcerver et al. 2023, section 2.1): each slot holds a blend of a sequence's tokens.

Axes: G sequences, S tokens in a sequence, E experts, C slots per expert, D model width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Blends(NamedTuple):
    """Weights `[G, S, E, C]`, which are 0 for padding.

    Attributes:
        inward: of each token in each slot's input; sums to 1 over S.
        outward: of each slot's output in each token's; sums to 1 over E and C.
        precision: of the matmuls that apply them.
    """

    inward: jax.Array
    outward: jax.Array
    precision: str | None

    @property
    def gates(self) -> jax.Array:
        """`[G, S, E]` the weight of each expert in each token's output."""
        return self.outward.sum(-1)

    def dispatch(self, tokens: jax.Array) -> jax.Array:
        """`[G, S, D]` to `[G, E, C, D]`."""
        inward = self.inward.astype(tokens.dtype)
        return jnp.einsum("gsec,gsd->gecd", inward, tokens, precision=self.precision)

    def combine(self, outputs: jax.Array) -> jax.Array:
        """`[G, E, C, D]` to `[G, S, D]`."""
        outward = self.outward.astype(outputs.dtype)
        return jnp.einsum("gsec,gecd->gsd", outward, outputs, precision=self.precision)


@jax.named_scope("routing")
def blend_tokens(
    logits: jax.Array, valid: jax.Array, num_experts: int, precision: str | None
) -> Blends:
    """Takes the softmax of `logits [G, S, E * C]` both ways, over the `valid [G, S]` tokens."""
    valid = valid[..., None]
    # A finite floor, so that a sequence of padding alone puts no NaN into the gradient.
    inward = jax.nn.softmax(jnp.where(valid, logits, jnp.finfo(logits.dtype).min), axis=1)
    shape = (*logits.shape[:2], num_experts, -1)
    inward = jnp.where(valid, inward, 0).reshape(shape)
    outward = jnp.where(valid, jax.nn.softmax(logits), 0).reshape(shape)
    return Blends(inward, outward, precision)
