"""The training state, and the jitted step that advances it."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from gatework import mesh as meshes
from gatework import plateau, workdir
from gatework.checkpoints import Checkpoints, by_name, name_of, shapes_by_name
from gatework.optimizer import build_optimizer, build_schedule
from gatework.task import Batch, Metrics, Model, Params

log = logging.getLogger(__name__)

State = dict[str, Any]  # "params", "opt_state" and, with that schedule, "plateau"


class Stepper:
    """Creates and advances the state of one model, always in its shards.

    Attributes:
        abstract: the shape, dtype and sharding of each array of the state.
        step: jitted `(state, batch, index) -> (state, metrics)`, which donates `state`.
    """

    def __init__(self, config: ConfigDict, model: Model, mesh: Mesh) -> None:
        self._model, self._seed = model, config.seed
        self._schedule = build_schedule(config.optimizer, config.train.steps)
        self._optimizer = build_optimizer(config.optimizer, self._schedule)
        everywhere = NamedSharding(mesh, P())
        params = meshes.abstract_params(model, mesh)
        opt_state = optax.tree.map_params(
            self._optimizer,
            lambda moment, param: meshes.placed(moment, param.sharding),
            jax.eval_shape(self._optimizer.init, params),
            params,
            transform_non_params=lambda count: meshes.placed(count, everywhere),
        )
        self._extras = {"plateau": plateau.START} if config.optimizer.schedule == "plateau" else {}
        extras = jax.tree.map(lambda value: meshes.placed(value, everywhere), self._extras)
        self.abstract = {"params": params, "opt_state": opt_state, **extras}
        self.step = jax.jit(
            self._step,
            out_shardings=(meshes.shardings(self.abstract), everywhere),
            donate_argnums=0,
        )

    def initial_state(self, from_workdir: str, given: Mapping[str, np.ndarray]) -> State:
        """The state before the first step; no device ever holds more of it than its own shard.

        Parameters come from `given`, by name; else from the run in `from_workdir`; else at random.
        """

        def initialise() -> State:
            params = self._model.init(self._keys()[0])
            return {"params": params, "opt_state": self._optimizer.init(params), **self._extras}

        state = jax.jit(initialise, out_shardings=meshes.shardings(self.abstract))()
        if from_workdir:
            state["params"] = _warm_start(state["params"], from_workdir, given)
        shardings = by_name(meshes.shardings(state["params"]))
        placed = {name: jax.device_put(array, shardings[name]) for name, array in given.items()}
        state["params"] = _replaced(state["params"], placed)
        return state

    def _keys(self) -> jax.Array:
        return jax.random.split(jax.random.key(np.uint32(self._seed)))

    def _step(self, state: State, batch: Batch, index: jax.Array) -> tuple[State, Metrics]:
        params, key = state["params"], jax.random.fold_in(self._keys()[1], index)
        loss_and_gradient = jax.value_and_grad(self._model.loss, has_aux=True)
        (loss, metrics), gradient = loss_and_gradient(params, batch, key, index)
        updates, opt_state = self._optimizer.update(gradient, state["opt_state"], params)
        factor = plateau.factor(state["plateau"]) if "plateau" in state else 1
        params = optax.apply_updates(params, optax.tree.scale(factor, updates))
        metrics = {
            "loss": loss,
            **metrics,
            "gradient_norm": optax.tree.norm(gradient),
            "learning_rate": factor * self._schedule(index),
        }
        return {**state, "params": params, "opt_state": opt_state}, metrics


@jax.jit
def all_finite(state: State) -> jax.Array:
    """Whether `state` is free of NaN and infinity."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


def _warm_start(fresh: Params, source: str, given: Collection[str]) -> Params:
    """`fresh`, with each parameter that the best checkpoint of `source` has by name and shape."""
    targets = by_name(fresh)
    everywhere = NamedSharding(next(iter(targets.values())).sharding.mesh, P())
    with Checkpoints(workdir.read(source).path) as checkpoints:
        step = checkpoints.find("best")
        saved = checkpoints.saved_params(step)
        shared = dict(shapes_by_name(saved).items() & shapes_by_name(fresh).items())
        if 2 * len(shared) < min(len(targets), len(by_name(saved))):
            raise ValueError(
                f"init.from_workdir is {source}, whose model has only {len(shared)} of this one's "
                f"{len(targets)} parameters; give both the same architecture."
            )

        def destination(path: tuple[Any, ...], leaf: Any) -> jax.ShapeDtypeStruct:
            name = name_of(path)
            return meshes.placed(leaf, targets[name].sharding if name in shared else everywhere)

        loaded = checkpoints.restore(step, {"params": jax.tree.map_with_path(destination, saved)})
    log.info("Starting from step %d of %s.", step, source)
    if unmatched := sorted(targets.keys() - shared.keys() - set(given)):
        log.warning("Not found there with the same shape, so new: %s.", ", ".join(unmatched))
    sources = by_name(loaded["params"])
    return _replaced(fresh, {name: sources[name] for name in shared})


def _replaced(params: Params, arrays: Mapping[str, jax.Array]) -> Params:
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(name_of(path), leaf), params)
