"""Starts a run from the parameters of another: `init.from_workdir`."""

import logging
from collections.abc import Collection
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from gatework import mesh as meshes
from gatework import workdir
from gatework.checkpoints import Checkpoints
from gatework.task import Adaptable, Inheriting, Model, Params, Task
from gatework.trees import by_name, name_of, replaced, shapes_by_name

log = logging.getLogger(__name__)


def inherit_fields(config: ConfigDict, task: Task, previous: workdir.Run | None) -> None:
    """Fills in the fields that `config` leaves to its source; or to the run that it resumes."""
    if not isinstance(task, Inheriting):
        return
    if previous:  # Its source may be gone by now.
        config.init.from_workdir = config.init.from_workdir or ""
        task.inherit(config, previous.config)
    elif source := config.get("init.from_workdir"):
        if (earlier := workdir.read(source, task)).config.task != config.task:
            raise ValueError(
                f"init.from_workdir is {source}, which holds a {earlier.config.task} model; name "
                f"a {config.task} one."
            )
        task.inherit(config, earlier.config)


def warm_start(
    fresh: Params, model: Model, task: str, source: str, given: Collection[str]
) -> Params:
    """`fresh`, with each parameter that the best checkpoint of `source` has by name and shape.

    An `Adaptable` model first fits the parameters of a run of the same `task` to itself. Those
    named in `given` come from elsewhere, so their absence is no news.
    """
    earlier, targets = workdir.read(source), by_name(fresh)
    everywhere = NamedSharding(next(iter(targets.values())).sharding.mesh, P())

    def usable(saved: Params) -> dict[str, Any]:
        if isinstance(model, Adaptable) and earlier.config.task == task:
            saved = model.adapt(saved, earlier.data.assets)
        shared = dict(shapes_by_name(saved).items() & shapes_by_name(targets).items())
        return {name: leaf for name, leaf in by_name(saved).items() if name in shared}

    def destination(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        fits = (name := name_of(path)) in targets and targets[name].shape == tuple(leaf.shape)
        return meshes.placed(leaf, targets[name].sharding if fits else everywhere)

    checkpoints = Checkpoints(earlier.path)
    step = checkpoints.find("best")
    saved = jax.tree.map_with_path(destination, checkpoints.saved_params(step))
    shared = jax.eval_shape(usable, saved).keys()
    if 2 * len(shared) < min(len(targets), len(by_name(saved))):
        raise ValueError(
            f"init.from_workdir is {source}, whose model has only {len(shared)} of this one's "
            f"{len(targets)} parameters; give both the same architecture."
        )
    loaded = checkpoints.restore(step, {"params": saved})["params"]
    log.info("Starting from step %d of %s.", step, source)
    if unmatched := sorted(targets.keys() - shared - set(given)):
        log.warning("Not found there with the same shape, so new: %s.", ", ".join(unmatched))
    merge = jax.jit(lambda a, b: replaced(a, usable(b)), out_shardings=meshes.shardings(fresh))
    return merge(fresh, loaded)
