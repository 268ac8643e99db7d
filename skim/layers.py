"""Skim-RNN layers (Seo et al. 2018), called like `flax.linen.RNN`.

Axes: B rows (any number of axes, or none), T steps, E input features, D state features.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.recurrent import flip_sequences
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from skim import dispatch, flops, hardware
from skim.cells import GRU, LSTM, Affine, Cells, Kind, Sequences, State, Weights
from skim.hardware import Target
from skim.parameters import CellParameters, Linear, side_by_side
from skim.trace import Trace

Carry = Any  # (c, h) for an LSTM and h for a GRU, each [B, D].


class SkimRNN(nn.Module):
    """What `SkimLSTM` and `SkimGRU` share: at each step, a gate picks the big cell or a small one.

    Attributes:
        features: D, the width of the big cell, the state and the outputs.
        small_features: the width of the small cell. 0 skips tokens; several widths give
            multi-level skimming; an empty tuple gives a plain RNN.
        time_major: default for the call, as are `return_carry`, `reverse` and `keep_order`.
        implementation: of inference. "tuned" runs the big cell for read tokens only; "masked" runs
            every cell and selects. None means tuned on a CPU and masked elsewhere.
        gate_kernel_init: None means `kernel_init`. With zeros, a fresh layer reads every token.
        memory_bias: initial bias of the gate that keeps the state: forget, or a GRU's update.
        dtype: of the big cell's matmuls. None means bfloat16 on a TPU and on a GPU from Ampere on,
            and else float32. The gate, the small cells, the state and the outputs are float32.
        target: the device that the defaults are chosen for. None means JAX's default device.
    """

    kind: ClassVar[Kind]

    features: int
    small_features: int | Sequence[int] = 10
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    keep_order: bool = False
    implementation: str | None = None
    kernel_init: Initializer = nn.initializers.lecun_normal()
    recurrent_kernel_init: Initializer = nn.initializers.orthogonal()
    memory_bias: float = 0.0
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    gate_kernel_init: Initializer | None = None
    target: Target | None = None

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: Carry | None = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        train: bool = False,
        temperature: ArrayLike = 0.5,
        threshold: ArrayLike = 0.5,
        sample: bool = False,
        return_trace: bool = False,
    ) -> Any:
        """Runs over sequences that are padded on the right.

        Args:
            inputs: `[B, T, E]`, or `[T, B, E]` if `time_major`.
            initial_carry: the carry that an earlier call returned, or else zeros.
            init_key: unused; `flax.linen.Bidirectional` passes it.
            seq_lengths: `[B]` from 0 to T. Outputs past a row's length are zero.
            return_carry: also return the state after each row's last step.
            time_major: whether time is the first axis.
            reverse: run from each row's last step to its first.
            keep_order: return the outputs of a reversed run in the order of the inputs.
            train: mix the cells' states by a Gumbel-softmax. Needs the random stream "skim".
            temperature: of that softmax; see `skim.temperature`.
            threshold: skim when the probability of skimming is above this. It may be traced.
            sample: draw decisions from the gate's probabilities, with the random stream "skim".
            return_trace: also return a `Trace`.

        Returns:
            `outputs [B, T, D]`, preceded by the carry and followed by the trace if asked for.
        """
        return_carry = _first(return_carry, self.return_carry)
        time_major, reverse = _first(time_major, self.time_major), _first(reverse, self.reverse)
        inputs = jnp.asarray(inputs)
        if inputs.ndim < 2:
            raise ValueError(f"inputs has shape {inputs.shape}; use [batch, time, features].")
        inputs = jnp.moveaxis(inputs, 0, -2) if time_major else inputs
        *batch, steps, input_features = inputs.shape
        rows = math.prod(batch)
        lengths = _checked_lengths(seq_lengths, tuple(batch), steps).reshape(rows)
        flip = functools.partial(
            flip_sequences,
            seq_lengths=None if seq_lengths is None else lengths,
            num_batch_dims=1,
            time_major=False,
        )
        x = inputs.reshape(rows, steps, input_features)
        state = self._first_state(initial_carry, tuple(batch))
        sequences = Sequences(
            flip(x) if reverse else x,
            lengths,
            tuple(part.reshape(rows, self.features) for part in state),
            self._offsets(rows, steps, threshold, noisy=train or sample),
        )
        result = dispatch.run(
            self._cells(),
            self.implementation,
            self._weights(input_features),
            sequences,
            jnp.asarray(temperature, jnp.float32) if train else None,
        )

        def like_inputs(array: jax.Array) -> jax.Array:
            array = flip(array) if reverse and _first(keep_order, self.keep_order) else array
            array = array.reshape(*batch, *array.shape[1:])
            return jnp.moveaxis(array, len(batch), 0) if time_major else array

        state = tuple(part.reshape(*batch, self.features) for part in result.state)
        weights = sequences.valid / jnp.maximum(lengths, 1)[:, None]
        trace = Trace(result.choices, jax.nn.log_softmax(result.logits), weights)
        return _pack(
            (state if len(state) > 1 else state[0]) if return_carry else None,
            like_inputs(result.outputs),
            jax.tree.map(like_inputs, trace) if return_trace else None,
        )

    @nn.nowrap
    def flops(self, input_features: int, tokens: ArrayLike) -> flops.Flops:
        """The work when the big cell takes `tokens[0]` tokens and small cell `i`, `tokens[i]`."""
        return flops.count(self._cells(), input_features, self.features, tokens)

    @nn.nowrap
    def _cells(self) -> Cells:
        small = tuple(np.ravel(self.small_features).tolist())
        if self.features < 1 or not all(type(w) is int and 0 <= w <= self.features for w in small):
            raise ValueError(
                f"small_features is {self.small_features} and features is {self.features}; use "
                "whole numbers from 0 to features, and at least 1 for features."
            )
        return Cells(self.kind, small, self.target or hardware.local_target())

    def _first_state(self, carry: Carry | None, batch: tuple[int, ...]) -> State:
        shape, parts = (*batch, self.features), self.kind.parts
        if carry is None:
            return (jnp.zeros(shape, jnp.float32),) * parts
        state = tuple(carry) if isinstance(carry, tuple | list) else (carry,)
        if [getattr(part, "shape", None) for part in state] != [shape] * parts:
            wanted = "a pair (c, h) of arrays" if parts == 2 else "one array"
            raise ValueError(
                f"initial_carry has shapes {jax.tree.map(jnp.shape, carry)}; use {wanted} of shape "
                f"{shape}."
            )
        return tuple(jnp.asarray(part, jnp.float32) for part in state)

    def _offsets(self, rows: int, steps: int, threshold: ArrayLike, *, noisy: bool) -> jax.Array:
        if jnp.ndim(threshold) or not (_is_traced(threshold) or 0 <= np.asarray(threshold) <= 1):
            raise ValueError(f"threshold is {threshold}; use one number from 0 to 1.")
        small = len(self._cells().small)
        # p(skim) > threshold just when its logit exceeds that of reading by logit(threshold).
        margin = jax.scipy.special.logit(jnp.clip(jnp.asarray(threshold, jnp.float32), 0, 1))
        margin = jnp.nan_to_num(margin, posinf=1e9, neginf=-1e9)  # Training takes its softmax.
        offsets = jnp.zeros(1 + small, jnp.float32).at[0].set(margin if small else 0)
        offsets = jnp.broadcast_to(offsets, (rows, steps, 1 + small))
        if not (noisy and small) or self.is_initializing():
            return offsets
        if not self.has_rng("skim"):
            raise ValueError('train=True and sample=True draw noise; pass rngs={"skim": key}.')
        key = self.make_rng("skim")

        def noise(row: jax.Array, step: jax.Array) -> jax.Array:
            # Keyed by position, so that it does not depend on how far the batch is padded.
            at = jax.random.fold_in(jax.random.fold_in(key, row), step)
            return jax.random.gumbel(at, (1 + small,), jnp.float32)

        over_steps = jax.vmap(noise, (None, 0))
        return offsets + jax.vmap(over_steps, (0, None))(jnp.arange(rows), jnp.arange(steps))

    def _weights(self, input_features: int) -> Weights:
        cells = self._cells()
        cell = functools.partial(
            CellParameters,
            self.kind,
            input_features,
            self.features,
            kernel_init=self.kernel_init,
            recurrent_kernel_init=self.recurrent_kernel_init,
            memory_bias=self.memory_bias,
            param_dtype=self.param_dtype,
        )
        dtype = hardware.matmul_dtype(self.dtype, cells.target)
        big = [
            affine._replace(kernels=tuple(kernel.astype(dtype) for kernel in affine.kernels))
            for affine in cell(self.features, name="big")()
        ]
        side = [cell(width, name=f"small_{i}")() for i, width in enumerate(cells.small) if width]
        shape = input_features + self.features, 1 + len(cells.small)
        if cells.small:
            init = self.gate_kernel_init or self.kernel_init
            kernel, bias = Linear(shape, init, 0.0, self.param_dtype, name="gate")()
        else:
            kernel, bias = jnp.zeros(shape, jnp.float32), jnp.zeros(1, jnp.float32)
        of_input, of_state = jnp.split(kernel, [input_features])
        side.append((Affine((of_input,), (bias,)), Affine((of_state,), (jnp.zeros_like(bias),))))
        return Weights(*big, *(side_by_side(list(maps)) for maps in zip(*side, strict=True)))


class SkimLSTM(SkimRNN):
    """A skimming LSTM. Its parameters under "big" are those of `flax.linen.LSTMCell`."""

    kind = LSTM


class SkimGRU(SkimRNN):
    """A skimming GRU. Its parameters under "big" are those of `flax.linen.GRUCell`."""

    kind = GRU


def _concatenate(forward: jax.Array, backward: jax.Array) -> jax.Array:
    return jnp.concatenate([forward, backward], -1)


class Bidirectional(nn.Module):
    """Two layers, one in each direction. Has the parameters of `flax.linen.Bidirectional`."""

    forward_rnn: SkimRNN
    backward_rnn: SkimRNN
    merge_fn: Callable[[jax.Array, jax.Array], jax.Array] = _concatenate
    time_major: bool = False
    return_carry: bool = False

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_carry: tuple[Carry, Carry] | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        return_trace: bool = False,
        **options: Any,
    ) -> Any:
        """As `SkimLSTM`, but a carry or a trace is a pair: (forward, backward).

        Both traces are in the order of the inputs. `options` go to both layers.
        """
        if initial_carry is not None and len(initial_carry) != 2:
            raise ValueError("initial_carry must be a pair: (forward carry, backward carry).")
        first = initial_carry or (None, None)
        options |= {"return_carry": True, "return_trace": True, "keep_order": True}
        options["time_major"] = _first(time_major, self.time_major)
        forward = self.forward_rnn(inputs, initial_carry=first[0], reverse=False, **options)
        backward = self.backward_rnn(inputs, initial_carry=first[1], reverse=True, **options)
        carries, outputs, traces = zip(forward, backward, strict=True)
        return _pack(
            carries if _first(return_carry, self.return_carry) else None,
            self.merge_fn(*outputs),
            traces if return_trace else None,
        )


def _first(argument: bool | None, field: bool) -> bool:
    return field if argument is None else argument


def _pack(carry: Any, outputs: jax.Array, trace: Any) -> Any:
    wanted = tuple(item for item in (carry, outputs, trace) if item is not None)
    return wanted if len(wanted) > 1 else outputs


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _checked_lengths(lengths: Any, batch: tuple[int, ...], steps: int) -> jax.Array:
    if lengths is None:
        return jnp.full(batch, steps, jnp.int32)
    lengths = jnp.asarray(lengths) if _is_traced(lengths) else np.asarray(lengths)
    if lengths.shape != batch or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"seq_lengths is {lengths.dtype}{list(lengths.shape)}; use integers of shape {batch}."
        )
    if not _is_traced(lengths) and ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(
            f"seq_lengths runs from {lengths.min()} to {lengths.max()}; use 0 to {steps}, the "
            "number of steps."
        )
    return jnp.clip(lengths, 0, steps).astype(jnp.int32)
