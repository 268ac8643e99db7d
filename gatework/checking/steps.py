"""Takes the real training step from given parameters, to compare its results and to time it."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework import config as configs
from gatework import hosts, jaxprs
from gatework import mesh as meshes
from gatework.task import Assets, Batch, Params, Task
from gatework.training.state import Stepper
from gatework.trees import by_name

# The config fields that `Step` needs, since it reads the gradient from Adam's state.
ADAM = {"optimizer.name": "adamw", "optimizer.schedule": "constant", "optimizer.warmup": 0.0}
_ROUNDS = 3
_ROUND_SECONDS = 0.3
_MOST_STEPS_IN_A_ROUND = 20


class Outcome(NamedTuple):
    """What one step computed.

    Attributes:
        arrays: by name, the loss, the gradient's norm, and the gradient of each parameter.
        is_rounded: whether some matmuls had 16-bit operands.
    """

    arrays: Mapping[str, np.ndarray]
    is_rounded: bool


class Step:
    """The training step of a config on a mesh, with one batch. Its optimizer must be Adam.

    Attributes:
        model: the task's.
        stepper: takes the step.
    """

    def __init__(
        self, task: Task, config: ConfigDict, assets: Assets, mesh: Mesh, batch: Batch
    ) -> None:
        self.model = task.build_model(config, assets, mesh)
        self.stepper = Stepper(config, self.model, mesh)
        self._batch = jax.tree.map(lambda rows: _placed(rows, meshes.batch_sharding(mesh)), batch)
        self._state: Any = None

    def first_params(self) -> Params:
        """Parameters after two steps. Fresh ones may hold zeros, which would hide mistakes."""
        self._state = self.stepper.initial_state("", {})
        self._take(2)
        return hosts.to_host(self._state["params"])

    def outcome(self, params: Params) -> Outcome:
        """Takes one step from `params`, which are NumPy arrays."""
        abstract = self.stepper.abstract
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract)
        state["params"] = params
        self._state = jax.tree.map(_placed, state, meshes.shardings(abstract))
        metrics = self._take(1)
        # After one step from zero, Adam's first moment is a fixed multiple of the gradient.
        arrays = by_name(optax.tree.get(self._state["opt_state"], "mu"))
        arrays |= {name: metrics[name] for name in ("loss", "gradient_norm")}
        is_rounded = jaxprs.has_16_bit_matmuls(self.stepper.trace(self._batch).jaxpr.jaxpr)
        return Outcome(hosts.to_host(arrays), is_rounded)

    def flops(self) -> float:
        """The FLOPs of the step, over all devices."""
        return self.stepper.flops(self._batch)

    def seconds(self) -> float:
        """The time of a step in the best of a few rounds, after `outcome` has compiled it."""
        fitting = int(_ROUND_SECONDS / self._time(1))
        count = hosts.gather(min(max(fitting, 1), _MOST_STEPS_IN_A_ROUND))[0]
        return max(hosts.gather(min(self._time(count) for _ in range(_ROUNDS))))

    def _time(self, count: int) -> float:
        start = time.perf_counter()
        self._take(count)
        return (time.perf_counter() - start) / count

    def _take(self, count: int) -> Any:
        metrics = None
        for index in range(count):
            earlier = metrics
            self._state, metrics = self.stepper.step(self._state, self._batch, np.int32(index))
            jax.block_until_ready(earlier)  # As in training, only one step is queued ahead.
        jax.block_until_ready(self._state)
        return metrics


def config_with(name: str, *changes: Mapping[str, Any]) -> ConfigDict:
    """The bundled config `name`, with each of `changes` applied in turn."""
    config = configs.load(name)
    for fields in changes:
        configs.override(config, fields)
    return config


def _placed(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    # The state is donated, and on a CPU an array may share the memory that it was made from.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))
