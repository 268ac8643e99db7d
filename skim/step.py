"""One step of all rows through every cell, whose states are then mixed or selected.

Axes: see `cells`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from skim import hardware
from skim.cells import Affine, Cells, State, Weights
from skim.parameters import side_by_side

# The big cell's and then the side's, or one for both. Each is a map of x and a map of h; or, from
# `multipliers`, perhaps one map of the two side by side.
Maps = list[tuple[Affine, ...]]
# For each of those, the products with x and with h; or their sum, if the cell needs no more.
Products = list[list[jax.Array]]

# From here on, one matmul split over threads beats those of x and of h on a thread each.
_MANY_ROWS = 64


def maps_of(cells: Cells, weights: Weights) -> Maps:
    """The side shares the big cell's matmuls, if both are multiplied in float32."""
    big, side = weights[:2], weights[2:]
    if not cells.small:
        return big_cell_alone(weights)
    if weights.big_input.kernels[0].dtype == jnp.float32:
        return [tuple(side_by_side(list(both)) for both in zip(big, side, strict=True))]
    return [*big_cell_alone(weights), side]


def big_cell_alone(weights: Weights) -> Maps:
    """Without the side."""
    return [(weights.big_input.fused(), weights.big_state.fused())]


def multipliers(cells: Cells, maps: Maps, rows: int) -> Maps:
    """`maps` in the form that is quickest for this many rows."""
    if rows < _MANY_ROWS or not cells.kind.adds:
        return maps
    return [
        (Affine((jnp.concatenate(x.kernels + h.kernels),), (x.biases[0] + h.biases[0],)),)
        for x, h in maps
    ]


def multiply(cells: Cells, maps: Maps, x: jax.Array, h: jax.Array) -> Products:
    """For rows `x [B, E]` and `h [B, D]`."""
    products = []
    for affines in maps:
        operands = (x, h) if len(affines) > 1 else (jnp.concatenate([x, h], 1),)
        terms = [apply(cells, f, operand) for f, operand in zip(affines, operands, strict=True)]
        products.append([functools.reduce(jnp.add, terms)] if cells.kind.adds else terms)
    return products


def apply(cells: Cells, affine: Affine, rows: jax.Array) -> jax.Array:
    """Applies a map of one block, multiplying in its kernel's dtype on any device."""
    return affine(rows, hardware.matmul_precision(affine.kernels[0].dtype, cells.target))[0]


def read(cells: Cells, products: Products, state: State) -> State:
    """The big cell's next state."""
    from_input, from_state = _columns(products[0], 0, len(cells.kind.gates) * state[-1].shape[1])
    return cells.read([from_input], [from_state], state)


def _columns(terms: list[jax.Array], start: int, stop: int | None) -> list[jax.Array]:
    """Of the products with x and with h. Where only their sum is known, the second is zero."""
    first, *others = (term[:, start:stop] for term in terms)
    return [first, *(others or [jnp.zeros_like(first)])]


def advance(
    cells: Cells,
    products: Products,
    state: State,
    valid: jax.Array,
    offsets: jax.Array,
    temperature: jax.Array | None,
) -> tuple[State, jax.Array]:
    """The next state, and the gate's logits. A row that is not `valid [B]` keeps its state.

    With a `temperature`, it mixes by a softmax of the logits plus `offsets [B, 1 + L]`.
    """
    new, logits, count = read(cells, products, state), jnp.zeros_like(offsets), offsets.shape[1]
    if cells.small:
        from_input, from_state = _columns(products[-1], -cells.first_logit - count, None)
        logits = (from_input + from_state)[:, cells.first_logit :]
        heads = cells.skim(from_input, from_state, tuple(s[:, : cells.head] for s in state), 1)
        candidates = [
            [whole, *(jnp.concatenate([head, old[:, cells.head :]], 1) for head in own)]
            for whole, old, *own in zip(new, state, *heads, strict=True)
        ]
        if temperature is None:
            choice = highest(jnp.split(logits + offsets, count, 1))
            new = tuple(select(choice, parts) for parts in candidates)
        else:
            shares = jnp.split(jax.nn.softmax((logits + offsets) / temperature), count, 1)
            new = tuple(
                functools.reduce(jnp.add, map(jnp.multiply, shares, parts)) for parts in candidates
            )
    return jax.tree.map(lambda a, b: jnp.where(valid[:, None], a, b), new, state), logits


def highest(logits: Sequence[jax.Array]) -> jax.Array:
    """Elementwise, the number of the highest of `logits`; the first one wins a tie.

    Comparisons fuse into their neighbours, where `argmax` would be an operation of its own.
    """
    best, choice = logits[0], jnp.zeros_like(logits[0], jnp.int32)
    for number, logit in enumerate(logits[1:], 1):
        choice, best = jnp.where(logit > best, number, choice), jnp.maximum(best, logit)
    return choice


def select(choice: jax.Array, candidates: Sequence[jax.Array]) -> jax.Array:
    """Candidate number `choice`, elementwise. A NaN in another has no effect."""
    chosen = candidates[0]
    for number, candidate in enumerate(candidates[1:], 1):
        chosen = jnp.where(choice == number, candidate, chosen)
    return chosen
