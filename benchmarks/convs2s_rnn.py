"""Measures the paper's claim that convolutions train and generate faster than an RNN.

    python benchmarks/convs2s_rnn.py

The baseline is an LSTM encoder-decoder with attention and input feeding (Luong et al. 2015), with
the same number of weights. Both models have random weights, get sentences of one length, and take
that many steps through the same beam selection. A Markdown table goes to stdout.

Axes: B sentences, K beams, S source positions, H hidden features.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from timing import print_row, race

import convs2s
from convs2s.decoding.candidates import best, pick

WORDS, BEAM = 4000, 5
ARCHITECTURE = convs2s.ARCHITECTURES["fconv_iwslt_de_en"]


class Recurrent(nn.Module):
    """Two bidirectional LSTM layers, and two decoder layers."""

    hidden: int

    def setup(self) -> None:
        def direction() -> nn.RNN:
            return nn.RNN(nn.OptimizedLSTMCell(self.hidden // 2))

        self.source_words = nn.Embed(WORDS, ARCHITECTURE.features)
        self.target_words = nn.Embed(WORDS, ARCHITECTURE.features)
        self.layers = [nn.Bidirectional(direction(), direction()) for _ in range(2)]
        self.cells = [nn.OptimizedLSTMCell(self.hidden) for _ in range(2)]
        self.mix = nn.Dense(ARCHITECTURE.output_features)
        self.logits = nn.Dense(WORDS)

    def __call__(self, source: jax.Array, previous: jax.Array) -> tuple[jax.Array]:
        """Logits. Only the recurrence is in the loop; the softmax layer sees all steps at once."""
        memory = self.encode(source)

        def advance(module: "Recurrent", state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            return module.advance(x[:, None], memory, state)[::-1]

        options = {"variable_broadcast": "params", "split_rngs": {"params": False}}
        scan = nn.scan(advance, in_axes=1, out_axes=1, **options)
        _, outputs = scan(self, self.blank(len(source), 1), self.target_words(previous))
        return (self.logits(outputs[:, :, 0]),)

    def encode(self, source: jax.Array) -> jax.Array:
        """`[B, S, H]`."""
        return functools.reduce(lambda x, layer: layer(x), self.layers, self.source_words(source))

    def advance(self, x: jax.Array, memory: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        """One step on embeddings `[B, K, E]`."""
        carries, fed = list(state[0]), state[1]
        x = jnp.concatenate([x, fed], -1)
        for index, cell in enumerate(self.cells):
            carries[index], x = cell(carries[index], x)
        weights = nn.softmax(jnp.einsum("bkh,bsh->bks", x, memory))
        fed = jnp.tanh(self.mix(jnp.concatenate([x, weights @ memory], -1)))
        return fed, (carries, fed)

    def step(self, previous: jax.Array, _: jax.Array, memory: jax.Array, state: Any) -> Any:
        """As `ConvS2S.step`."""
        output, state = self.advance(self.target_words(previous), memory, state)
        return (self.logits(output),), state

    @nn.nowrap
    def blank(self, rows: int, beams: int) -> Any:
        """The state before the first step."""
        zeros = jnp.zeros((rows, beams, self.hidden))
        return [(zeros, zeros)] * 2, jnp.zeros((rows, beams, ARCHITECTURE.output_features))


def weights(model: nn.Module) -> int:
    """Without position tables, of which a sentence uses a few rows."""
    tokens = jnp.zeros((1, 2), jnp.int32)
    leaves = jax.tree.leaves_with_path(
        jax.eval_shape(model.init, jax.random.key(0), tokens, tokens)
    )
    return sum(leaf.size for path, leaf in leaves if path[-1].key != "positions")


def gradient(model: nn.Module, _: Callable, variables: Any, tokens: jax.Array) -> Any:
    """Of the cross-entropy."""

    def loss(variables: Any) -> jax.Array:
        logits = model.apply(variables, tokens, tokens)[0].reshape(-1, WORDS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens.ravel()).mean()

    return jax.grad(loss)(variables)


def generate(model: nn.Module, blank: Callable, variables: Any, tokens: jax.Array) -> jax.Array:
    """The beams' scores after as many steps as the source is long."""
    (rows, length), encoded = tokens.shape, model.apply(variables, tokens, method="encode")

    def step(position: jax.Array, carry: Any) -> Any:
        previous, totals, state = carry
        inputs = previous, jnp.full(rows, position), encoded, state
        (logits, *_), state = model.apply(variables, *inputs, method="step")
        found = best(logits, totals - jax.nn.logsumexp(logits, -1), BEAM)
        return found.tokens, found.totals, jax.tree.map(lambda x: pick(x, found.parents), state)

    start = jnp.full((rows, BEAM), convs2s.EOS, jnp.int32), jnp.zeros((rows, BEAM))
    return jax.lax.fori_loop(0, length, step, (*start, blank(rows, BEAM)))[1]


def main() -> None:
    """Prints the table."""
    conv = convs2s.ConvS2S(WORDS, WORDS, ARCHITECTURE)
    size = weights(conv)
    rnn = min(map(Recurrent, range(256, 400, 8)), key=lambda rnn: abs(weights(rnn) - size))
    print(f"ConvS2S has {size:,} weights; the LSTM of width {rnn.hidden}, {weights(rnn):,}.\n")
    blanks = {conv: functools.partial(convs2s.blank_frames, ARCHITECTURE), rnn: rnn.blank}
    key, sample = jax.random.key(0), jnp.zeros((1, 2), jnp.int32)
    fresh = {model: jax.jit(model.init)(key, sample, sample) for model in blanks}
    folded = fresh | {conv: convs2s.fold_weight_norm(fresh[conv])}

    print_row("Work", "Sentences", "Tokens each", "LSTM, ms", "ConvS2S, ms", "Gain", header=True)
    for name, work, variables, shapes in [
        ("Gradient", gradient, fresh, [(128, 16), (32, 64), (8, 256)]),
        (f"Beam {BEAM}", generate, folded, [(1, 16), (64, 16), (32, 64)]),
    ]:
        for shape in shapes:
            tokens, calls = jax.random.randint(key, shape, 4, WORDS), {}
            for model, blank in blanks.items():
                run = functools.partial(jax.jit(work, static_argnums=(0, 1)), model, blank)
                inputs = variables[model], tokens
                calls[model] = lambda run=run, inputs=inputs: jax.block_until_ready(run(*inputs))
            times = race(calls)
            cells = (f"{1e3 * times[model]:.1f}" for model in (rnn, conv))
            print_row(name, *shape, *cells, f"{times[rnn] / times[conv]:.2f}x")


if __name__ == "__main__":
    main()
