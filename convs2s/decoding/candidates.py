"""From the logits of one step to the continuations worth keeping.

Axes: B sentences, K beams, V words, C candidates, L history, which starts with an EOS.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convs2s.decoding.options import SearchOptions
from convs2s.symbols import EOS, PAD, UNK


class Candidates(NamedTuple):
    """`[B, C]` each: the log-probability so far, the beam that it extends, and by which token."""

    totals: jax.Array
    parents: jax.Array
    tokens: jax.Array


def combine(logits: Sequence[jax.Array], temperature: float) -> tuple[jax.Array, jax.Array]:
    """Logits `[B, K, V]` of the models' mean probability, and their log-sum-exp `[B, K]`."""
    logits = [each / temperature for each in logits] if temperature != 1 else logits
    if len(logits) == 1:
        return logits[0], jax.nn.logsumexp(logits[0], -1)
    summed = jax.nn.logsumexp(jnp.stack([jax.nn.log_softmax(each) for each in logits]), 0)
    return summed, jnp.full(summed.shape[:2], math.log(len(logits)), jnp.float32)


def restrict(
    logits: jax.Array,
    history: jax.Array,
    position: jax.Array,
    forced: jax.Array,
    options: SearchOptions,
) -> jax.Array:
    """`logits` after the penalties and bans. Nothing is renormalised.

    Args:
        logits: `[B, K, V]`.
        history: `[B, K, L]` tokens, valid up to index `position`.
        position: `[B]` tokens so far.
        forced: `[B]` the only token allowed, or PAD.
        options: of the search.
    """
    words, forced = jnp.arange(logits.shape[-1])[None, None], forced[:, None, None]
    if options.unknown_penalty:
        # A forced UNK must stay possible.
        logits = jnp.where(words == UNK, logits - min(options.unknown_penalty, 1e9), logits)
    banned = (words == PAD) | ((words == EOS) & (position < options.min_length)[:, None, None])
    if 0 < options.no_repeat_ngram < history.shape[-1]:
        banned |= _repeats(history, position, options.no_repeat_ngram, logits.shape[-1])
    return jnp.where(jnp.where(forced == PAD, banned, words != forced), -jnp.inf, logits)


def _repeats(history: jax.Array, position: jax.Array, size: int, vocabulary: int) -> jax.Array:
    """`[B, K, V]` whether a word would complete an n-gram that its hypothesis already has."""
    count, position = history.shape[-1] - size + 1, position[:, None, None]
    matches = jnp.arange(count)[None, None] + size - 1 <= position
    for offset in range(size - 1):
        latest = jnp.take_along_axis(history, position - size + 2 + offset, -1, mode="clip")
        matches &= history[..., offset : offset + count] == latest
    completing = history[..., size - 1 :]
    completing = jnp.where(matches & (completing != EOS), completing, PAD)
    none = jnp.zeros((*history.shape[:2], vocabulary), bool)
    return jnp.put_along_axis(none, completing, True, -1, inplace=False)


def best(logits: jax.Array, offsets: jax.Array, count: int) -> Candidates:
    """The `count` largest of `logits [B, K, V] + offsets [B, K]`, best first.

    They must lie in the `count` blocks with the largest maxima. Finding those first spares most
    of the sorting, which costs far more than a maximum.
    """
    rows, beams, words = logits.shape
    size = next((size for size in range(64, 7, -1) if words % size == 0), 32)  # Padding is slow.
    padded = jnp.pad(logits, ((0, 0), (0, 0), (0, -words % size)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, size)
    per_beam = blocks.shape[1] // beams
    offsets = jnp.repeat(offsets, per_beam, 1)
    _, chosen = largest(blocks.max(-1) + offsets, min(count, blocks.shape[1]))
    near = pick(blocks, chosen) + pick(offsets, chosen)[..., None]
    totals, index = largest(near.reshape(rows, -1), count)
    block = pick(chosen, index // size)
    # Only a candidate that scores -inf can lie in the padding.
    tokens = jnp.minimum(block % per_beam * size + index % size, words - 1)
    return Candidates(totals, block // per_beam, tokens)


def draw(
    logits: jax.Array, norms: jax.Array, totals: jax.Array, keys: jax.Array, options: SearchOptions
) -> Candidates:
    """One random token for each of K independent chains, from `keys [B]`."""
    log_probs = allowed = logits - norms[..., None]
    if options.top_p < 1:
        ranked = jnp.sort(log_probs, descending=True)
        needed = jnp.cumsum(jnp.exp(ranked), -1) - jnp.exp(ranked) < options.top_p
        floor = jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True)
        allowed = jnp.where(log_probs >= floor, log_probs, -jnp.inf)
    elif 0 < options.top_k < logits.shape[-1]:
        floor = largest(log_probs, options.top_k)[0][..., -1:]
        allowed = jnp.where(log_probs >= floor, log_probs, -jnp.inf)
    tokens = jax.vmap(jax.random.categorical)(keys, allowed).astype(jnp.int32)
    chosen = jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]
    return Candidates(totals + chosen, lax.broadcasted_iota(jnp.int32, tokens.shape, 1), tokens)


def largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`. Without the barrier, XLA turns it into a full sort if its result is sliced."""
    return lax.optimization_barrier(tuple(lax.top_k(values, count)))


def pick(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[b, index[b]]` for each row b."""
    rows, count = array.shape[:2]
    flat = array.reshape(rows * count, *array.shape[2:])
    return jnp.take(flat, index + count * jnp.arange(rows)[:, None], 0, mode="clip")
