"""The kernels of scaled dot-product attention (Vaswani et al. 2017, section 3.2.1).

Axes: B images, T tokens, Q queries, H heads, W width of a head.
"""

import jax
import jax.numpy as jnp
from jax import lax

from vmoe_jax import hardware
from vmoe_jax.hardware import Target

# From this many attention scores per image, a CPU gains by keeping one image's scores in its cache.
_SCORES_WORTH_A_LOOP = 2**18


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, kernel: str | None, target: Target
) -> jax.Array:
    """Mixes `value [B, T, H, W]` for each of `query [B, Q, H, W]`. `kernel` is `VMoE.attention`."""
    _, queries, heads, head_width = query.shape
    kernel = hardware.attention_kernel(kernel, query.dtype, head_width, target)
    if kernel == "cudnn" and queries > 1:  # A lone query has no score matrix for cuDNN to save.
        return _attend_with_cudnn(query, key, value)

    with jax.default_matmul_precision(hardware.matmul_precision(query.dtype, target)):
        if kernel != "cpu":
            return _attend_with_xla(query, key, value, target)
        on_one_cpu = target.platform == "cpu" and jax.typeof(query).sharding.mesh.size <= 1
        if on_one_cpu and heads * queries * key.shape[1] >= _SCORES_WORTH_A_LOOP:
            # Computing the scores again costs less than fetching them from memory.
            one_image = jax.checkpoint(lambda image: _attend_plainly(*image), prevent_cse=False)
            return lax.map(one_image, (query, key, value))
        return _attend_plainly(query, key, value)


def _attend_with_xla(
    query: jax.Array, key: jax.Array, value: jax.Array, target: Target
) -> jax.Array:
    """On a GPU, keeps XLA from fusing transposes into the projections, which it may fail on."""

    def as_plain_rows(array: jax.Array) -> jax.Array:
        if target.platform != "cuda" or query.shape[1] == 1:
            return array
        rows = array.reshape(-1, array.shape[2] * array.shape[3])
        return lax.optimization_barrier(rows).reshape(array.shape)

    inputs = map(as_plain_rows, (query, key, value))
    return as_plain_rows(jax.nn.dot_product_attention(*inputs, implementation="xla"))


def _attend_with_cudnn(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Pads odd lengths, for which JAX refuses cuDNN's gradient. A class token makes most odd."""

    def to_even_length(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, 0), (0, array.shape[1] % 2), (0, 0), (0, 0)))

    images, tokens = key.shape[:2]
    mixed = jax.nn.dot_product_attention(
        to_even_length(query),
        to_even_length(key),
        to_even_length(value),
        key_value_seq_lengths=jnp.full(images, tokens, jnp.int32) if tokens % 2 else None,
        implementation="cudnn",
    )
    return mixed[:, : query.shape[1]]


def _attend_plainly(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    # With heads first, both products are plain batched matmuls, which XLA's CPU kernels fuse.
    query, key, value = (x.swapaxes(-2, -3) for x in (query, key, value))  # [..., H, T, W]
    scores = ((query * query.shape[-1] ** -0.5) @ key.swapaxes(-1, -2)).astype(jnp.float32)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = (weights.astype(value.dtype) @ value) / weights.sum(-1, keepdims=True)
    return mixed.astype(value.dtype).swapaxes(-2, -3)
