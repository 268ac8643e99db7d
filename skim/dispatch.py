"""Picks the path that runs a layer, and fits it to the caller's mesh. Axes: see `cells`."""

import functools

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from skim import hardware, masked
from skim.cells import Cells, Result, Sequences, Weights
from skim.tuned import inference


# Jitted, so that a layer called outside `jit` compiles once for each shape and not at each call.
@functools.partial(jax.jit, static_argnums=(0, 1))
def run(
    cells: Cells,
    implementation: str | None,
    weights: Weights,
    sequences: Sequences,
    temperature: jax.Array | None,
) -> Result:
    """Training, given a `temperature`; or else inference, by `implementation` or the hardware's."""
    if implementation not in (None, "tuned", "masked"):
        raise ValueError(f"implementation is {implementation!r}; use tuned or masked.")
    implementation = implementation or ("tuned" if cells.target.platform == "cpu" else "masked")
    can_tune = temperature is None and sequences.inputs.size

    def path(weights: Weights, sequences: Sequences, temperature: jax.Array | None) -> Result:
        if can_tune and implementation == "tuned":
            with hardware.full_float32(cells.target):
                return inference.run(cells, weights, sequences)
        return masked.run(cells, weights, sequences, temperature)

    sharding = jax.typeof(sequences.inputs).sharding
    if sharding.mesh.explicit_axes:
        # Explicit axes would have each gather and each loop's state say how it is sharded.
        by_row = NamedSharding(sharding.mesh, P(sharding.spec[0]))
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            on_auto_axes = jax.sharding.auto_axes(path, out_sharding=by_row)
            return on_auto_axes(weights, sequences, temperature)
    return path(*_vary_alike((weights, sequences)), temperature)


def _vary_alike(operands: tuple[Weights, Sequences]) -> tuple[Weights, Sequences]:
    """Under `shard_map`, a loop's state must vary from the start over every axis it ever will."""

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(array)))
        return lax.pcast(array, missing, to="varying") if missing else array

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands)
