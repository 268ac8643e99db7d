"""The layers of ConvS2S (Gehring et al. 2017, sections 3.1 to 3.5).

Axes: B rows, T positions, S source positions, E embedding features, k kernel taps.

`segments [B, T]` number the sentences that share a row from 1, each in one run, and are 0 at pads.
No layer lets one sentence see another. For one sentence a row, `tokens != PAD` serves.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from convs2s import hardware
from convs2s.hardware import Target
from convs2s.symbols import PAD

# A sum of two branches is scaled by this, to keep its variance.
ROOT_HALF = math.sqrt(0.5)
# Past this many numbers, a CPU multiplies by ones three times as fast as it sums columns.
_SLOW_TO_SUM = 2**23


class Encoded(NamedTuple):
    """What the decoder sees of the source.

    Attributes:
        keys: `[B, S, E]`.
        values: `[B, S, E]`.
        segments: `[B, S]`.
    """

    keys: jax.Array
    values: jax.Array
    segments: jax.Array


def matmul(
    subscripts: str, a: jax.Array, b: jax.Array, dtype: DTypeLike | None, target: Target | None
) -> jax.Array:
    """A float32 product of operands in `dtype`; see `ConvS2S` for the defaults."""
    target = target or hardware.local_target()
    dtype = hardware.matmul_dtype(dtype, target)
    return jnp.einsum(
        subscripts,
        a.astype(dtype),
        b.astype(dtype),
        precision=hardware.matmul_precision(dtype, target),
        preferred_element_type=jnp.float32,
    )


def affine(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    dtype: DTypeLike | None,
    target: Target | None,
    factors: jax.Array | None = None,
) -> jax.Array:
    """`x [..., in] @ kernel [in, out] + bias`, with each column times its one of `factors`."""
    rows = x.reshape(-1, x.shape[-1])
    product = functools.partial(matmul, "ni,io->no", rows, dtype=dtype, target=target)
    if factors is None:
        outputs = product(kernel)
    elif len(rows) < len(kernel):  # Their gradient is a sum over the array that they multiply.
        outputs = product(kernel) * factors[None]
    else:
        outputs = product(kernel * factors[None])
    return (outputs + bias[None]).reshape(*x.shape[:-1], -1)


def column_norms(kernel: Any, target: Target | None = None) -> Any:
    """The norm of each output's weights, for a JAX or NumPy `kernel [..., out]`."""
    squares = kernel.reshape(-1, kernel.shape[-1]) ** 2
    if squares.size > _SLOW_TO_SUM and (target or hardware.local_target()).platform == "cpu":
        return (np.ones(len(squares), squares.dtype) @ squares) ** 0.5
    return squares.sum(0) ** 0.5


def fold_weight_norm(variables: Mapping[str, Any], target: Target | None = None) -> dict[str, Any]:
    """`variables` with each weight-norm scale multiplied into its kernel, for quicker inference.

    The modules accept the result. Give it the variables or parameters of ConvS2S modules only.
    """
    if {"kernel", "scale"} <= variables.keys():
        kernel = variables["kernel"]
        factors = variables["scale"] / column_norms(kernel, target)
        factors = lax.broadcast_to_rank(factors, kernel.ndim)
        return {"kernel": kernel * factors, "bias": variables["bias"]}
    return {
        name: fold_weight_norm(node, target) if isinstance(node, Mapping) else node
        for name, node in variables.items()
    }


class Linear(nn.Module):
    """A weight-normalised linear layer.

    Attributes:
        gain: the initial variance of the weights, times the number of inputs.
    """

    features: int
    gain: float = 1.0
    dtype: DTypeLike | None = None
    target: Target | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _project(self, x, (x.shape[-1], self.features), self.gain)


def _project(
    module: "Linear | GatedConv", x: jax.Array, shape: tuple[int, ...], gain: float
) -> jax.Array:
    """`x [..., in]` through the module's weights, whose kernel has this `shape [..., out]`."""
    deviation = math.sqrt(gain / x.shape[-1])
    kernel = module.param("kernel", nn.initializers.normal(deviation), shape, jnp.float32)
    factors = None
    if module.is_initializing() or module.has_variable("params", "scale"):
        norms = functools.partial(column_norms, kernel, module.target)
        factors = module.param("scale", lambda _: norms()) / norms()
    bias = module.param("bias", nn.initializers.zeros, shape[-1:], jnp.float32)
    return affine(x, kernel.reshape(-1, shape[-1]), bias, module.dtype, module.target, factors)


