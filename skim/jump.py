"""LSTM-Jump (Yu et al. 2017, "Learning to Skim Text"): reads a run of tokens, then jumps ahead.

Axes: B rows, T tokens, E input features, D state features, R tokens of a run, N jumps.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from skim import hardware
from skim.flops import Flops
from skim.layers import Carry
from skim.network import Memory, TextClassifier
from skim.parameters import Linear


class Jumps(NamedTuple):
    """The decision after each run, as arrays `[B, N + 1]`.

    Attributes:
        starts: the first token of the run; the text's length or more, once reading has stopped.
        sizes: 0 stops, 1 goes on with the next token, and k passes over k - 1 tokens.
        log_probs: of that choice.
        baselines: the reward that the state led one to expect.
        made: False where nothing was left to decide: no text, or no jump.
    """

    starts: jax.Array
    sizes: jax.Array
    log_probs: jax.Array
    baselines: jax.Array
    made: jax.Array

    def loss(self, reward: jax.Array) -> jax.Array:
        """`[B]` REINFORCE for a `reward [B]`, plus the squared error of the baselines."""
        advantage = reward[:, None] - self.baselines
        terms = advantage**2 - self.log_probs * lax.stop_gradient(advantage)
        return terms.sum(1, where=self.made)


class JumpClassifier(TextClassifier):
    """Classifies a text from runs of its tokens. The others are neither embedded nor multiplied.

    Its `rnn` must be plain. Training draws each jump; inference takes the likeliest.

    Attributes:
        run: R. It may differ from training's, and so may `jumps`.
        longest_jump: the largest of the sizes.
        jumps: N, at most. A run follows each.
    """

    run: int = 8
    longest_jump: int = 10
    jumps: int = 3

    def setup(self) -> None:
        super().setup()
        zeros, features = nn.initializers.zeros, self.rnn.features
        self.policy = Linear((features, self.longest_jump + 1), zeros, 0.0, jnp.float32)
        self.baseline = Linear((features, 1), zeros, 0.0, jnp.float32)

    @property
    def reach(self) -> int:
        """No token from this one on can be read."""
        return self.run + self.jumps * (self.longest_jump - 1 + self.run)

    def __call__(
        self,
        tokens: jax.Array,
        lengths: jax.Array,
        *,
        train: bool = False,
        nudge: jax.Array | None = None,
        **options: Any,
    ) -> tuple[jax.Array, Any]:
        """Logits `[B, C]`; and a pair: the number of tokens read `[B]`, and the `Jumps`."""
        inputs = self.perturbed(tokens, lengths, nudge)[0] if train else tokens
        if self.is_initializing():
            self.rnn(self.look_up(tokens))
        embed = (lambda x: x) if train else self.look_up
        keys = jax.random.split(self.make_rng("skim"), self.jumps + 1) if train else None
        # JAX's own loops cannot call a bound module.
        rnn, variables = self.rnn.unbind()
        policy, baseline = self.policy(), self.baseline()

        def read(memory: Memory, start: jax.Array) -> Memory:
            places = start[:, None] + jnp.arange(self.run)[None]
            x = embed(inputs.at[jnp.arange(len(start))[:, None], places].get(mode="clip"))
            count = jnp.clip(lengths - start, 0, self.run)
            options = {"initial_carry": memory.carry, "seq_lengths": count, "return_carry": True}
            carry, outputs = rnn.bind(variables)(x, **options)
            return self.remember(memory, carry, outputs, count)

        def turn(state: tuple[Memory, jax.Array], key: jax.Array | None) -> tuple[Any, Jumps]:
            memory, start = state
            if train:
                memory = read(memory, start)
            else:
                memory = lax.cond((start < lengths).any(), read, lambda m, _: m, memory, start)
            last = start + self.run - 1
            with hardware.full_float32(rnn.target):
                decisions = _decide(policy, baseline, memory.carry, key)
            jumps = Jumps(start, *decisions, last + 1 < lengths)
            return (memory, jnp.where(jumps.sizes > 0, last + jumps.sizes, lengths)), jumps

        first = self.blank(lengths), jnp.zeros_like(lengths)
        (memory, _), jumps = lax.scan(turn, first, keys, self.jumps + 1)
        jumps = jax.tree.map(jnp.transpose, jumps._replace(made=jumps.made.at[-1].set(False)))
        return self.classify(memory, train=train), (memory.length, jumps)

    @nn.nowrap
    def flops(self, tokens: np.ndarray) -> Flops:
        """The work for texts of which `tokens [B, 2]` were read and passed over."""
        read, whole = (
            self.rnn.flops(self.embedding_features, np.array([count])).used
            for count in (tokens[:, 0].sum(), tokens.sum())
        )
        decisions = np.minimum(tokens[:, 0] // self.run, self.jumps).sum()
        return Flops(read + int(decisions) * 2 * self.rnn.features * (self.longest_jump + 1), whole)


def _decide(
    policy: Any, baseline: Any, carry: Carry, key: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The size of each row's jump, its log-probability, and the expected reward."""
    h = jax.tree.leaves(carry)[-1]
    log_probs = jax.nn.log_softmax(h @ policy[0] + policy[1][None])
    sizes = log_probs.argmax(-1) if key is None else jax.random.categorical(key, log_probs)
    expected = lax.stop_gradient(h) @ baseline[0][:, 0] + baseline[1][0]
    return sizes, jnp.take_along_axis(log_probs, sizes[:, None], 1)[:, 0], expected
