"""Times a task's training step with its defaults, and with each other choice in turn."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gatework import hosts, targets
from gatework import mesh as meshes
from gatework.checking import agreement
from gatework.checking.steps import ADAM, Step, config_with
from gatework.task import Batch, Metrics, Trial

DEFAULT = "default"


class Race:
    """The timed model of one task.

    Attributes:
        settings: the name of each other choice, such as "compute.dtype=float32", and its fields.
    """

    def __init__(self, task: Any, trial: Trial, small_batch: Batch, peak: float) -> None:
        self._task = task
        self._trial = trial
        self._peak = peak
        config = config_with(trial.config, trial.timed, ADAM)
        self._mesh = meshes.for_training(config.mesh.expert)
        self._assets = task.guess_assets(config)
        # The time does not depend on what the rows say, so they are repeated to fill the shapes.
        shapes = task.batch_shapes(config, self._mesh.size)
        self._batch = jax.tree.map(lambda x, like: np.resize(x, like.shape), small_batch, shapes)
        self.settings = {
            f"{key}={value}": {key: value}
            for key, values in trial.choices.items()
            for value in values
        }

    def entries(self) -> Iterator[tuple[str, Callable[[], Metrics]]]:
        """Each setting's name, and a function that measures it. The default's must run first."""
        yield DEFAULT, self._measure_default
        for name, fields in self.settings.items():
            yield name, functools.partial(self._measure, fields)

    def _step(self, fields: dict[str, Any]) -> Step:
        config = config_with(self._trial.config, self._trial.timed, ADAM, fields)
        return Step(self._task, config, self._assets, self._mesh, self._batch)

    def _measure_default(self) -> Metrics:
        step = self._step({})
        self._params = step.first_params()
        self._default = step.outcome(self._params)
        self._flops = step.flops()
        return {"ok": True, **self._timing(step)}

    def _measure(self, fields: dict[str, Any]) -> Metrics:
        step = self._step(fields)
        return agreement.of_steps(step.outcome(self._params), self._default) | self._timing(step)

    def _timing(self, step: Step) -> Metrics:
        seconds = step.seconds()
        share = self._flops / seconds / (self._peak * self._mesh.size)
        return {"step_seconds": float(f"{seconds:.3g}"), "share_of_peak": float(f"{share:.3g}")}


def peak_flops(target: targets.Target) -> Metrics:
    """A device's published peak; or else its rate on a large matmul, in its default dtype."""
    if target.rates:
        return {"flops": target.rates.flops, "source": "published"}
    side = 1024 if target.platform == "cpu" else 8192
    matrix = jnp.ones((side, side), target.fast_dtypes[-1])
    square = jax.jit(lambda x: x @ x)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        square(matrix).block_until_ready()
        times.append(time.perf_counter() - start)
    # Simulated devices share the cores that this one matmul had to itself.
    sharing = jax.local_device_count() if target.platform == "cpu" else 1
    return {"flops": hosts.gather(2 * side**3 / min(times) / sharing)[0], "source": "measured"}
