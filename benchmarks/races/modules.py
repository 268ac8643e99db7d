"""Times jitted functions."""

import functools
import os
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh
from timing import race

from races.rows import Row


class Compiled(NamedTuple):
    """A function with its arguments, which runs to completion when called."""

    call: Callable[[], Any]
    compile_seconds: float
    peak_bytes: int

    def __call__(self) -> Any:
        return jax.block_until_ready(self.call())


def compiled(function: Callable[..., Any], *arguments: Any) -> Compiled:
    """Traces and compiles from nothing. The memory is XLA's figure, with arguments and outputs."""
    jax.clear_caches()
    start = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Compiled(functools.partial(program, *arguments), seconds, peak)


def raced(
    work: str,
    flops: float,
    ours: Compiled,
    rivals: Mapping[str, Callable[[], Any]],
    targets: Mapping[str, float],
    rounds: int = 5,
) -> Row:
    """Ours against each of `targets`, at the best of the `rivals` whose names start so."""
    times = race({"ours": ours, **rivals}, rounds)
    return Row(work, times["ours"], *ours[1:], flops).against_each(times, targets)


def use_8_devices() -> Mesh:
    """A mesh of 8 devices along "expert": real ones if there are 8, or else simulated CPUs."""
    jax.config.update("jax_num_cpu_devices", 8)
    if jax.device_count() < 8:
        raise SystemExit("With fewer than 8 accelerators, run this part with JAX_PLATFORMS=cpu.")
    return jax.make_mesh((8,), ("expert",), (AxisType.Auto,), devices=jax.devices()[:8])


def survey() -> tuple[str, float]:
    """What this machine is, and its best FLOPs per second on one device, in the default dtype."""
    on_cpu = jax.default_backend() == "cpu"
    side, dtype = (2048, jnp.float32) if on_cpu else (8192, jnp.bfloat16)
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    seconds = min(timeit.repeat(compiled(jnp.dot, matrix, matrix), number=1, repeat=30))
    machine = f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    return machine, 2 * side**3 / seconds
