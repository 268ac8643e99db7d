"""Bounds one device's working memory in a traced step, for when no compiler is there to tell.

It follows each array's life in the order of the trace. A compiler fuses many of those arrays away,
but also reorders the work, which the margin allows for.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax.extend import core

from gatework.jaxprs import matmul_flops, nbytes

# `docs/planning.md` compares the result with XLA's GPU compiler.
_MARGIN = 1.2
_WORKSPACE_BYTES = 2**26  # What libraries such as cuBLAS take, however small the model.
# XLA puts off the weights' gradients of a recomputed block, and keeps their operands until then.
_KEPT_OF_RECOMPUTED = 0.25
_LOOPS = ("scan", "while")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How arrays are split. One with the size of a parameter is split like it; others evenly.

    Attributes:
        devices: in all.
        pieces: by a parameter's number of elements, into how many it is split.
    """

    devices: int
    pieces: Mapping[int, int]

    def share(self, variable: Any) -> float:
        """The bytes of a variable on one device."""
        return nbytes(variable) / self.pieces.get(variable.aval.size, self.devices)


_WHOLE = Layout(1, {})  # Under `shard_map`, shapes are those of one device.


def working_bytes(jaxpr: core.Jaxpr, layout: Layout) -> int:
    """The most that the program of a gradient needs beside its inputs."""
    return int(_MARGIN * _peak(jaxpr, layout)) + _WORKSPACE_BYTES


def _peak(jaxpr: core.Jaxpr, layout: Layout) -> float:
    readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
    last_read = {
        variable: time
        for time, variables in enumerate(readers)
        for variable in variables
        if isinstance(variable, core.Var)
    }
    freed = [0.0] * len(readers)
    alive = peak = 0.0
    for time, equation in enumerate(jaxpr.eqns):
        name = equation.primitive.name
        bodies = core.jaxprs_in_params(equation.params)
        inner_layout = _WHOLE if name == "shard_map" else layout
        inside = max((_peak(body, inner_layout) for body in bodies), default=0)
        made = 0.0
        for variable in last_read.keys() & equation.outvars:
            made += layout.share(variable)
            freed[last_read[variable]] += layout.share(variable)
        # The peak of a call includes its results, but that of a loop's body is for one turn.
        peak = max(peak, alive + (made + inside if name in _LOOPS else max(made, inside)))
        alive += made - freed[time]
        if equation.params.get("differentiated") and matmul_flops(equation.params["jaxpr"]):
            alive += _KEPT_OF_RECOMPUTED * inside
    return peak
