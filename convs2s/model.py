"""The ConvS2S network (Gehring et al. 2017, section 3), as fairseq's `fconv` computes it.

Axes: B rows, S source positions, T target positions, K beams, E embedding features, V words.
`layers.py` explains `segments`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from convs2s.architecture import Architecture, Layer, as_flags, as_layers
from convs2s.hardware import Target
from convs2s.layers import (
    ROOT_HALF,
    Attention,
    Embedding,
    Encoded,
    GatedConv,
    Linear,
    affine,
    dropout,
    positions_in,
)
from convs2s.symbols import EOS, PAD

Frames = tuple[jax.Array, ...]  # For each decoder layer, its last k - 1 inputs side by side.


class Decoded(NamedTuple):
    """The decoder's output.

    Attributes:
        logits: `[B, T, V]`.
        attention: `[B, T, S]`, the mean over all decoder layers. One that does not attend counts
            as zero.
    """

    logits: jax.Array
    attention: jax.Array


class Encoder(nn.Module):
    """Turns source tokens into keys and values."""

    vocabulary: int
    architecture: Architecture
    dropout_rate: float = 0.0
    dtype: DTypeLike | None = None
    target: Target | None = None

    @nn.compact
    def __call__(
        self, tokens: jax.Array, segments: jax.Array | None = None, *, train: bool = False
    ) -> Encoded:
        """Encodes `tokens [B, S]`: sentences that end in EOS, with PAD on either side."""
        chex.assert_rank(tokens, 2)
        shape, rate = self.architecture, self.dropout_rate
        if segments is None:
            check_fits(tokens, shape.longest_source, "source")
            segments = (tokens != PAD).astype(jnp.int32)
        embed = Embedding(self.vocabulary, shape.features, shape.source_positions, name="embed")
        embedded = dropout(self, embed(tokens, positions_in(segments)), rate, train)

        def branch(index: int, layer: Layer, x: jax.Array) -> jax.Array:
            conv = GatedConv(*layer[:2], False, rate, self.dtype, self.target, name=f"conv_{index}")
            return conv(x, segments, train=train)

        x = _stack(embedded, as_layers(shape.encoder), branch, rate, self.dtype, self.target)
        keys = Linear(shape.features, dtype=self.dtype, target=self.target, name="output")(x)
        keys = jnp.where(segments[..., None] != 0, keys, 0)
        # Each attending layer sends the encoder a gradient through both keys and values.
        readers = 2 * sum(as_flags(shape.attention, len(shape.decoder)))
        keys = lax.stop_gradient(keys) + (keys - lax.stop_gradient(keys)) / readers
        return Encoded(keys, (keys + embedded) * ROOT_HALF, segments)


class Decoder(nn.Module):
    """Predicts each target token from those before it and the encoded source."""

    vocabulary: int
    architecture: Architecture
    dropout_rate: float = 0.0
    dtype: DTypeLike | None = None
    target: Target | None = None

    def __call__(
        self,
        previous: jax.Array,
        encoded: Encoded,
        segments: jax.Array | None = None,
        *,
        train: bool = False,
    ) -> Decoded:
        """All positions at once, from `previous [B, T]`; see `shift_right`."""
        chex.assert_rank(previous, 2)
        if segments is None:
            check_fits(previous, self.architecture.longest_target, "target")
        positions = positions_in(previous != PAD if segments is None else segments)

        def convolve(_: int, conv: GatedConv, x: jax.Array) -> jax.Array:
            return conv(x, segments, train=train)

        return self._decode(previous, positions, encoded, segments, convolve, train)

    def step(
        self, previous: jax.Array, position: jax.Array, encoded: Encoded, frames: Frames
    ) -> tuple[Decoded, Frames]:
        """One position, for K hypotheses of each source. The outputs have K in place of T.

        Args:
            previous: `[B, K]` the last token of each hypothesis; EOS at the start.
            position: `[B]` the number of tokens so far.
            encoded: one sentence a row, which all its hypotheses share.
            frames: from `blank_frames`, or from the step before.
        """
        chex.assert_rank([previous, position], [2, 1])
        later = list(frames)

        def convolve(index: int, conv: GatedConv, x: jax.Array) -> jax.Array:
            x, later[index] = conv.step(x, frames[index])
            return x

        decoded = self._decode(previous, position[:, None], encoded, None, convolve, False)
        return decoded, tuple(later)

    @nn.compact
    def _decode(
        self,
        previous: jax.Array,
        positions: jax.Array,
        encoded: Encoded,
        segments: jax.Array | None,
        convolve: Callable[[int, GatedConv, jax.Array], jax.Array],
        train: bool,
    ) -> Decoded:
        shape, rate = self.architecture, self.dropout_rate
        layers, weights = as_layers(shape.decoder), []
        embed = Embedding(self.vocabulary, shape.features, shape.target_positions, name="embed")
        embedded = dropout(self, embed(previous, positions), rate, train)

        def branch(index: int, layer: Layer, x: jax.Array) -> jax.Array:
            conv = GatedConv(*layer[:2], True, rate, self.dtype, self.target, name=f"conv_{index}")
            x = convolve(index, conv, x)
            if as_flags(shape.attention, len(layers))[index]:
                attend = Attention(self.dtype, self.target, name=f"attention_{index}")
                x, layer_weights = attend(x, embedded, encoded, segments)
                weights.append(layer_weights)
            return x

        x = _stack(embedded, layers, branch, rate, self.dtype, self.target)
        x = Linear(shape.output_features, dtype=self.dtype, target=self.target, name="output")(x)
        x = dropout(self, x, rate, train)
        if shape.tied:
            bias = self.param("logits_bias", _torch_bias, self.vocabulary, shape.output_features)
            logits = affine(x, embed.tokens.T, bias, self.dtype, self.target)
        else:
            logits = Linear(self.vocabulary, 1 - rate, self.dtype, self.target, name="logits")(x)
        return Decoded(logits, sum(weights[1:], weights[0]) / len(layers))


class ConvS2S(nn.Module):
    """An encoder and a decoder.

    Attributes:
        dtype: of the matmuls' operands. None means bfloat16 on a TPU and on a GPU from Ampere on,
            and else float32.
        target: the device that the defaults are chosen for. None means JAX's default device.
    """

    source_vocabulary: int
    target_vocabulary: int
    architecture: Architecture
    dropout_rate: float = 0.0
    dtype: DTypeLike | None = None
    target: Target | None = None

    def setup(self) -> None:
        shared = self.architecture, self.dropout_rate, self.dtype, self.target
        self.encoder = Encoder(self.source_vocabulary, *shared)
        self.decoder = Decoder(self.target_vocabulary, *shared)

    def __call__(
        self,
        source: jax.Array,
        previous: jax.Array,
        segments: tuple[jax.Array, jax.Array] | None = None,
        *,
        train: bool = False,
    ) -> Decoded:
        """Scores each next token.

        Args:
            source: `[B, S]` tokens and then EOS, with PAD on either side.
            previous: `[B, T]` the target after `shift_right`, with PAD on the right.
            segments: of both, if rows hold several sentences.
            train: whether to apply dropout, which needs the random stream "dropout".
        """
        of_source, of_target = segments or (None, None)
        encoded = self.encoder(source, of_source, train=train)
        return self.decoder(previous, encoded, of_target, train=train)

    def encode(self, source: jax.Array, segments: jax.Array | None = None) -> Encoded:
        """See `Encoder`."""
        return self.encoder(source, segments)

    def step(
        self, previous: jax.Array, position: jax.Array, encoded: Encoded, frames: Frames
    ) -> tuple[Decoded, Frames]:
        """See `Decoder.step`."""
        return self.decoder.step(previous, position, encoded, frames)


def blank_frames(architecture: Architecture, rows: int, beams: int) -> Frames:
    """The state of `Decoder.step` before the first token."""
    layers = as_layers(architecture.decoder)
    inputs = [layers[0].width, *(layer.width for layer in layers[:-1])]
    return tuple(
        jnp.zeros((rows, beams, (layer.kernel - 1) * width), jnp.float32)
        for layer, width in zip(layers, inputs, strict=True)
    )


def shift_right(target: jax.Array) -> jax.Array:
    """The decoder's input for `target [B, T]`: each sentence's EOS moves to its front.

    >>> shift_right(jnp.array([[7, 8, EOS, 9, EOS, PAD]])).tolist()
    [[2, 7, 8, 2, 9, 1]]
    """
    shifted = jnp.pad(target[:, :-1], ((0, 0), (1, 0)), constant_values=EOS)
    return jnp.where(target == PAD, PAD, shifted)


def _stack(
    embedded: jax.Array,
    layers: Sequence[Layer],
    branch: Callable[[int, Layer, jax.Array], jax.Array],
    dropout_rate: float,
    dtype: DTypeLike | None,
    target: Target | None,
) -> jax.Array:
    """Joins each layer's `branch` to its residual. Submodules go to the module that calls it."""
    linear = functools.partial(Linear, dtype=dtype, target=target)
    outputs = [linear(layers[0].width, 1 - dropout_rate, name="input")(embedded)]
    for index, layer in enumerate(layers):
        x = branch(index, layer, outputs[-1])
        if layer.span:
            residual = outputs[-layer.span]
            if residual.shape[-1] != layer.width:
                residual = linear(layer.width, name=f"projection_{index}")(residual)
            x = (x + residual) * ROOT_HALF
        outputs.append(x)
    return outputs[-1]


def _torch_bias(key: jax.Array, size: int, inputs: int) -> jax.Array:
    return jax.random.uniform(key, (size,), jnp.float32, -(inputs**-0.5), inputs**-0.5)


def check_fits(tokens: jax.Array, longest: int, side: str) -> None:
    """Raises ValueError if rows of `tokens` could run beyond a position table."""
    if tokens.shape[1] > longest + 1:
        raise ValueError(
            f"The {side} has {tokens.shape[1]} positions, and the model holds {longest + 1}; "
            f"shorten it, or raise the architecture's {side}_positions."
        )
