"""Brings a workdir's model back, on whatever devices are here."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh

from gatework import compilation
from gatework import config as configs
from gatework import mesh as meshes
from gatework import task as tasks
from gatework import workdir as workdirs
from gatework.checkpoints import Checkpoints
from gatework.task import Model, Params, Task

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    """A model with the parameters of one checkpoint."""

    run: workdirs.Run
    task: Task
    mesh: Mesh
    model: Model
    params: Params
    step: int


def restore(
    workdir: workdirs.PathLike,
    checkpoint: str | int,
    overrides: Mapping[str, Any] | None,
    task: Task | None,
    *,
    saved_dial: bool = True,
) -> Trained:
    """Loads a checkpoint's parameters; see `gatework.load` for the arguments."""
    run = workdirs.read(workdir, task)
    compilation.use_cache()
    if saved_dial and (dial := workdirs.read_dial(run.path)):
        log.info("Using the dial in %s: %s.", workdirs.DIAL, dial)
        configs.override(run.config, dial)
    configs.override(run.config, overrides or {})
    task = tasks.resolve(run.config, task)
    mesh = meshes.for_inference(run.config.mesh.expert)
    model = task.build_model(run.config, run.data.assets, mesh)
    abstract = {"params": meshes.abstract_params(model, mesh)}
    checkpoints = Checkpoints(run.path)
    step = checkpoints.find(checkpoint)
    params = checkpoints.restore(step, abstract)["params"]
    log.info("Using the checkpoint of step %d.", step)
    return Trained(run, task, mesh, model, params, step)
