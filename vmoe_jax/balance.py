"""Losses that keep the experts evenly used (Riquelme et al. 2021, appendix A.2).

Axes: G groups, S tokens in a group, E experts. `valid [G, S]` is False for padding.
Each loss is taken per group, then averaged with each group weighted by its valid tokens.
"""

import jax
import jax.numpy as jnp

from vmoe_jax.routing import top_k


def importance_loss(gates: jax.Array, valid: jax.Array) -> jax.Array:
    """Squared coefficient of variation of the experts' noise-free `gates [G, S, E]`."""
    return _over_groups(_squared_variation(_over_tokens(gates, valid)), valid)


def load_loss(
    logits: jax.Array, noisy_logits: jax.Array, valid: jax.Array, *, k: int, noise_std: float
) -> jax.Array:
    """Squared coefficient of variation of each expert's chance to be picked under new noise."""
    threshold = top_k(noisy_logits, k)[0][..., -1:]  # [G, S, 1]
    chance = jax.scipy.special.ndtr((logits - threshold) / noise_std)
    return _over_groups(_squared_variation(_over_tokens(chance, valid)), valid)


def gshard_loss(gates: jax.Array, valid: jax.Array) -> jax.Array:
    """E times the sum over experts of (share of first choices) * (mean gate); 1 when even."""
    num_experts = gates.shape[-1]
    first_choices = jax.nn.one_hot(gates.argmax(-1), num_experts, dtype=gates.dtype)
    products = _over_tokens(first_choices, valid) * _over_tokens(gates, valid)
    return _over_groups(num_experts * products.sum(-1), valid)


def _over_tokens(values: jax.Array, valid: jax.Array) -> jax.Array:
    total = jnp.where(valid[..., None], values, 0).sum(1)  # [G, E]
    return total / jnp.maximum(valid.sum(1, keepdims=True), 1).astype(total.dtype)


def _over_groups(losses: jax.Array, valid: jax.Array) -> jax.Array:
    tokens = valid.sum(1).astype(losses.dtype)
    return (losses * tokens).sum() / jnp.maximum(tokens.sum(), 1)


def _squared_variation(values: jax.Array) -> jax.Array:
    mean = values.mean(-1)
    # A group of padding alone has mean 0, and must not put NaN into the gradient.
    return values.var(-1) / jnp.where(mean > 0, mean, 1) ** 2
