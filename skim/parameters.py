"""Creates a layer's parameters, under the names that Flax's own cells use. Axes: see `cells`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from skim.cells import Affine, Kind


class Linear(nn.Module):
    """A kernel, and a bias that starts at `bias`; None stands for a bias of zeros that stays."""

    shape: tuple[int, int]
    kernel_init: Initializer
    bias: float | None
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        def draw(key: jax.Array) -> jax.Array:
            # An orthogonal matrix cannot be drawn in 16 bits.
            return self.kernel_init(key, self.shape, jnp.float32).astype(self.param_dtype)

        kernel, width = self.param("kernel", draw), self.shape[1]
        if self.bias is None:
            return kernel, jnp.zeros(width, jnp.float32)
        bias = self.param("bias", nn.initializers.constant(self.bias), (width,), self.param_dtype)
        return kernel, bias.astype(jnp.float32)


class CellParameters(nn.Module):
    """The maps of x `[E]` and of h `[D]` onto the gates of a cell that writes `width` entries."""

    kind: Kind
    input_features: int
    state_features: int
    width: int
    kernel_init: Initializer
    recurrent_kernel_init: Initializer
    memory_bias: float
    param_dtype: DTypeLike

    @nn.compact
    def __call__(self) -> tuple[Affine, Affine]:
        def affine(prefix: str, features: int, kernel_init: Initializer) -> Affine:
            blocks: list[Any] = []
            for name in (prefix + gate for gate in self.kind.gates):
                start = self.memory_bias if name == self.kind.memory else 0.0
                bias = start if name in self.kind.biased else None
                shape = features, self.width
                blocks.append(Linear(shape, kernel_init, bias, self.param_dtype, name=name)())
            return Affine(*zip(*blocks, strict=True))

        return (
            affine("i", self.input_features, self.kernel_init),
            affine("h", self.state_features, self.recurrent_kernel_init),
        )


def side_by_side(affines: list[Affine]) -> Affine:
    """One float32 block with the columns of all `affines`."""
    kernels = tuple(kernel.astype(jnp.float32) for affine in affines for kernel in affine.kernels)
    return Affine(kernels, tuple(bias for affine in affines for bias in affine.biases)).fused()
