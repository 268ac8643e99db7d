"""Runs every cell at every step, and mixes or selects their states.

Training needs this by definition (Seo et al. 2018, section 3.2). It is also the reference for the
tuned path, and the inference path on accelerators. Axes: see `cells`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from skim.cells import Cells, Result, Sequences, State, Weights

# The gate is computed in float32 on any hardware, and the small cells ride along in its matmul.
_SIDE_PRECISION = lax.Precision.HIGHEST


def run(
    cells: Cells, weights: Weights, sequences: Sequences, temperature: jax.Array | None = None
) -> Result:
    """With a `temperature`, mixes the cells' states by a softmax of the logits plus offsets."""
    big_cell, head, first_logit = cells.reader(weights), cells.head, cells.first_logit

    def step(state: State, at_step: tuple[jax.Array, ...]) -> tuple[State, tuple[jax.Array, ...]]:
        x, valid, offsets = at_step
        x = jnp.where(valid[:, None], x, 0)  # A NaN in the padding would reach the gradient.
        (from_input,) = weights.side_input(x, _SIDE_PRECISION)
        (from_state,) = weights.side_state(state[-1], _SIDE_PRECISION)
        candidates = [big_cell(x, state)] + [
            tuple(
                jnp.concatenate([new, old[:, head:]], 1)
                for new, old in zip(skim, state, strict=True)
            )
            for skim in cells.skim(from_input, from_state, tuple(s[:, :head] for s in state), 1)
        ]
        logits = from_input[:, first_logit:] + from_state[:, first_logit:]  # [B, 1 + L]
        choice = jnp.argmax(logits + offsets, -1)
        if temperature is None:
            new = [select(choice[:, None], parts) for parts in zip(*candidates, strict=True)]
        else:
            shares = jnp.split(jax.nn.softmax((logits + offsets) / temperature), len(candidates), 1)
            new = [
                functools.reduce(jnp.add, map(jnp.multiply, shares, parts))
                for parts in zip(*candidates, strict=True)
            ]

        def keep(value: jax.Array, on_padding: jax.Array | int) -> jax.Array:
            return jnp.where(valid[:, None], value, on_padding)

        return tuple(map(keep, new, state)), (keep(new[-1], 0), choice * valid, keep(logits, 0))

    by_step = (sequences.inputs, sequences.valid, sequences.offsets)
    policy = jax.checkpoint_policies.dots_saveable
    state, per_step = lax.scan(
        jax.checkpoint(step, prevent_cse=False, policy=policy),
        sequences.state,
        tuple(array.swapaxes(0, 1) for array in by_step),
    )
    return Result(state, *(array.swapaxes(0, 1) for array in per_step))


def select(choice: jax.Array, candidates: tuple[jax.Array, ...]) -> jax.Array:
    """Candidate number `choice`, elementwise. A NaN in another has no effect."""
    chosen = candidates[0]
    for number, candidate in enumerate(candidates[1:], 1):
        chosen = jnp.where(choice == number, candidate, chosen)
    return chosen
