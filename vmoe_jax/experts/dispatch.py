"""Moves tokens into expert slots and back by index, with gathers alone in both passes.

Axes: N tokens, K choices of a token, D model width, E experts, R slots.
A token's k-th choice is numbered `n * K + k`. An index past the end means "none" and reads zeros.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Routed(NamedTuple):
    """Tokens and where they go.

    Attributes:
        tokens: `[N, D]`.
        experts: `[N, K]` each choice's expert, or E if it was dropped.
        gates: `[N, K]` the weight of each choice's output.
        seeds: `[N, K, 2]` dropout seeds, or None without dropout.
    """

    tokens: jax.Array
    experts: jax.Array
    gates: jax.Array
    seeds: jax.Array | None


class Queues(NamedTuple):
    """All choices, sorted by expert, with the dropped ones last.

    Attributes:
        choices: `[N * K]` the choice at each sorted position.
        positions: `[N, K]` the sorted position of each choice.
        starts: `[E]` the position at which each expert's queue begins.
        lengths: `[E]` its length.
    """

    choices: jax.Array
    positions: jax.Array
    starts: jax.Array
    lengths: jax.Array


class Seating(NamedTuple):
    """A one-to-one map between slots and choices, in both directions.

    Attributes:
        choices: `[R]` the choice in each slot.
        slots: `[N, K]` the slot of each choice.
    """

    choices: jax.Array
    slots: jax.Array


def form_queues(experts: jax.Array, num_experts: int) -> Queues:
    """Sorts the choices `experts [N, K]` by expert."""
    choices = jnp.argsort(experts.ravel())
    lengths = jax.nn.one_hot(experts.ravel(), num_experts, dtype=jnp.int32).sum(0)
    positions = jnp.argsort(choices).reshape(experts.shape)
    return Queues(choices, positions, jnp.cumsum(lengths) - lengths, lengths)


@jax.named_scope("dispatch")
def dispatch(routed: Routed, seating: Seating) -> tuple[jax.Array, jax.Array | None]:
    """The tokens `[R, D]` and dropout seeds `[R, 2]` in slot order."""
    rows = _gather(routed.tokens, seating.choices // routed.experts.shape[1], seating.slots)
    if routed.seeds is None:
        return rows, None
    return rows, take_rows(routed.seeds.reshape(-1, 2), seating.choices)


@jax.named_scope("combine")
def combine(rows: jax.Array, gates: jax.Array, seating: Seating) -> jax.Array:
    """Each token's gate-weighted sum `[N, D]` of the experts' outputs `rows [R, D]`."""
    outputs = _gather(rows, seating.slots, seating.choices[:, None])  # [N, K, D]
    return _add(
        gates[:, k, None] * outputs[:, k].astype(gates.dtype) for k in range(gates.shape[1])
    )


def take_rows(rows: jax.Array, index: jax.Array) -> jax.Array:
    """`rows[index]`, with zeros where the index is past the end."""
    return jnp.take(rows, index, axis=0, mode="fill", fill_value=0)


def _add(terms: Iterable[jax.Array]) -> jax.Array:
    # Term by term, the sum fuses with the gathers; a reduction over K would store them first.
    return functools.reduce(jnp.add, terms)


@jax.custom_vjp
def _gather(rows: jax.Array, index: jax.Array, readers: jax.Array) -> jax.Array:
    """`rows[index]`, where `readers[r]` lists the flat positions of `index` that hold `r`.

    Autodiff would transpose the gather into a scatter-add. Knowing the readers, we gather instead.
    """
    del readers
    return take_rows(rows, index)


def _gather_forward(
    rows: jax.Array, index: jax.Array, readers: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return take_rows(rows, index), readers


def _gather_backward(readers: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None, None]:
    cotangent = cotangent.reshape(-1, cotangent.shape[-1])
    return _add(take_rows(cotangent, column) for column in readers.T), None, None


_gather.defvjp(_gather_forward, _gather_backward)
