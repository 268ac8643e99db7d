"""The dense layers of a Vision Transformer (Dosovitskiy et al. 2020, section 3.1).

Axes: B images, T tokens, Q queries, D model width, H heads, W width of a head.
Parameters have the names and shapes of the official checkpoints.
"""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from vmoe_jax import attention, hardware
from vmoe_jax.hardware import Target

KERNEL_INIT = nn.initializers.xavier_uniform()
BIAS_INIT = nn.initializers.normal(1e-6)


def _exact_gelu(x: jax.Array) -> jax.Array:
    # `nn.gelu(approximate=False)` goes through erfc, which a CPU computes several times slower.
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


def _quick_gelu(x: jax.Array) -> jax.Array:
    return x * nn.sigmoid(1.702 * x)


# By the names that a config gives them. The official V-MoE uses the first.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": nn.gelu,
    "gelu": _exact_gelu,
    "quick_gelu": _quick_gelu,
    "relu": nn.relu,
    "silu": nn.silu,
}


class Dense(nn.Module):
    """`nn.DenseGeneral` on flat features: `[..., prod(inputs)]` to `[..., prod(outputs)]`.

    Given a kernel of more than two axes, XLA's CPU backend would transpose it at each call.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtype: DTypeLike
    target: Target
    kernel_init: Callable[..., jax.Array] = KERNEL_INIT
    bias_init: Callable[..., jax.Array] = nn.initializers.zeros
    add_bias: bool = True  # If False, the bias is a parameter all the same.

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        matrix = (math.prod(self.inputs), math.prod(self.outputs))
        kernel = self.param(
            "kernel",
            lambda key, shape: self.kernel_init(key, matrix, jnp.float32).reshape(shape),
            self.inputs + self.outputs,
        )
        bias = self.param("bias", self.bias_init, self.outputs, jnp.float32)
        features, kernel, bias = (x.astype(self.dtype) for x in (features, kernel, bias))
        precision = hardware.matmul_precision(self.dtype, self.target)
        rows = features.reshape(-1, matrix[0])
        rows = jnp.matmul(rows, kernel.reshape(matrix), precision=precision)
        if self.add_bias:
            rows += bias.reshape(1, -1)
        return rows.reshape(*features.shape[:-1], -1)


class LayerNorm(nn.Module):
    """`nn.LayerNorm` whose backward pass keeps only the input; autodiff keeps three such arrays."""

    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, tokens.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, tokens.shape[-1:])

        @jax.checkpoint
        def normalise(tokens: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            scale, bias = (lax.broadcast_to_rank(x, tokens.ndim) for x in (scale, bias))
            return jax.nn.standardize(tokens, epsilon=self.epsilon) * scale + bias

        return normalise(tokens, scale, bias)


def to_patches(images: jax.Array, size: int) -> jax.Array:
    """Cuts images `[B, height, width, channels]` into `[B, T, size * size * channels]`.

    Like the official strided convolution, this ignores a margin narrower than a patch, such as
    patch 14 leaves at 384 px.
    """
    batch, height, width, channels = images.shape
    rows, columns = height // size, width // size
    images = images[:, : rows * size, : columns * size]
    # One axis at a time, which is all that JAX can follow on a mesh with Explicit axes.
    strips = images.reshape(batch, rows * size, -1).reshape(batch, rows, size, -1)
    patches = strips.reshape(batch, rows, size, columns, size * channels).swapaxes(2, 3)
    return patches.reshape(batch, rows, columns, -1).reshape(batch, rows * columns, -1)


class PositionEmbedding(nn.Module):
    """Adds a learned vector to each position of `[B, T, D]`."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        shape = (1, *tokens.shape[1:])
        return tokens + self.param("pos_embedding", nn.initializers.normal(0.02), shape)


class Mlp(nn.Module):
    """The feed-forward layer of a dense block."""

    mlp_dim: int
    dtype: DTypeLike
    target: Target
    activation: Callable[[jax.Array], jax.Array]
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, tokens: jax.Array, *, train: bool = False) -> jax.Array:
        dense = functools.partial(Dense, dtype=self.dtype, target=self.target, bias_init=BIAS_INIT)
        dropout = nn.Dropout(self.dropout_rate, deterministic=not train)
        width, hidden_width = tokens.shape[-1:], (self.mlp_dim,)
        # Autodiff would keep several arrays of the hidden layer's size for the activation alone.
        hidden = jax.checkpoint(self.activation)(dense(width, hidden_width)(tokens))
        return dropout(dense(hidden_width, width)(dropout(hidden)))


class Attention(nn.Module):
    """Multi-head attention of `queries [B, Q, D]` over `tokens [B, T, D]`."""

    num_heads: int
    dtype: DTypeLike
    target: Target
    kernel: str | None = None

    @nn.compact
    def __call__(self, queries: jax.Array, tokens: jax.Array) -> jax.Array:
        width = tokens.shape[-1]
        heads = (self.num_heads, width // self.num_heads)
        dense = functools.partial(Dense, dtype=self.dtype, target=self.target)

        def project(name: str, inputs: jax.Array) -> jax.Array:
            # The keys' bias cancels in the softmax. Added, it would get rounding noise for a
            # gradient, which Adam scales up to steps that differ from one mesh to another.
            outputs = dense((width,), heads, add_bias=name != "key", name=name)(inputs)
            return outputs.reshape(*inputs.shape[:-1], *heads)  # [B, T, H, W]

        query = project("query", queries)
        key, value = project("key", tokens), project("value", tokens)
        mixed = attention.attend(query, key, value, self.kernel, self.target)
        return dense(heads, (width,), name="out")(mixed.reshape(queries.shape))


class AttentionPool(nn.Module):
    """Pools `[B, T, D]` to `[B, D]` with a learned query (Zhai et al. 2021, section 3.2)."""

    num_heads: int
    mlp_dim: int
    dtype: DTypeLike
    target: Target
    activation: Callable[[jax.Array], jax.Array]
    attention: str | None = None
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        probe = self.param("probe", KERNEL_INIT, (1, 1, tokens.shape[-1]))
        attend = Attention(
            self.num_heads,
            self.dtype,
            self.target,
            self.attention,
            name="MultiHeadDotProductAttention",
        )
        pooled = attend(one_per_image(probe, tokens), tokens).astype(jnp.float32)
        mlp = Mlp(self.mlp_dim, self.dtype, self.target, self.activation, name="Mlp")
        return (pooled + mlp(LayerNorm(self.epsilon, name="LayerNorm")(pooled)))[:, 0]


def one_per_image(token: jax.Array, tokens: jax.Array) -> jax.Array:
    """Repeats `token [1, 1, D]` to `[B, 1, D]`, sharded like `tokens [B, T, D]`."""
    return jnp.zeros_like(tokens[:, :1]) + token
