"""The dense layers of a Vision Transformer (Dosovitskiy et al. 2020, section 3.1).

Axes: B images, T tokens, Q queries, D model width, H heads, W width of a head.
Parameters have the names and shapes of the official checkpoints.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from vmoe_jax import hardware

KERNEL_INIT = nn.initializers.xavier_uniform()
BIAS_INIT = nn.initializers.normal(1e-6)

# From this many attention scores per image, a CPU gains by keeping one image's scores in its cache.
_SCORES_WORTH_A_LOOP = 2**18


class PatchEmbedding(nn.Module):
    """Maps images `[B, height, width, channels]` to tokens `[B, T, D]`."""

    width: int
    patch_size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        batch, height, width, channels = images.shape
        size = self.patch_size
        rows, columns = height // size, width // size
        shape = (size, size, channels, self.width)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        # The official strided convolution, as the plain matmul that it is. Like it, this ignores
        # a margin narrower than a patch, as patch 14 leaves at 384 px.
        images = images[:, : rows * size, : columns * size].astype(self.dtype)
        patches = images.reshape(batch, rows, size, columns, size * channels).swapaxes(2, 3)
        patches = patches.reshape(batch, rows * columns, -1)
        tokens = patches @ kernel.reshape(-1, self.width).astype(self.dtype)
        return tokens.astype(jnp.float32) + bias[None, None]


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
    activation: Callable[[jax.Array], jax.Array]
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, tokens: jax.Array, *, train: bool = False) -> jax.Array:
        dense = functools.partial(
            nn.Dense, dtype=self.dtype, kernel_init=KERNEL_INIT, bias_init=BIAS_INIT
        )
        dropout = nn.Dropout(self.dropout_rate, deterministic=not train)
        # Autodiff would keep several arrays of the hidden layer's size for the activation alone.
        activation = jax.checkpoint(self.activation, prevent_cse=False)
        hidden = dropout(activation(dense(self.mlp_dim)(tokens)))
        return dropout(dense(tokens.shape[-1])(hidden))


class Attention(nn.Module):
    """Multi-head attention of `queries [B, Q, D]` over `tokens [B, T, D]`."""

    num_heads: int
    dtype: DTypeLike
    kernel: str | None = None

    @nn.compact
    def __call__(self, queries: jax.Array, tokens: jax.Array) -> jax.Array:
        width = tokens.shape[-1]
        head_width = width // self.num_heads
        dense = functools.partial(nn.DenseGeneral, dtype=self.dtype, kernel_init=KERNEL_INIT)
        query = dense((self.num_heads, head_width), name="query")(queries)  # [B, Q, H, W]
        key = dense((self.num_heads, head_width), name="key")(tokens)
        value = dense((self.num_heads, head_width), name="value")(tokens)

        kernel = hardware.attention_kernel(self.kernel, self.dtype, head_width)
        if kernel == "cpu":
            mixed = _attend_on_cpu(query, key, value)
        else:
            # A lone query has no score matrix for cuDNN to save.
            fused = kernel == "cudnn" and query.shape[1] > 1
            mixed = jax.nn.dot_product_attention(
                query, key, value, implementation="cudnn" if fused else "xla"
            )
        return dense(width, axis=(-2, -1), name="out")(mixed)


class AttentionPool(nn.Module):
    """Pools `[B, T, D]` to `[B, D]` with a learned query (Zhai et al. 2021, section 3.2)."""

    num_heads: int
    mlp_dim: int
    dtype: DTypeLike
    activation: Callable[[jax.Array], jax.Array]
    attention: str | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        probe = self.param("probe", KERNEL_INIT, (1, 1, tokens.shape[-1]))
        attend = Attention(
            self.num_heads, self.dtype, self.attention, name="MultiHeadDotProductAttention"
        )
        pooled = attend(one_per_image(probe, tokens), tokens).astype(jnp.float32)
        mlp = Mlp(self.mlp_dim, self.dtype, self.activation, name="Mlp")
        return (pooled + mlp(nn.LayerNorm(name="LayerNorm")(pooled)))[:, 0]


def one_per_image(token: jax.Array, tokens: jax.Array) -> jax.Array:
    """Repeats `token [1, 1, D]` to `[B, 1, D]`, sharded like `tokens [B, T, D]`."""
    return jnp.zeros_like(tokens[:, :1]) + token


def _attend_on_cpu(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    _, queries, heads, _ = query.shape
    on_one_device = jax.typeof(query).sharding.mesh.size <= 1
    if on_one_device and heads * queries * key.shape[1] >= _SCORES_WORTH_A_LOOP:
        # Computing the scores again costs less than fetching them from memory.
        attend = jax.checkpoint(lambda image: _attend(*image), prevent_cse=False)
        return lax.map(attend, (query, key, value))
    return _attend(query, key, value)


def _attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    # With heads first, both products are plain batched matmuls, which XLA's CPU kernels fuse.
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))  # [..., H, T, W]
    scores = ((query * query.shape[-1] ** -0.5) @ key.swapaxes(-1, -2)).astype(jnp.float32)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = (weights.astype(value.dtype) @ value) / weights.sum(-1, keepdims=True)
    return mixed.astype(value.dtype).swapaxes(-2, -3)