class GatedConv(nn.Module):
    """Dropout, a weight-normalised convolution, and a gated linear unit.

    Attributes:
        causal: whether the last tap meets the current position. Otherwise the kernel is centred,
            and an even one sees one more position to the right.
    """

    features: int
    kernel_size: int = 3
    causal: bool = False
    dropout_rate: float = 0.0
    dtype: DTypeLike | None = None
    target: Target | None = None

    def __call__(
        self, x: jax.Array, segments: jax.Array | None = None, *, train: bool = False
    ) -> jax.Array:
        """`[B, T, features]` from `x [B, T, in]`."""
        x = dropout(self, x, self.dropout_rate, train)
        before = self.kernel_size - 1 if self.causal else (self.kernel_size - 1) // 2

        def shifted(array: jax.Array, right: int) -> jax.Array:
            widths = [(0, 0, 0), (right, -right, 0), (0, 0, 0)]
            return lax.pad(array, jnp.zeros_like(array, shape=()), widths)

        def tap(right: int) -> jax.Array:
            if segments is None or right == 0:
                return shifted(x, right)
            own = segments[..., None]
            return jnp.where(shifted(own, right) == own, shifted(x, right), 0)

        # As one matmul over windows, each tap can be masked, and `step` shares the rest.
        return self._gate(jnp.concatenate([tap(before - i) for i in range(self.kernel_size)], -1))

    def step(self, x: jax.Array, earlier: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One position of a causal convolution.

        Args:
            x: `[..., in]`.
            earlier: `[..., (k - 1) * in]` the inputs before it, oldest first; zeros at the start.

        Returns:
            The output `[..., features]`, and `earlier` for the next position.
        """
        window = jnp.concatenate([earlier, x], -1)
        return self._gate(window), window[..., x.shape[-1] :]

    @nn.compact
    def _gate(self, window: jax.Array) -> jax.Array:
        shape = self.kernel_size, window.shape[-1] // self.kernel_size, 2 * self.features
        return nn.glu(_project(self, window, shape, 4 * (1 - self.dropout_rate)))


class Attention(nn.Module):
    """One decoder layer's attention to the source."""

    dtype: DTypeLike | None = None
    target: Target | None = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        embedded: jax.Array,
        encoded: Encoded,
        segments: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`x [B, T, D]` with the context added, and the attention weights `[B, T, S]`.

        Args:
            x: the layer's output so far.
            embedded: `[B, T, E]` the target embeddings.
            encoded: the source.
            segments: of the target; each sentence attends to the source's with the same number.
        """
        compute: dict[str, Any] = {"dtype": self.dtype, "target": self.target}
        query = Linear(embedded.shape[-1], **compute, name="query")(x)
        scores = matmul("bte,bse->bts", (query + embedded) * ROOT_HALF, encoded.keys, **compute)
        source = encoded.segments[:, None, :]
        visible = source != 0 if segments is None else source == segments[:, :, None]
        # A finite floor keeps rows of padding free of NaN.
        weights = nn.softmax(jnp.where(visible, scores, -1e30))
        context = matmul("bts,bse->bte", weights, encoded.values, **compute)
        context *= jnp.sqrt(visible.sum(-1, jnp.float32, keepdims=True))
        update = Linear(x.shape[-1], **compute, name="output")(context)
        return (update + x) * ROOT_HALF, weights


class Embedding(nn.Module):
    """The sum of a token's embedding and its position's.

    Attributes:
        rows: of the position table. A sequence may have two tokens fewer.
    """

    vocabulary: int
    features: int
    rows: int = 1024

    def setup(self) -> None:
        def initial(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
            return (0.1 * jax.random.normal(key, shape, jnp.float32)).at[PAD].set(0)

        self.tokens = self.param("tokens", initial, (self.vocabulary, self.features))
        self.positions = self.param("positions", initial, (self.rows, self.features))

    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """`[..., features]`. `positions` count from 0. What lies beyond a table gives NaN."""
        rows = jnp.where(tokens == PAD, PAD, positions + PAD + 1)
        return jnp.take(self.tokens, tokens, 0) + jnp.take(self.positions, rows, 0)


def positions_in(segments: jax.Array) -> jax.Array:
    """How many tokens of its own sentence stand before each token.

    >>> positions_in(jnp.array([[0, 1, 1, 2, 2, 2]]))[0, 1:].tolist()
    [0, 1, 0, 1, 2]
    """
    segments, time = segments.astype(jnp.int32), segments.ndim - 1
    counted = jnp.cumsum(segments != 0, time)
    opens = jnp.diff(lax.cummax(segments, time), axis=time, prepend=0) > 0
    return counted - lax.cummax(jnp.where(opens, counted, 0), time)


def dropout(module: nn.Module, x: jax.Array, rate: float, train: bool) -> jax.Array:
    """Inverted dropout from the stream "dropout", with `rate` rounded to a multiple of 1/256.

    A random byte for each element costs a quarter of the hashes that `nn.Dropout` does.
    """
    if not (train and rate):
        return x
    dropped, width = min(max(round(rate * 256), 1), 255), x.shape[-1]
    words = jax.random.bits(module.make_rng("dropout"), (*x.shape[:-1], -(-width // 4)), jnp.uint32)
    noise = lax.bitcast_convert_type(words, jnp.uint8).reshape(*x.shape[:-1], -1)[..., :width]
    return jnp.where(noise >= dropped, x * (256 / (256 - dropped)), 0)
