"""The text classifier of Seo et al. 2018, section 4.1: embeddings, one RNN, and a linear head.

Axes: B texts, T tokens, E embedding features, D state features, C classes, L small cells.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from skim import hardware
from skim.flops import Flops
from skim.layers import Carry, SkimRNN
from skim.symbols import UNKNOWN
from skim.trace import Trace

POOLINGS = ("last", "mean")


class Memory(NamedTuple):
    """All that is kept of the tokens so far, so that a text can be read in pieces.

    Attributes:
        carry: the RNN's.
        pooled: `[B, D]` the outputs, as the head sees them.
        length: `[B]` the number of tokens.
    """

    carry: Carry
    pooled: jax.Array
    length: jax.Array


class TextClassifier(nn.Module):
    """Classifies sequences of tokens.

    Attributes:
        rnn: a `SkimLSTM` or `SkimGRU`.
        pooling: the head sees the "last" output, or the "mean" of all.
        embedding_scale: standard deviation of fresh embeddings.
        word_dropout: the share of tokens that training replaces by the unknown one.
        dropout_rate: of the embeddings' features, alike for a whole text; and before the head.
    """

    vocabulary_size: int
    num_classes: int
    rnn: SkimRNN
    embedding_features: int = 100
    pooling: str = "last"
    embedding_scale: float = 0.1
    word_dropout: float = 0.0
    dropout_rate: float = 0.0

    def setup(self) -> None:
        init = nn.initializers.normal(self.embedding_scale)
        self.embed = nn.Embed(self.vocabulary_size, self.embedding_features, embedding_init=init)
        self.input_dropout = nn.Dropout(self.dropout_rate, broadcast_dims=(1,))
        self.output_dropout = nn.Dropout(self.dropout_rate)
        self.head = nn.Dense(self.num_classes)

    def __call__(
        self, tokens: jax.Array, lengths: jax.Array, *, train: bool = False, **options: Any
    ) -> tuple[jax.Array, Trace]:
        """Logits `[B, C]` for `tokens [B, T]`, and the trace. `options` go to the RNN.

        Training needs the random streams "skim" and "dropout".
        """
        memory, trace = self.read(self.blank(lengths), tokens, lengths, train=train, **options)
        return self.classify(memory, train=train), trace

    @nn.nowrap
    def blank(self, lengths: Any) -> Memory:
        """The memory before the first token, for as many texts as `lengths` has."""
        zeros = jnp.zeros_like(lengths, jnp.float32, (len(lengths), self.rnn.features))
        return Memory((zeros,) * 2 if self.rnn.kind.parts == 2 else zeros, zeros, lengths * 0)

    def read(
        self,
        memory: Memory,
        tokens: jax.Array,
        lengths: jax.Array,
        *,
        train: bool = False,
        nudge: jax.Array | None = None,
        **options: Any,
    ) -> tuple[Memory, Trace]:
        """Reads the next piece of each text. For `nudge`, see `perturbed`."""
        x, hidden = self.perturbed(tokens, lengths, nudge) if train else (self.look_up(tokens), 0)
        carry, outputs, trace = self.rnn(
            x,
            initial_carry=memory.carry,
            seq_lengths=lengths,
            train=train,
            return_carry=True,
            return_trace=True,
            **options,
        )
        # Hidden words are easy to skim, and would meet a target rate that real ones then miss.
        trace = trace._replace(weights=jnp.where(hidden, 0, trace.weights))
        return self.remember(memory, carry, outputs, lengths), trace

    @nn.nowrap
    def look_up(self, tokens: jax.Array) -> jax.Array:
        """`[B, T, E]`. `self.embed(tokens)` would make two more passes, to mark bad tokens."""
        return jnp.take(self.embed.embedding, tokens, 0, mode="clip")

    def perturbed(
        self, tokens: jax.Array, lengths: jax.Array, nudge: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The embeddings that training reads, and `[B, T]` which words it hides.

        `nudge [B, T, E]` is added to the embeddings, in units of the norm of the whole text's.
        """
        hidden = jnp.zeros_like(tokens, bool)
        if self.word_dropout:
            hidden = jax.random.bernoulli(self.make_rng("dropout"), self.word_dropout, tokens.shape)
        embedded = self.look_up(jnp.where(hidden, UNKNOWN, tokens))
        if nudge is not None:
            valid = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
            norm = jnp.sqrt((embedded**2).sum((1, 2), where=valid[..., None], keepdims=True))
            embedded += nudge * jax.lax.stop_gradient(norm)
        return self.input_dropout(embedded, deterministic=False), hidden

    @nn.nowrap
    def remember(
        self, memory: Memory, carry: Carry, outputs: jax.Array, lengths: jax.Array
    ) -> Memory:
        """The memory after a piece for which the RNN gave this `carry` and `outputs [B, T, D]`."""
        before, length = memory.length[:, None], memory.length + lengths
        if self.pooling == "last":
            pooled = jax.tree.leaves(carry)[-1]
        elif self.pooling == "mean":
            pooled = (memory.pooled * before + outputs.sum(1)) / jnp.maximum(length, 1)[:, None]
        else:
            raise ValueError(f"pooling is {self.pooling!r}; use one of {', '.join(POOLINGS)}.")
        return Memory(carry, pooled, length)

    @nn.nowrap
    def flops(self, tokens: np.ndarray) -> Flops:
        """The RNN's work for texts of which each cell took `tokens [B, 1 + L]`."""
        return self.rnn.flops(self.embedding_features, tokens.sum(0))

    def classify(self, memory: Memory, *, train: bool = False) -> jax.Array:
        """Logits `[B, C]` for what has been read."""
        with hardware.full_float32(self.rnn.target):
            return self.head(self.output_dropout(memory.pooled, deterministic=not train))
