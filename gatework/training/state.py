"""The training state, and the jitted step that advances it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from gatework import compilation, jaxprs, targets
from gatework import mesh as meshes
from gatework.task import Batch, Counted, Divisible, Metrics, Model, Params
from gatework.training import plateau
from gatework.training.freezing import frozen_names
from gatework.training.optimizer import build_optimizer, build_schedule
from gatework.training.warm_start import warm_start
from gatework.trees import by_name, replaced

State = dict[str, Any]  # "params", "opt_state" and, with that schedule, "plateau"


class Stepper:
    """Creates and advances the state of one model, always in its shards.

    Attributes:
        mesh: the devices.
        can_accumulate: whether the model lets a batch be taken in parts.
        whole_params: the shape, dtype and sharding of each parameter, as the model takes it.
        abstract: the shape, dtype and sharding of each array of the state.
    """

    def __init__(self, config: ConfigDict, model: Model, mesh: Mesh) -> None:
        self._model, self.mesh, self._seed, self._task = model, mesh, config.seed, config.task
        self._parts = config.train.accumulate
        self._schedule = build_schedule(config.optimizer, config.train.steps)
        self._optimizer = build_optimizer(config.optimizer, self._schedule)
        everywhere = NamedSharding(mesh, P())
        self.can_accumulate = isinstance(model, Divisible)
        self._is_spread = config.mesh.shard_params
        params = self.whole_params = meshes.abstract_params(model, mesh)
        if self._is_spread:
            params = jax.tree.map(meshes.spread, params)
        self._frozen = frozen_names(params, config.train.frozen)
        opt_state = optax.tree.map_params(
            self._optimizer,
            lambda moment, param: meshes.placed(moment, param.sharding),
            jax.eval_shape(self._optimizer.init, self.trainable(params)),
            self.trainable(params),
            transform_non_params=lambda count: meshes.placed(count, everywhere),
        )
        self._extras = {"plateau": plateau.START} if config.optimizer.schedule == "plateau" else {}
        extras = jax.tree.map(lambda value: meshes.placed(value, everywhere), self._extras)
        self.abstract = {"params": params, "opt_state": opt_state, **extras}

        # As one program: with a collective for each array under way, simulated devices deadlock.
        self._gathered = jax.jit(functools.partial(_resharded, like=self.whole_params))
        # Each half is traced once, whether it runs as a program of its own or within the whole.
        self._halves = jax.jit(self._gradient_of), jax.jit(self._updated)
        of_state = meshes.shardings(self.abstract), everywhere
        of_gradient = meshes.shardings(self.trainable(params)), everywhere
        self._whole_step = jax.jit(
            functools.partial(_in_turn, *self._halves), out_shardings=of_state, donate_argnums=0
        )
        self._programs = (
            compilation.jit(self._halves[0], mesh, out_shardings=of_gradient),
            compilation.jit(self._halves[1], mesh, out_shardings=of_state, donate_argnums=0),
        )

    def step(self, state: State, batch: Batch, index: np.int32) -> tuple[State, Metrics]:
        """The next state, to which `state` is donated; and the metrics.

        A CPU spends almost half of a compilation on the optimizer, so there that is a program of
        its own, which batches of every shape share.
        """
        if targets.of_mesh(self.mesh).platform == "cpu":
            return _in_turn(*self._programs, state, batch, index)
        return self._whole_step(state, batch, index)

    def initial_state(self, from_workdir: str, given: Mapping[str, np.ndarray]) -> State:
        """The state before the first step; no device ever holds more of it than its own shard.

        Parameters come from `given`, by name; else from the run in `from_workdir`; else at random.
        """

        def initialise() -> State:
            params = self._model.init(self._keys()[0])
            opt_state = self._optimizer.init(self.trainable(params))
            return {"params": params, "opt_state": opt_state, **self._extras}

        of_state = meshes.shardings(self.abstract)
        state = compilation.jit(initialise, self.mesh, out_shardings=of_state)()
        if from_workdir:
            state["params"] = warm_start(
                state["params"], self._model, self._task, from_workdir, given
            )
        shardings = by_name(meshes.shardings(state["params"]))
        placed = {name: jax.device_put(array, shardings[name]) for name, array in given.items()}
        state["params"] = replaced(state["params"], placed)
        return state

    def trace(self, batch: Batch) -> Any:
        """The step traced as one program, for a batch with the shapes of this one."""
        return self._whole_step.trace(self.abstract, self._abstract_batch(batch), np.int32(0))

    def trace_gradient(self, batch: Batch) -> Any:
        """The same step, without the update of the parameters."""
        params = self.abstract["params"]
        return self._halves[0].trace(params, self._abstract_batch(batch), np.int32(0))

    def _abstract_batch(self, batch: Batch) -> Batch:
        if (rows := len(jax.tree.leaves(batch)[0])) % self.mesh.size:
            raise ValueError(
                f"A batch of {rows} cannot be split over {self.mesh.size} devices; make "
                f"train.batch_size a multiple of {self.mesh.size}."
            )
        return jax.tree.map(lambda x: meshes.placed(x, meshes.batch_sharding(self.mesh)), batch)

    def flops(self, batch: Batch) -> float:
        """Of one step on such a batch, over all devices."""
        if isinstance(self._model, Counted):
            return self._model.training_flops(batch)
        return jaxprs.matmul_flops(self.trace(batch).jaxpr.jaxpr)

    def whole(self, params: Params) -> Params:
        """The parameters of a state, as the model takes them."""
        return self._gathered(params) if self._is_spread else params

    def _keys(self) -> jax.Array:
        return jax.random.split(jax.random.key(np.uint32(self._seed)))

    def trainable(self, params: Params) -> Params:
        """With None for the frozen ones, which so get neither a gradient nor optimizer state."""
        return replaced(params, dict.fromkeys(self._frozen))

    def _mean_gradient(
        self, params: Params, batch: Batch, key: jax.Array, index: jax.Array
    ) -> tuple[tuple[jax.Array, Metrics], Params]:
        """The loss and metrics of `batch`, and the gradient of the trainable parameters."""

        def loss(trainable: Params, batch: Batch, key: jax.Array) -> tuple[jax.Array, Metrics]:
            return self._model.loss(replaced(params, by_name(trainable)), batch, key, index)

        of = functools.partial(jax.value_and_grad(loss, has_aux=True), self.trainable(params))
        if isinstance(self._model, Divisible):
            self._model.check_parts(len(jax.tree.leaves(batch)[0]), self._parts)
        elif self._parts > 1:
            raise ValueError(
                f"train.accumulate is {self._parts}, but the batches of this task cannot be taken "
                "in parts; use 1, and a smaller train.batch_size."
            )
        if self._parts == 1:
            return of(batch, key)

        # Each part is a run of consecutive rows, so its noise is the same on any mesh.
        parts = jax.tree.map(lambda rows: rows.reshape(self._parts, -1, *rows.shape[1:]), batch)
        parts = lax.with_sharding_constraint(parts, NamedSharding(self.mesh, P(None, meshes.AXES)))
        shapes = jax.eval_shape(of, jax.tree.map(lambda rows: rows[0], parts), key)
        mean, _ = lax.scan(
            lambda total, part: (optax.tree.add_scale(total, 1 / self._parts, of(*part)), None),
            optax.tree.zeros_like(shapes),
            (parts, jax.random.split(key, self._parts)),
        )
        return mean

    def _gradient_of(
        self, params: Params, batch: Batch, index: jax.Array
    ) -> tuple[Params, Metrics]:
        key = jax.random.fold_in(self._keys()[1], index)
        (loss, metrics), gradient = self._mean_gradient(self.whole(params), batch, key, index)
        if self._is_spread:
            gradient = _resharded(gradient, self.trainable(self.abstract["params"]))
        return gradient, {"loss": loss, **metrics}

    def _updated(self, state: State, gradient: Params, index: jax.Array) -> tuple[State, Metrics]:
        params, trainable = state["params"], self.trainable(state["params"])
        updates, opt_state = self._optimizer.update(gradient, state["opt_state"], trainable)
        factor = plateau.factor(state["plateau"]) if "plateau" in state else 1
        trainable = optax.apply_updates(trainable, optax.tree.scale(factor, updates))
        params = replaced(params, by_name(trainable))
        metrics = {
            "gradient_norm": optax.tree.norm(gradient),
            "learning_rate": factor * self._schedule(index),
        }
        return {**state, "params": params, "opt_state": opt_state}, metrics


def _in_turn(
    gradient_of: Any, updated: Any, state: State, batch: Batch, index: Any
) -> tuple[State, Metrics]:
    gradient, metrics = gradient_of(state["params"], batch, index)
    state, of_update = updated(state, gradient, index)
    return state, metrics | of_update


def _resharded(params: Params, like: Params) -> Params:
    return lax.with_sharding_constraint(params, meshes.shardings(like))


@jax.jit
def all_finite(state: State) -> jax.Array:
    """Whether `state` is free of NaN and infinity."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
