"""What one expert computes: a two-layer MLP on rows of tokens.

Axes: R rows, D model width, F hidden width. A leading expert axis E is allowed throughout.
The MLP comes in two halves so that a backward pass can keep the value between them and no other.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Linear(NamedTuple):
    """`kernel [..., in, out]` and `bias [..., out]`."""

    kernel: jax.Array
    bias: jax.Array


class Weights(NamedTuple):
    """The two layers of one expert, or of a stack of experts."""

    up: Linear
    down: Linear


class ExpertMlp(NamedTuple):
    """The static part of an expert."""

    activation: Callable[[jax.Array], jax.Array]
    dropout_rate: float
    precision: str | None

    def __call__(self, weights: Weights, rows: jax.Array, seeds: jax.Array | None) -> jax.Array:
        return self.finish(weights.down, self.project(weights.up, rows), seeds)

    def project(self, layer: Linear, rows: jax.Array) -> jax.Array:
        """Applies one of the two layers."""
        return jnp.matmul(rows, layer.kernel, precision=self.precision) + layer.bias[..., None, :]

    def finish(self, down: Linear, hidden: jax.Array, seeds: jax.Array | None) -> jax.Array:
        """Maps pre-activations `[R, F]` to outputs `[R, D]`.

        `seeds [R, 2]` key the dropout. They travel with their rows, so a token's noise is the same
        whichever slot or device it lands in.
        """
        # Autodiff would keep several arrays of the hidden layer's size for the activation alone.
        hidden = jax.checkpoint(self.activation)(hidden)
        if seeds is None:
            return self.project(down, hidden)
        hidden_width, width = down.kernel.shape[-2:]
        keep_rate = 1 - self.dropout_rate

        def draw(seed: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            return jax.random.bernoulli(key, keep_rate, (hidden_width + width,))

        keep = jnp.vectorize(draw, signature="(s)->(n)")(seeds)
        output = self.project(down, jnp.where(keep[..., :hidden_width], hidden / keep_rate, 0))
        return jnp.where(keep[..., hidden_width:], output / keep_rate, 0)
