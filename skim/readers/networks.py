"""LSTM+Attention (Seo et al. 2018, appendix A.1) and BiDAF (Seo et al. 2017), plain or skimming.

Axes: B rows, T passage words, Q question words, D features of an LSTM in one direction.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from skim import hardware
from skim.hardware import Target
from skim.layers import Bidirectional, SkimLSTM
from skim.readers.attention import MASKED, Attention, average
from skim.readers.embedding import Embedding, Words
from skim.trace import Trace

DIRECTIONS = ("forward", "backward")


class Reading(NamedTuple):
    """What a reader makes of a passage.

    Attributes:
        start: `[B, T]` the log-probability that the answer starts at each word.
        end: `[B, T]` likewise for its last word.
        traces: of each LSTM over the passage, by names such as "layer_1/forward".
    """

    start: jax.Array
    end: jax.Array
    traces: dict[str, Trace]


class Reader(nn.Module, abc.ABC):
    """What the readers share: one encoder for both texts, attention, and layers over the result.

    Every LSTM over the passage can skim; the question is read whole. Fresh gates are undecided,
    which at inference means that they read.

    Attributes:
        embed: turns words into vectors.
        features: D.
        small_features: as in `SkimLSTM`; an empty tuple gives plain LSTMs.
        layers: bidirectional ones, after the attention.
        dropout_rate: of their inputs and outputs, alike for a whole text.
        implementation: as in `SkimLSTM`, and so are `dtype` and `target`.
    """

    attends_both_ways: ClassVar[bool]

    embed: Embedding
    features: int = 100
    small_features: int | Sequence[int] = 20
    layers: int = 2
    dropout_rate: float = 0.0
    implementation: str | None = None
    dtype: DTypeLike | None = None
    target: Target | None = None

    @nn.compact
    def __call__(
        self, passage: Words, question: Words, *, train: bool = False, **options: Any
    ) -> Reading:
        """`options` go to the LSTMs. Training needs the random streams "skim" and "dropout"."""
        with hardware.full_float32(self.target):
            return self._read(passage, question, train, options)

    @nn.nowrap
    def _read(
        self, passage: Words, question: Words, train: bool, options: dict[str, Any]
    ) -> Reading:
        run = _Pass(self, passage, options | {"train": train})
        encoder = run.layer("encoder")
        whole: dict[str, Any] = run.options | {"threshold": 1.0, "seq_lengths": question.lengths}
        asked = encoder(self.embed(question, train=train), **whole)
        x = run.through(encoder, self.embed(passage, train=train))  # [B, T, 2 D]
        attention = Attention(self.attends_both_ways, name="attention")
        x = attended = attention(run.drop(x), run.drop(asked), passage.valid, question.valid)
        for number in range(1, self.layers + 1):
            x = run.drop(run.through(run.layer(f"layer_{number}"), x))
        start, end = self.point(run, attended, x)
        return Reading(nn.log_softmax(start), nn.log_softmax(end), run.traces)

    @nn.nowrap
    @abc.abstractmethod
    def point(self, run: "_Pass", attended: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits `[B, T]` of the answer's start and end."""

    @nn.nowrap
    def lstm(self) -> SkimLSTM:
        """One direction of any layer."""
        return SkimLSTM(
            self.features,
            self.small_features,
            implementation=self.implementation,
            gate_kernel_init=nn.initializers.zeros,
            memory_bias=1.0,
            dtype=self.dtype,
            target=self.target,
            parent=None,
        )


class AttentionReader(Reader):
    """LSTM+Attention: both ends of the answer are read off the last layer."""

    attends_both_ways = False

    @nn.nowrap
    def point(self, run: "_Pass", attended: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return run.logits("start", x), run.logits("end", x)


class BiDAF(Reader):
    """BiDAF: one more layer looks for the end, knowing where the answer is likely to start."""

    attends_both_ways = True

    @nn.nowrap
    def point(self, run: "_Pass", attended: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = run.logits("start", attended, x)
        at_start = jnp.broadcast_to(average(start, x), x.shape)
        inputs = jnp.concatenate([attended, x, at_start, x * at_start], -1)  # [B, T, 14 D]
        after = run.drop(run.through(run.layer("end_layer"), inputs))
        return start, run.logits("end", attended, after)


class _Pass:
    """One pass of a reader over a passage. It makes the reader's layers, and keeps their traces."""

    def __init__(self, reader: Reader, passage: Words, options: dict[str, Any]) -> None:
        self._reader, self._passage, self.options = reader, passage, options
        self.traces: dict[str, Trace] = {}
        self.drop = nn.Dropout(reader.dropout_rate, (1,), deterministic=not options["train"])

    def layer(self, name: str) -> Bidirectional:
        return Bidirectional(self._reader.lstm(), self._reader.lstm(), name=name)

    def through(self, layer: Bidirectional, x: jax.Array) -> jax.Array:
        y, traces = layer(x, seq_lengths=self._passage.lengths, return_trace=True, **self.options)
        self.traces |= {f"{layer.name}/{way}": t for way, t in zip(DIRECTIONS, traces, strict=True)}
        return y

    def logits(self, name: str, *parts: jax.Array) -> jax.Array:
        logits = nn.Dense(1, use_bias=False, name=name)(jnp.concatenate(parts, -1))[..., 0]
        return jnp.where(self._passage.valid, logits, MASKED)
