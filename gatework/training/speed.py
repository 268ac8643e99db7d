"""Measures how fast training runs, and records a window of it with JAX's profiler."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from gatework import hosts, targets
from gatework.task import Batch, Metrics


class Meter:
    """Throughput since it was last read, without the time spent in `paused`."""

    def __init__(self, batch_size: int, mesh: Mesh) -> None:
        self._batch_size = batch_size
        rates = targets.of_mesh(mesh).rates
        self._peak = rates and rates.flops * mesh.size
        self._restart()

    def _restart(self) -> None:
        self._compiled = 0.0
        self._since, self._steps, self._flops, self._waited = time.perf_counter(), 0, 0.0, 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """`batches`, with the wait for each one noted."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    @contextlib.contextmanager
    def paused(self, *, compiling: bool = False) -> Iterator[None]:
        """For compiling a step, evaluating and saving."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self._since += seconds
        self._compiled += compiling * seconds

    def count(self, flops: float) -> None:
        """Notes a step that has finished."""
        self._steps += 1
        self._flops += flops

    def read(self) -> Metrics:
        """The rates, the share of the time that went on input, and the seconds of compiling."""
        seconds = time.perf_counter() - self._since
        rates = {
            "steps_per_second": self._steps / seconds,
            "examples_per_second": self._steps * self._batch_size / seconds,
            "flops_per_second": self._flops / seconds,
            "input_wait": self._waited / seconds,
            "compile_seconds": self._compiled,
        }
        if self._peak:
            rates["utilisation"] = rates["flops_per_second"] / self._peak
        self._restart()
        return rates


class Profiler:
    """Traces the leader's `steps` into `folder`. Close it, in case the run ends among them."""

    def __init__(self, folder: epath.Path, steps: range) -> None:
        self._folder, self._steps = folder, steps if hosts.is_leader() else range(0)
        self._tracing = contextlib.ExitStack()
        self._is_on = False

    def before(self, step: int, state: Any) -> contextlib.AbstractContextManager[Any]:
        """Starts or stops as `step` requires, once `state` is ready; and names that step."""
        if (step in self._steps) != self._is_on:
            jax.block_until_ready(state)
            self.close()
            self._is_on = step in self._steps
            if self._is_on:
                self._tracing.enter_context(jax.profiler.trace(self._folder))
        return jax.profiler.StepTraceAnnotation("train", step_num=step)

    def close(self) -> None:
        """Writes the trace, if there is one."""
        self._tracing.close()
