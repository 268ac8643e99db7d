"""Traces the real training step for devices that are not here, and sums up what it needs."""

import copy
import math
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from gatework import config as configs
from gatework import jaxprs, targets
from gatework import mesh as meshes
from gatework import task as tasks
from gatework.data import sources
from gatework.planning import gpu_compiler, memory
from gatework.targets import Target
from gatework.task import Batch, Metrics, Model, Task
from gatework.training.state import Stepper
from gatework.training.warm_start import inherit_fields

MAX_DEVICES = 65_536
# The share of its peak at which a chip is taken to compute, for the run's hours and input rate.
_UTILISATION = 0.4
# By default JAX takes three quarters of a GPU's memory. A TPU's runtime keeps some for itself.
_USABLE = {"cuda": 0.75, "tpu": 0.9}
_MOST_OF_A_GPU = 0.9


class Sketch(NamedTuple):
    """A run that is set up for its devices, with only the shapes of its largest batch."""

    config: ConfigDict
    model: Model
    stepper: Stepper
    batch: Batch


def plan(
    config: ConfigDict,
    devices: int,
    chip: str = "v5e",
    *,
    compile: bool = False,
    read_data: bool = False,
    task: Task | None = None,
) -> Metrics:
    """Memory, traffic and time of training on `devices` of a `chip`, without them.

    `docs/planning.md` explains the result.

    Args:
        config: the run's.
        devices: the number of chips in all.
        chip: a name such as "v5e" or "h100".
        compile: run XLA's GPU compiler on the step, and take the memory from it.
        read_data: take the classes and the vocabulary from the data, and not from the config.
        task: the run's task, if it is not an installed entry point.
    """
    target = targets.named(chip)
    config, _, stepper, batch = sketch(
        config, devices, target, compile=compile, read_data=read_data, task=task
    )
    traced = stepper.trace(batch)
    lowered = traced.lower(lowering_platforms=(target.platform,))
    compiled = gpu_compiler.compiled(lowered) if compile else None
    needed = _memory_per_device(stepper, batch, compiled)
    exchanged = jaxprs.all_to_all_bytes(traced.jaxpr.jaxpr)
    flops = stepper.flops(batch) / devices

    rates = target.rates
    assert rates is not None and target.memory is not None
    in_float32 = jaxprs.float32_share(traced.jaxpr.jaxpr)
    leaving = exchanged * (1 - 1 / config.mesh.expert) + _gradient_traffic(stepper, devices)
    bounds = {
        "compute": flops * (in_float32 / rates.float32_flops + (1 - in_float32) / rates.flops),
        "memory": 2 * (needed["parameters"] + needed["optimizer"]) / rates.memory_bytes,
        "network": leaving / rates.link_bytes,
    }
    step_seconds = max(bounds["compute"] / _UTILISATION, *bounds.values())
    fits = needed["total"] <= _usable(target)
    return {
        "chip": chip.lower(),
        "devices": devices,
        "compiled": compile,
        "mesh": dict(stepper.mesh.shape),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(stepper.abstract["params"])),
        "memory_per_device": {**needed, "usable": _usable(target), "available": target.memory},
        "flops_per_device": flops,
        "all_to_all_bytes_per_device": exchanged,
        "step_seconds_at_least": max(bounds.values()),
        "bound_by": max(bounds, key=bounds.__getitem__),
        "hours": config.train.steps * step_seconds / 3600,
        "examples_per_second": config.train.batch_size / step_seconds,
        "fits": fits,
        "advice": [] if fits else _advice(config, stepper, needed, target),
    }


def sketch(
    config: ConfigDict,
    devices: int,
    target: Target,
    *,
    compile: bool = False,
    read_data: bool = False,
    task: Task | None = None,
) -> Sketch:
    """Sets a run up as `train` would, on the GPU compiler's devices or else on an abstract mesh."""
    if not (type(devices) is int and 0 < devices <= MAX_DEVICES):
        raise ValueError(f"devices is {devices!r}; use 1 to {MAX_DEVICES}.")
    config, task = copy.deepcopy(config), task or tasks.find(config)
    inherit_fields(config, task, None)
    # A source matters here only if the config leaves other fields to it.
    source, config.init.from_workdir = config.init.from_workdir, config.init.from_workdir or ""
    try:
        configs.check(config, task.rules)
    except ValueError as error:
        hint = " Or set init.from_workdir, which decides it." if source is None else ""
        raise ValueError(f"{error}{hint}") from None
    if not isinstance(task, tasks.Plannable):
        raise ValueError(f"The task {config.task!r} cannot describe its batches without data.")
    if compile:
        mesh = meshes.for_training(config.mesh.expert, gpu_compiler.devices(target, devices))
    else:
        mesh = meshes.abstract(devices, config.mesh.expert, target)
    if read_data:
        sources.pin_paths(config)
    assets = task.open_data(config, None).record.assets if read_data else task.guess_assets(config)
    model = task.build_model(config, assets, mesh)
    return Sketch(config, model, Stepper(config, model, mesh), task.batch_shapes(config, devices))


