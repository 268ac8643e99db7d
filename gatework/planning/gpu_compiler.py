"""Gives XLA's GPU compiler devices to compile for, on a machine that has no GPU."""

import importlib.util
import math
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from gatework.targets import CHIPS, Target

_GPUS_ON_A_HOST = 8


class _Cores(NamedTuple):
    """The streaming multiprocessors of a GPU, as the CUDA runtime reports them."""

    number: int
    threads: int
    float_units: int
    shared_bytes: int
    shared_bytes_of_a_block: int
    l2_cache_bytes: int
    gigahertz: float


_CORES = {
    CHIPS["t4"].kind: _Cores(40, 1024, 64, 65_536, 65_536, 4 * 2**20, 1.59),
    CHIPS["a100"].kind: _Cores(108, 2048, 64, 167_936, 166_912, 40 * 2**20, 1.41),
    CHIPS["h100"].kind: _Cores(132, 2048, 128, 233_472, 232_448, 50 * 2**20, 1.98),
}


def devices(target: Target, count: int) -> list[Any]:
    """Returns `count` devices on which programs can be compiled, and not run."""
    if target.kind not in _CORES:
        gpus = ", ".join(name for name, chip in CHIPS.items() if chip.kind in _CORES)
        raise ValueError(f"--compile needs a GPU as --chip: {gpus}. A TPU's step is only lowered.")
    if not importlib.util.find_spec("jax_plugins"):
        raise ValueError("--compile needs the extra 'gpu-compile': pip install '.[gpu-compile]'.")
    on_a_host = math.gcd(count, _GPUS_ON_A_HOST)
    try:
        return topologies.get_topology_desc(
            platform="cuda",
            target_config=_description(target),
            topology=f"{count // on_a_host}x1x{on_a_host}",
        ).devices
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"XLA's GPU compiler did not load ({error}). Install the extra 'gpu-compile', and set "
            "JAX_PLATFORMS=cpu before JAX starts."
        ) from error


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a program that was lowered for `devices`."""
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "deviceless cuDNN" not in str(error):
            raise
        raise ValueError(
            f"jax {jax.__version__} cannot compile cuDNN's attention without a GPU. Install the "
            "extra 'gpu-compile', which brings one that can, or set compute.attention=xla."
        ) from error


def _description(target: Target) -> str:
    """XLA's `GpuTargetConfigProto` as text, with only the fields that every JAX of ours knows."""
    assert target.rates is not None
    cores = _CORES[target.kind]
    major, minor = str(target.generation).split(".")
    extension = "ACCELERATED_FEATURES" if target.generation >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{target.kind}"
        dnn_version_info {{ major: 9 minor: 29 }}
        runtime_version {{ major: 12 minor: 8 }}
        gpu_device_info {{
            cuda_compute_capability {{
                major: {major} minor: {minor} feature_extension: {extension}
            }}
            core_count: {cores.number}
            fpus_per_core: {cores.float_units}
            threads_per_core_limit: {cores.threads}
            threads_per_block_limit: 1024
            threads_per_warp: 32
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {cores.shared_bytes_of_a_block}
            shared_memory_per_core: {cores.shared_bytes}
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            memory_bandwidth: {int(target.rates.memory_bytes)}
            device_memory_size: {target.memory}
            l2_cache_size: {cores.l2_cache_bytes}
            clock_rate_ghz: {cores.gigahertz}
        }}
    """
