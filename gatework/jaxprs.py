"""Counts the arithmetic and the traffic of a traced program."""

import math
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.extend import core


def matmul_flops(jaxpr: core.Jaxpr) -> float:
    """FLOPs of the matmuls and convolutions, over all devices; a multiply and an add are two."""
    return sum(flops for _, flops in _matmuls(jaxpr))


def float32_share(jaxpr: core.Jaxpr) -> float:
    """The share of `matmul_flops` that an accelerator must multiply in full float32."""
    exact = sum(flops for equation, flops in _matmuls(jaxpr) if _is_exact(equation))
    return exact / (matmul_flops(jaxpr) or 1)


def has_16_bit_matmuls(jaxpr: core.Jaxpr) -> bool:
    """Whether any matmul has a 16-bit operand."""
    operands = (variable for equation, _ in _matmuls(jaxpr) for variable in equation.invars)
    return any(variable.aval.dtype.itemsize == 2 for variable in operands)


def _is_exact(equation: Any) -> bool:
    has_float32 = any(variable.aval.dtype == "float32" for variable in equation.invars)
    return has_float32 and equation.params["precision"] == (lax.Precision.HIGHEST,) * 2


def _matmuls(jaxpr: core.Jaxpr) -> Iterator[tuple[Any, float]]:
    """Yields each matmul or convolution, with the FLOPs of all its runs on all devices."""
    for equation, repeats, devices in _equations(jaxpr):
        shapes = [variable.aval.shape for variable in equation.invars]
        dimensions = equation.params.get("dimension_numbers")
        if equation.primitive.name == "dot_general":
            terms = math.prod(shapes[0][axis] for axis in dimensions[0][0])
        elif equation.primitive.name == "conv_general_dilated":
            terms = math.prod(shapes[1]) // shapes[1][dimensions.rhs_spec[0]]
        else:
            continue
        yield equation, 2.0 * repeats * devices * terms * equation.outvars[0].aval.size


def all_to_all_bytes(jaxpr: core.Jaxpr) -> int:
    """Bytes that one device hands to all-to-alls, the part that it keeps included."""
    return sum(
        repeats * sum(map(nbytes, equation.invars))
        for equation, repeats, _ in _equations(jaxpr)
        if equation.primitive.name == "all_to_all"
    )


def nbytes(variable: Any) -> int:
    """The size of a variable's array."""
    return variable.aval.size * variable.aval.dtype.itemsize


def _equations(
    jaxpr: core.Jaxpr, repeats: int = 1, devices: int = 1
) -> Iterator[tuple[Any, int, int]]:
    """Each equation, how often it runs, and on how many devices its shapes are each one's own."""
    for equation in jaxpr.eqns:
        yield equation, repeats, devices
        name, params = equation.primitive.name, equation.params
        if name == "while":  # The data decides how often it runs, which may be never.
            continue
        inner_repeats = repeats * (params["length"] if name == "scan" else 1)
        inner_devices = params["mesh"].size if name == "shard_map" else devices
        for inner in core.jaxprs_in_params(params):
            yield from _equations(inner, inner_repeats, inner_devices)