def _usable(target: Target) -> int:
    return int(_USABLE[target.platform] * (target.memory or 0))


def _memory_per_device(
    stepper: Stepper, batch: Batch, compiled: jax.stages.Compiled | None
) -> dict[str, int]:
    """Bytes of the state, of the batch, and of the gradients and activations at their peak."""
    devices = stepper.mesh.size
    needed = {
        "parameters": _bytes_on_a_device(stepper.abstract["params"]),
        "optimizer": _bytes_on_a_device(stepper.abstract["opt_state"]),
        "batch": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch)) // devices,
    }
    if compiled:
        sizes: Any = compiled.memory_analysis()
        new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        needed["working"] = sizes.temp_size_in_bytes + new_outputs
    else:
        pieces = {leaf.size: _pieces(leaf) for leaf in jax.tree.leaves(stepper.whole_params)}
        jaxpr = stepper.trace_gradient(batch).jaxpr.jaxpr
        needed["working"] = memory.working_bytes(jaxpr, memory.Layout(devices, pieces))
    return {**needed, "total": sum(needed.values())}


def _pieces(leaf: jax.ShapeDtypeStruct) -> int:
    return leaf.size // math.prod(leaf.sharding.shard_shape(leaf.shape))


def _bytes_on_a_device(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize // _pieces(leaf) for leaf in jax.tree.leaves(tree))


def _gradient_traffic(stepper: Stepper, devices: int) -> float:
    """Bytes that a device sends to sum each gradient over the devices that repeat it, in a ring."""
    leaves = jax.tree.leaves(stepper.trainable(stepper.whole_params))
    return sum(2 * _bytes_on_a_device(leaf) * (1 - _pieces(leaf) / devices) for leaf in leaves)


def _advice(
    config: ConfigDict, stepper: Stepper, needed: dict[str, int], target: Target
) -> list[str]:
    """What to change, the largest saving first."""
    devices, state = stepper.mesh.size, needed["parameters"] + needed["optimizer"]
    whole = _bytes_on_a_device(stepper.whole_params)
    activations = needed["working"] - whole * (2 if config.mesh.shard_params else 1)
    savings: dict[str, float] = {}
    if devices > 1 and not config.mesh.shard_params:
        savings["Set mesh.shard_params=True, to split the state over all devices."] = state - whole
    experts = math.gcd(config.get("model.num_experts") or 1, devices)
    if experts > config.mesh.expert and config.get("model.placement") != "dense":
        saved = (state + whole) * (1 - config.mesh.expert / experts)
        savings[f"Raise mesh.expert to {experts}, for fewer experts on each device."] = saved
    if config.get("compute.remat") is False:
        savings["Set compute.remat=True, to keep fewer activations."] = 0.8 * activations
    smaller = "Raise train.accumulate" if stepper.can_accumulate else "Lower train.batch_size"
    savings[f"{smaller}, for fewer rows at a time on each device."] = activations / 2
    useful = [text for text in savings if savings[text] > 0.02 * needed["total"]]
    larger = [name for name, other in targets.CHIPS.items() if _usable(other) >= needed["total"]]
    last = f"Use a chip with more memory: {', '.join(larger)}." if larger else "Use more devices."
    advice = [*sorted(useful, key=lambda text: -savings[text]), last]
    if target.platform == "cuda" and needed["total"] <= _MOST_OF_A_GPU * (target.memory or 0):
        setting = f"XLA_PYTHON_CLIENT_MEM_FRACTION={_MOST_OF_A_GPU}"
        advice.insert(0, f"Set {setting}, to let JAX take more of the GPU's memory.")
    return advice
