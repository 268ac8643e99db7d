"""Describes the device that a program is built for. Every default that depends on hardware follows.

The description travels with the mesh: `of_mesh` gives it for real devices, for those of a compiler
alone, and for an abstract mesh. `docs/hardware.md` gives the sources of the chips' figures.
"""

from typing import Any, NamedTuple

_GIB = 2**30
_AMPERE = 8.0  # The first compute capability with bfloat16 matmuls and cuDNN's fused attention.


class Rates(NamedTuple):
    """The published peaks of one chip, each per second.

    Attributes:
        flops: in its fastest dtype.
        float32_flops: at full precision, which takes a TPU six passes.
        memory_bytes: read from or written to its own memory.
        link_bytes: sent to other chips, over all its links.
    """

    flops: float
    float32_flops: float
    memory_bytes: float
    link_bytes: float


class Target(NamedTuple):
    """One chip, which JAX shows as one device.

    Attributes:
        kind: JAX's `device_kind`.
        platform: "cpu", "cuda", "rocm" or "tpu", as JAX lowers for it.
        generation: the compute capability of an NVIDIA GPU, or the version of a TPU; else 0.
        memory: in bytes, if it is known.
        rates: its peaks, if they are known.
        is_abstract: no runtime or compiler for it is here, so programs can only be lowered.
    """

    kind: str
    platform: str
    generation: float = 0.0
    memory: int | None = None
    rates: Rates | None = None
    is_abstract: bool = False

    @property
    def fast_dtypes(self) -> tuple[str, ...]:
        """The dtypes of matmuls that it has hardware for. The last one is the default."""
        is_old_gpu = self.platform == "cuda" and self.generation < _AMPERE
        return ("float32",) if self.platform == "cpu" or is_old_gpu else ("float32", "bfloat16")

    @property
    def other_dtype(self) -> str:
        """Of float32 and bfloat16, the one that is not the default."""
        return "float32" if "bfloat16" in self.fast_dtypes else "bfloat16"

    @property
    def has_cudnn(self) -> bool:
        """Whether a program may call cuDNN's attention, which JAX must load even to trace it."""
        return self.platform == "cuda" and self.generation >= _AMPERE and not self.is_abstract


CPU = Target("cpu", "cpu")
CHIPS = {
    "v4": Target("TPU v4", "tpu", 4, 32 * _GIB, Rates(275e12, 275e12 / 6, 1200e9, 300e9)),
    "v5e": Target("TPU v5 lite", "tpu", 5, 16 * _GIB, Rates(197e12, 197e12 / 6, 819e9, 200e9)),
    "v5p": Target("TPU v5", "tpu", 5, 95 * _GIB, Rates(459e12, 459e12 / 6, 2765e9, 600e9)),
    "v6e": Target("TPU v6 lite", "tpu", 6, 32 * _GIB, Rates(918e12, 918e12 / 6, 1638e9, 400e9)),
    "t4": Target("Tesla T4", "cuda", 7.5, 15_843_721_216, Rates(8.1e12, 8.1e12, 320e9, 16e9)),
    "a100": Target(
        "NVIDIA A100-SXM4-40GB", "cuda", 8.0, 42_298_834_944, Rates(312e12, 19.5e12, 1555e9, 300e9)
    ),
    "h100": Target(
        "NVIDIA H100 80GB HBM3", "cuda", 9.0, 84_942_979_072, Rates(989e12, 67e12, 3350e9, 450e9)
    ),
}
_BY_KIND = {target.kind: target for target in (CPU, *CHIPS.values())}
# JAX knows these chips by a second name as well.
_BY_KIND |= {"TPU v5e": CHIPS["v5e"], "TPU v5p": CHIPS["v5p"], "TPU v6e": CHIPS["v6e"]}


def named(chip: str) -> Target:
    """The chip with this short name, such as "h100"."""
    if chip.lower() not in CHIPS:
        raise ValueError(f"chip is {chip!r}; use one of {', '.join(CHIPS)}.")
    return CHIPS[chip.lower()]


def of_device(device: Any) -> Target:
    """Describes a `jax.Device`. One that is not among `CHIPS` has no memory or rates."""
    if device.device_kind in _BY_KIND:
        return _BY_KIND[device.device_kind]
    if device.platform != "gpu":
        return Target(device.device_kind, device.platform)
    if device.compute_capability.startswith("gfx"):
        return Target(device.device_kind, "rocm")
    return Target(device.device_kind, "cuda", float(device.compute_capability))


def of_mesh(mesh: Any) -> Target:
    """Describes the devices of a mesh, or the chip that `gatework.mesh.abstract` was given."""
    if mesh is not mesh.abstract_mesh:
        return of_device(mesh.devices.flat[0])
    return _BY_KIND[mesh.abstract_device.device_kind]._replace(is_abstract=True)
