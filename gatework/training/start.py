"""Sets a training run up: checks it, finds the state to start from, and hands it to the loop."""

import contextlib
import copy
import hashlib
import logging
from typing import NamedTuple

import jax
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework import compilation, hosts, locking, targets
from gatework import config as configs
from gatework import mesh as meshes
from gatework import task as tasks
from gatework import workdir as workdirs
from gatework.checkpoints import Checkpoints, DamagedError, Saver, set_aside
from gatework.data import sources
from gatework.task import Data, Metrics, Model, Task
from gatework.training import plateau, preemption
from gatework.training.loop import Loop, out_of_patience
from gatework.training.reports import Reporter
from gatework.training.state import State, Stepper
from gatework.training.warm_start import inherit_fields

log = logging.getLogger(__name__)


class _Setup(NamedTuple):
    config: ConfigDict
    data: Data
    mesh: Mesh
    model: Model
    stepper: Stepper


def train(config: ConfigDict, workdir: workdirs.PathLike, *, task: Task | None = None) -> Metrics:
    """Trains to `config.train.steps`, or until its patience or its plateau schedule runs out.

    A run resumes from the workdir's newest sound checkpoint if there is one; else it starts from
    `init.from_workdir` if that is set; else from random parameters. For several hosts, call
    `jax.distributed.initialize` and then this on each.

    Returns:
        "step", "best_step", and the validation metrics of the last step; without a validation
        split, its training metrics.

    Raises:
        ValueError: for a mistake in the config or the data, before anything is written.
        FloatingPointError: if training diverges. The checkpoints made before stay as they are.
        SystemExit: after SIGTERM, once a checkpoint is saved.
    """
    hosts.check_launch()
    compilation.use_cache()
    path = workdirs.absolute(workdir)
    with hosts.together():
        workdirs.check_free(path)
        if Checkpoints(path).steps == [0]:
            raise ValueError(f"{path} holds an imported model. {workdirs.START_ANEW}{path}.")
        hosts.check_same({"--workdir": str(path), "A run there": workdirs.exists(path)})
    with contextlib.ExitStack() as stack:
        # A new workdir is made only once the run is known to be sound.
        guard = stack.enter_context(locking.locked(path)) if workdirs.exists(path) else None
        with hosts.together():
            saved = Checkpoints(path).steps
            setup = _set_up(copy.deepcopy(config), task, path, saved)
        start, state = _resumed(setup, path) if saved else (0, _fresh(setup))
        guard = guard or stack.enter_context(locking.locked(path, new=True))
        locking.check_shared(path)
        if start < setup.config.train.steps and not (start and _ended(setup, path, start, state)):
            _run(setup, path, guard, start, state)
        checkpoints = Checkpoints(path)
        last = checkpoints.find("latest")
        return {"step": last, "best_step": checkpoints.find("best"), **checkpoints.result(last)}


def _set_up(config: ConfigDict, task: Task | None, path: epath.Path, saved: list[int]) -> _Setup:
    """All that can be checked without writing anything."""
    task = task or tasks.find(config)
    previous = workdirs.read(path, task) if saved else None
    inherit_fields(config, task, previous)
    configs.check(config, task.rules)
    sources.pin_paths(config)
    # Each host may have its own copy of the data, since the fingerprint is compared below.
    fields = configs.flatten(config) | {"data.path": None, "data.tfds_dir": None}
    hosts.check_same(fields | {"The list of checkpoints": saved})
    mesh = meshes.for_training(config.mesh.expert)
    if previous:
        previous.check_same_config(config)
        if saved[-1] > config.train.steps:
            raise ValueError(
                f"train.steps is {config.train.steps}, but {path} is already at step {saved[-1]}; "
                "raise it, or use a new --workdir."
            )
    data = _open_data(task, config, previous)
    model = task.build_model(config, data.record.assets, mesh)
    stepper = Stepper(config, model, mesh)
    # The model may refuse its settings as it is traced. `jit` reuses the trace.
    stepper.trace(data.batch_shapes() if isinstance(data, tasks.Shareable) else data.train_batch(0))
    return _Setup(config, data, mesh, model, stepper)


def _open_data(task: Task, config: ConfigDict, previous: workdirs.Run | None) -> Data:
    if previous and isinstance(task, tasks.Resumable):
        data = task.reopen_data(config, previous.data)
    else:
        data = task.open_data(config, None)
    assets = {name: hashlib.sha256(file).hexdigest() for name, file in data.record.assets.items()}
    hosts.check_same({"The data's fingerprint": data.record.fingerprint, **assets})
    if previous:
        previous.check_same_data(config, data.record)
    if config.optimizer.schedule == "plateau" and "val" not in data.splits:
        raise ValueError(
            "optimizer.schedule is plateau, which needs a validation split; add one, or choose "
            "another schedule."
        )
    return data


def _fresh(setup: _Setup) -> State:
    given = setup.data.initial_params() if isinstance(setup.data, tasks.Pretrained) else {}
    return setup.stepper.initial_state(setup.config.init.from_workdir, given)


def _resumed(setup: _Setup, path: epath.Path) -> tuple[int, State]:
    """The newest checkpoint that is sound. Damaged ones are set aside only if there is one."""
    checkpoints, found, damaged = Checkpoints(path), None, {}
    for step in reversed(checkpoints.steps):
        try:
            checkpoints.score(step)  # Of older ones too, since it decides which is kept.
            if found is None:
                checkpoints.result(step)
                found = step, checkpoints.restore(step, setup.stepper.abstract)
        except DamagedError as error:
            damaged[step] = error
    if found is None:
        raise damaged[max(damaged)]
    for step, damage in damaged.items():
        log.warning(
            "The checkpoint of step %d is damaged (%s). It is kept as %s.",
            *(step, damage.cause, set_aside(path, step)),
        )
    return found


def _ended(setup: _Setup, path: epath.Path, step: int, state: State) -> bool:
    """Whether the run stopped early at `step`."""
    if "plateau" in state and plateau.is_spent(state["plateau"], setup.config.optimizer):
        return True
    checkpoints = Checkpoints(path)
    evaluated = checkpoints.result(step)["split"] == "val"
    return evaluated and out_of_patience(
        step, checkpoints.find("best"), setup.config.train.patience
    )


def _run(setup: _Setup, path: epath.Path, guard: locking.Guard, start: int, state: State) -> None:
    config = setup.config
    if start:
        log.info("Resuming from step %d.", start)
    log.info(
        "Training %s parameters on %d %s device(s).",
        f"{sum(leaf.size for leaf in jax.tree.leaves(state['params'])):,}",
        setup.mesh.size,
        targets.of_mesh(setup.mesh).kind,
    )
    with hosts.together():
        if hosts.is_leader():
            workdirs.write(workdirs.Run(path, config, setup.data.record))
    # The notice comes first, so that a second signal cannot cut the last save short.
    with (
        preemption.notice() as must_stop,
        Saver(path) as saver,
        Reporter(path, start, config.train.steps, guard) as reporter,
    ):
        loop = Loop(config, setup.model, setup.data, setup.mesh, setup.stepper, saver, reporter)
        loop.run(state, start, must_stop)
