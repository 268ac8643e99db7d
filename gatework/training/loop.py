"""The training loop of every model family."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework.checkpoints import Saver
from gatework.evaluation import evaluate_split
from gatework.prefetch import training_batches
from gatework.task import Batch, Data, Metrics, Model
from gatework.training import plateau, preemption
from gatework.training.reports import Reporter
from gatework.training.speed import Meter, Profiler
from gatework.training.state import State, Stepper, all_finite

log = logging.getLogger(__name__)


class _Step(NamedTuple):
    """A step that has been queued on the devices."""

    number: int
    metrics: Metrics
    flops: float


def out_of_patience(step: int, best: int, patience: int | None) -> bool:
    """Whether to stop at an evaluated step. The checkpoints tell `best`, so a resume agrees."""
    if patience is None or step - best < patience:
        return False
    log.info("Stopping: step %d is still the best. To go on, raise train.patience.", best)
    return True


@dataclasses.dataclass
class Loop:
    """Takes steps, and logs, evaluates and saves between them."""

    config: ConfigDict
    model: Model
    data: Data
    mesh: Mesh
    stepper: Stepper
    saver: Saver
    reporter: Reporter

    def __post_init__(self) -> None:
        self._meter = Meter(self.config.train.batch_size, self.mesh)
        self._flops: dict[tuple[tuple[int, ...], ...], float] = {}  # By the shapes of a batch.

    def run(self, state: State, start: int, must_stop: Callable[[int], bool]) -> None:
        """Trains from step `start`. Raises SystemExit, once it has saved, if it `must_stop`."""
        options, unread = self.config.train, None
        batches = training_batches(
            self.data, range(start, options.steps), self.mesh, options.workers
        )
        window = range(options.profile_from, options.profile_from + options.profile_steps)
        profiler = Profiler(self.reporter.board, window)
        with contextlib.closing(batches), contextlib.closing(profiler):
            for number, batch in enumerate(self._meter.timed(batches), start + 1):
                with profiler.before(number, state):
                    state, step = self._take_step(number, state, batch)
                # Reading a step's metrics waits for it, so the next step is queued first.
                if unread is not None:
                    self._finish(unread)
                self.saver.check()
                last = number == options.steps
                evaluate = "val" in self.data.splits and (last or number % options.eval_every == 0)
                save = last or number % options.checkpoint_every == 0
                preempted = must_stop(number) and not last
                unread = None if evaluate or save or preempted else step
                if unread is None and self._milestone(step, state, evaluate, save, preempted):
                    return
                if preempted:
                    log.warning("Told to stop: saving step %d. The same command resumes.", number)
                    raise SystemExit(preemption.STATUS)

    def _take_step(self, number: int, state: State, batch: Batch) -> tuple[State, _Step]:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batch))
        is_new = shapes not in self._flops
        with self._meter.paused(compiling=True) if is_new else contextlib.nullcontext():
            if is_new:
                self._flops[shapes] = self.stepper.flops(batch)
            state, metrics = self.stepper.step(state, batch, np.int32(number - 1))
        return state, _Step(number, metrics, self._flops[shapes])

    def _finish(self, step: _Step) -> None:
        metrics = self._read(step)
        if step.number % self.config.train.log_every == 0:
            self.reporter.write(step.number, metrics, self._meter.read())

    def _milestone(
        self, step: _Step, state: State, evaluate: bool, save: bool, preempted: bool
    ) -> bool:
        """Checks, evaluates and saves `state`, updating its plateau. Returns whether to stop."""
        row, speed, number = self._read(step), self._meter.read(), step.number
        with self._meter.paused():
            if not all_finite(state):
                raise self._diverged(number, "a parameter or its optimizer state is not finite")
            result, score, spent = {"split": "train", **row}, None, False
            if evaluate:
                validation, spent = self._validate(number, state)
                result, score = {"split": "val", **validation}, self.model.score(validation)
                row |= {f"val_{name}": value for name, value in validation.items()}
            # A preemption adds no row that an unbroken run would lack.
            if evaluate or save or number % self.config.train.log_every == 0:
                self.reporter.write(number, row, speed)
            self.reporter.flush()  # A checkpoint must never be ahead of the metrics.
            best = score is not None and self.saver.would_be_best(score)
            patience = self.config.train.patience
            stop = spent or (
                evaluate and not best and out_of_patience(number, self.saver.best, patience)
            )
            if save or preempted or best or stop:
                self.saver.save(number, state, result, score)
        return stop

    def _validate(self, number: int, state: State) -> tuple[Metrics, bool]:
        """The validation metrics, and whether they bring a plateau schedule to its end."""
        params = self.stepper.whole(state["params"])
        validation = evaluate_split(self.model, params, self.data, "val", self.mesh)
        if not math.isfinite(validation["loss"]):
            raise self._diverged(number, f"the validation loss is {validation['loss']}")
        # The extra evaluation at a run's end must not change how a longer run goes on.
        if "plateau" not in state or number % self.config.train.eval_every:
            return validation, False
        state["plateau"] = plateau.after(state["plateau"], validation["loss"])
        return validation, plateau.is_spent(state["plateau"], self.config.optimizer)

    def _read(self, step: _Step) -> Metrics:
        values = {name: float(value) for name, value in jax.device_get(step.metrics).items()}
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(values[name]):
                raise self._diverged(step.number, f"the {name.replace('_', ' ')} is {values[name]}")
        self._meter.count(step.flops)
        self.reporter.advance()
        return values

    def _diverged(self, number: int, symptom: str) -> FloatingPointError:
        saved = self.saver.scores
        kept = f"The checkpoint of step {max(saved)} is intact" if saved else "Nothing was saved"
        return FloatingPointError(
            f"Training became non-finite at step {number}: {symptom}. {kept}; lower "
            "optimizer.learning_rate and run the command again."
        )
