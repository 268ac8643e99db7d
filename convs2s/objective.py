"""The label-smoothed cross-entropy of a packed batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convs2s.data.packing import Batch
from convs2s.model import ConvS2S, shift_right
from convs2s.symbols import PAD
from gatework.task import Params


class Sums(NamedTuple):
    """Over the target tokens of a batch, each EOS included."""

    smoothed: jax.Array
    nll: jax.Array
    tokens: jax.Array


def losses(
    network: ConvS2S, params: Params, batch: Batch, smoothing: float, key: jax.Array | None
) -> Sums:
    """With a `key`, under dropout. The other words share `smoothing` evenly, as in fairseq 0.12."""
    logits, _ = network.apply(
        {"params": params},
        batch.source,
        shift_right(jnp.asarray(batch.target)),
        (batch.source_segments, batch.target_segments),
        train=key is not None,
        rngs={} if key is None else {"dropout": key},
    )
    words, target = logits.shape[-1], batch.target.ravel()
    logits, real = logits.reshape(-1, words), target != PAD
    # Both terms come from the logits, so that no array of log-probabilities is made.
    norms = jax.nn.logsumexp(logits, -1)
    nll = norms - jnp.where(jnp.arange(words)[None] == target[:, None], logits, 0).sum(-1)
    share = smoothing / (words - 1)
    smoothed = (1 - smoothing - share) * nll + share * (words * norms - logits.sum(-1))
    return Sums(smoothed.sum(where=real), nll.sum(where=real), real.sum())
