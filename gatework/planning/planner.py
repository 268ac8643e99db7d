"""Traces and lowers the real training step on an abstract mesh, and sums up what it needs."""

import copy
import math
from typing import Any

import jax
from ml_collections import ConfigDict

from gatework import config as configs
from gatework import jaxprs
from gatework import mesh as meshes
from gatework import task as tasks
from gatework.chips import CHIPS
from gatework.data import sources
from gatework.planning import memory
from gatework.task import Batch, Metrics, Task
from gatework.training.state import Stepper
from gatework.training.warm_start import inherit_fields

MAX_DEVICES = 65_536
# The estimate is rough, and the runtime keeps some memory for itself.
_USABLE = 0.9


def plan(
    config: ConfigDict,
    devices: int,
    chip: str = "v5e",
    *,
    read_data: bool = False,
    task: Task | None = None,
) -> Metrics:
    """Memory, traffic and FLOPs of one training step on `devices` of a `chip`, without them.

    The sizes of the classes and vocabulary come from the config, or with `read_data` from the data.
    `docs/planning.md` explains the result.
    """
    if (figures := CHIPS.get(chip.lower())) is None:
        raise ValueError(f"chip is {chip!r}; use one of {', '.join(CHIPS)}.")
    config, stepper, batch = sketch(config, devices, read_data=read_data, task=task)
    traced = stepper.trace(batch)
    traced.lower(lowering_platforms=("cuda" if chip.lower() == "h100" else "tpu",))

    needed = memory_per_device(stepper, batch)
    flops = stepper.flops(batch) / devices
    exchanged = jaxprs.all_to_all_bytes(traced.jaxpr.jaxpr)
    leaving = exchanged * (1 - 1 / config.mesh.expert) + _gradient_traffic(stepper, devices)
    bounds = {
        "compute": flops / figures.flops,
        "memory": 2 * (needed["parameters"] + needed["optimizer"]) / figures.memory_bandwidth,
        "network": leaving / figures.link_bandwidth,
    }
    fits = needed["total"] <= _USABLE * figures.memory
    return {
        "chip": chip.lower(),
        "devices": devices,
        "mesh": dict(stepper.mesh.shape),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(stepper.abstract["params"])),
        "memory_per_device": {**needed, "available": int(figures.memory)},
        "flops_per_device": flops,
        "all_to_all_bytes_per_device": exchanged,
        "step_seconds_at_least": max(bounds.values()),
        "bound_by": max(bounds, key=bounds.__getitem__),
        "fits": fits,
        "advice": [] if fits else _advice(config, stepper, needed),
    }


def sketch(
    config: ConfigDict, devices: int, *, read_data: bool = False, task: Task | None = None
) -> tuple[ConfigDict, Stepper, Batch]:
    """The config as an accelerator would resolve it; its step; and the shapes of a batch."""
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
    unset = {key: value for key, value in task.accelerator_fields.items() if config[key] is None}
    configs.override(config, unset)
    if read_data:
        sources.pin_paths(config)
    assets = task.open_data(config, None).record.assets if read_data else task.guess_assets(config)
    mesh = meshes.abstract(devices, config.mesh.expert)
    stepper = Stepper(config, task.build_model(config, assets, mesh), mesh)
    return config, stepper, task.batch_shapes(config, devices)


def memory_per_device(stepper: Stepper, batch: Batch) -> dict[str, int]:
    """Bytes of the state, of the batch, and of the gradients and activations at their peak."""
    devices = stepper.mesh.size
    pieces = {leaf.size: _pieces(leaf) for leaf in jax.tree.leaves(stepper.whole_params)}
    jaxpr = stepper.trace(batch).jaxpr.jaxpr
    needed = {
        "parameters": _bytes_on_a_device(stepper.abstract["params"]),
        "optimizer": _bytes_on_a_device(stepper.abstract["opt_state"]),
        "batch": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch)) // devices,
        "working": int(memory.working_bytes(jaxpr, memory.Layout(devices, pieces))),
    }
    return {**needed, "total": sum(needed.values())}


def _pieces(leaf: jax.ShapeDtypeStruct) -> int:
    return leaf.size // math.prod(leaf.sharding.shard_shape(leaf.shape))


def _bytes_on_a_device(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize // _pieces(leaf) for leaf in jax.tree.leaves(tree))


def _gradient_traffic(stepper: Stepper, devices: int) -> float:
    """Bytes that a device sends to sum each gradient over the devices that repeat it, in a ring."""
    leaves = jax.tree.leaves(stepper.trainable(stepper.whole_params))
    return sum(2 * _bytes_on_a_device(leaf) * (1 - _pieces(leaf) / devices) for leaf in leaves)


def _advice(config: ConfigDict, stepper: Stepper, needed: dict[str, int]) -> list[str]:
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
    larger = [name for name, other in CHIPS.items() if _USABLE * other.memory >= needed["total"]]
    last = f"Use a chip with more memory: {', '.join(larger)}." if larger else "Use more devices."
    return [*sorted(useful, key=lambda text: -savings[text]), last]
