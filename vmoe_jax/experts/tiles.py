"""Runs experts one after another, on as many tiles of rows as each was sent.

Work follows the tokens routed, whatever the capacity and however uneven the router. This suits a
CPU, where a loop with a data-dependent count is cheap and `lax.ragged_dot` is a dense product.

Axes: N tokens, K choices, D model width, F hidden width, E experts, R slots.
The queues lie back to back. An expert's last tile runs over into the next queue, whose own expert
comes later and overwrites those rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from vmoe_jax.experts.dispatch import Queues, Routed, Seating, combine, dispatch, form_queues
from vmoe_jax.experts.mlp import ExpertMlp, Weights

Carry = TypeVar("Carry")

# Matmuls on fewer rows run below the CPU's full rate; on more, the hidden layer leaves the cache.
_MIN_TILE, _MAX_TILE = 32, 512
_TILES_PER_QUEUE = 3


def run_tiles(mlp: ExpertMlp, weights: Weights, routed: Routed, max_queue: int) -> jax.Array:
    """The layer's output `[N, D]`, given that no expert was sent more than `max_queue` tokens."""
    num_experts, choices = len(weights.up.kernel), routed.experts.size
    tile = _tile_rows(choices / num_experts, max_queue)
    queues = form_queues(routed.experts, num_experts)
    used = min(choices, num_experts * max_queue)
    slots = used + tile
    seating = Seating(
        choices=jnp.pad(queues.choices[:used], (0, tile), constant_values=choices),
        slots=jnp.where(routed.experts < num_experts, queues.positions, slots),
    )
    rows, seeds = dispatch(routed, seating)
    with jax.named_scope("experts"):
        outputs = _tiled_mlp(mlp, tile, weights, rows, seeds, queues)
    return combine(outputs, routed.gates, seating)


def _tile_rows(mean_queue: float, max_queue: int) -> int:
    """A tile size that wastes little on a typical queue and nothing on a full one."""
    target = min(max(mean_queue / _TILES_PER_QUEUE, _MIN_TILE), _MAX_TILE)
    return 4 * math.ceil(max_queue / math.ceil(max_queue / target) / 4)


def _for_busy_experts(
    queues: Queues, body: Callable[[jax.Array, Carry], Carry], carry: Carry
) -> Carry:
    # Slicing an expert's weights copies them, so an idle expert is skipped altogether.
    idle = queues.lengths == 0
    busy_first = jnp.argsort(idle)
    return lax.fori_loop(0, (~idle).sum(), lambda i, carry: body(busy_first[i], carry), carry)


def _for_tiles(
    queues: Queues,
    expert: jax.Array,
    tile: int,
    body: Callable[[jax.Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    start, tiles = queues.starts[expert], -(-queues.lengths[expert] // tile)
    return lax.fori_loop(0, tiles, lambda i, carry: body(start + i * tile, carry), carry)


def _read(arrays: Any, start: jax.Array, tile: int) -> Any:
    return jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, tile), arrays)


def _write(rows: jax.Array, update: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(rows, update, start, 0)


def _forward(
    mlp: ExpertMlp,
    tile: int,
    weights: Weights,
    rows: jax.Array,
    seeds: jax.Array | None,
    queues: Queues,
) -> tuple[jax.Array, Any]:
    def run_expert(expert: jax.Array, carry: Any) -> Any:
        up, down = jax.tree.map(lambda stack: stack[expert], weights)

        def run_tile(start: jax.Array, carry: Any) -> Any:
            outputs, hiddens = carry
            tile_rows, tile_seeds = _read((rows, seeds), start, tile)
            hidden = mlp.project(up, tile_rows)
            output = mlp.finish(down, hidden, tile_seeds)
            return _write(outputs, output, start), _write(hiddens, hidden, start)

        return _for_tiles(queues, expert, tile, run_tile, carry)

    hiddens = jnp.zeros_like(rows, shape=(len(rows), weights.up.kernel.shape[-1]))  # [R, F]
    outputs, hiddens = _for_busy_experts(queues, run_expert, (jnp.zeros_like(rows), hiddens))
    return outputs, (weights, rows, seeds, queues, hiddens)


def _backward(mlp: ExpertMlp, tile: int, saved: Any, d_outputs: jax.Array) -> Any:
    weights, rows, seeds, queues, hiddens = saved

    def run_expert(expert: jax.Array, carry: Any) -> Any:
        d_rows, d_stacks = carry
        up, down = own = jax.tree.map(lambda stack: stack[expert], weights)
        end = queues.starts[expert] + queues.lengths[expert]

        def run_tile(start: jax.Array, carry: Any) -> Any:
            d_rows, d_own = carry
            tile_rows, tile_seeds, hidden, d_output = _read(
                (rows, seeds, hiddens, d_outputs), start, tile
            )
            d_output = jnp.where((start + jnp.arange(tile) < end)[:, None], d_output, 0)
            # The forward matmuls that these two calls trace are dead code, and never run.
            finish = functools.partial(mlp.finish, seeds=tile_seeds)
            d_down, d_hidden = jax.vjp(finish, down, hidden)[1](d_output)
            d_up, d_tile = jax.vjp(mlp.project, up, tile_rows)[1](d_hidden)
            return _write(d_rows, d_tile, start), jax.tree.map(
                jnp.add, d_own, Weights(d_up, d_down)
            )

        zeros = jax.tree.map(jnp.zeros_like, own)
        d_rows, d_own = _for_tiles(queues, expert, tile, run_tile, (d_rows, zeros))
        return d_rows, jax.tree.map(lambda d, new: _write(d, new[None], expert), d_stacks, d_own)

    zeros = jax.tree.map(jnp.zeros_like, (rows, weights))
    d_rows, d_weights = _for_busy_experts(queues, run_expert, zeros)
    return d_weights, d_rows, None, None


# JAX cannot differentiate a loop of data-dependent length in reverse, hence the rule above.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_mlp(
    mlp: ExpertMlp,
    tile: int,
    weights: Weights,
    rows: jax.Array,
    seeds: jax.Array | None,
    queues: Queues,
) -> jax.Array:
    return _forward(mlp, tile, weights, rows, seeds, queues)[0]


_tiled_mlp.defvjp(_forward, _backward)
