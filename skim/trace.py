"""A layer's decisions, and the losses that steer them (Seo et al. 2018, section 3.2).

Axes: B rows, T steps, L small cells. A trace has the batch and time axes of its layer's outputs.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class Trace(NamedTuple):
    """What a layer did with each token.

    Attributes:
        choices: `[B, T]` 0 for a read and for padding, or else the number of the small cell, from
            1. In training, the cell with the largest share in the mixture.
        log_probs: `[B, T, 1 + L]` the gate's log-probability of each choice, without noise.
        weights: `[B, T]` one over the row's length, and 0 for padding.
    """

    choices: jax.Array
    log_probs: jax.Array
    weights: jax.Array

    @property
    def valid(self) -> jax.Array:
        """`[B, T]` False for padding."""
        return self.weights > 0

    @property
    def skimmed(self) -> jax.Array:
        """`[B, T]` whether a small cell took the token."""
        return self.choices > 0

    @property
    def skim_rate(self) -> jax.Array:
        """The share of tokens skimmed."""
        return self._token_mean(self.skimmed)

    @property
    def likely_skim_rate(self) -> jax.Array:
        """The share of tokens for which a small cell is likeliest: what inference would skim."""
        return self._token_mean(self.log_probs.argmax(-1) > 0)

    @property
    def steerable_skim_rate(self) -> jax.Array:
        """`likely_skim_rate`, with the gradient of the mean probability of skimming.

        That mean cannot stand in for the rate itself: a gate that says 0.6 for every token would
        skim them all.
        """
        soft = 1 - self._token_mean(jnp.exp(self.log_probs[..., 0]))
        return self.likely_skim_rate + soft - jax.lax.stop_gradient(soft)

    @property
    def tokens(self) -> jax.Array:
        """`[B, 1 + L]` how many tokens of each row each cell took; time must be the last axis."""
        taken = jax.nn.one_hot(self.choices, self.log_probs.shape[-1], dtype=jnp.int32)
        return taken.sum(-2, where=self.valid[..., None])

    def skim_loss(self, gamma: ArrayLike) -> jax.Array:
        """The paper's loss: `gamma` times the mean over rows of a row's mean of -log p(skim).

        With several small cells, `gamma` may hold a weight for each one's -log p. One number weighs
        the probability of any of them.
        """
        gamma, small = jnp.asarray(gamma), self.log_probs[..., 1:]
        costs = -(
            jnp.dot(small, gamma, precision="highest")
            if gamma.ndim
            else gamma * jax.nn.logsumexp(small, -1)
        )
        return (costs * self.weights).sum() / jnp.maximum(self.weights.sum(), 1)

    def rate_loss(self, target: ArrayLike) -> jax.Array:
        """The squared distance of `likely_skim_rate` from `target`."""
        return (self.steerable_skim_rate - target) ** 2

    def _token_mean(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.valid, values, 0).sum() / jnp.maximum(self.valid.sum(), 1)


def share_skimmed(tokens: np.ndarray) -> np.ndarray:
    """The skim rate, from the number of `tokens [..., 1 + L]` that each cell took."""
    return tokens[..., 1:].sum(-1) / np.maximum(tokens.sum(-1), 1)


def temperature(
    step: ArrayLike, anneal_steps: float = math.log(2) / 1e-4, floor: float = 0.5
) -> jax.Array:
    """Falls exponentially from 1 to `floor` over `anneal_steps`; by default, as in the paper.

    >>> [round(float(temperature(step)), 3) for step in (0, 1000, 10_000)]
    [1.0, 0.905, 0.5]
    """
    return floor ** jnp.minimum(jnp.asarray(step) / anneal_steps, 1)
