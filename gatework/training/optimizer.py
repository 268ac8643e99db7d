"""Builds the optax optimizer and learning-rate schedule that a config describes."""

from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from gatework.task import Params


def build_schedule(options: ConfigDict, steps: int) -> optax.Schedule:
    """The learning rate at each step from 0: a linear warm-up, then the decay."""
    peak, warmup = options.learning_rate, int(options.warmup * steps)
    decays = {
        "cosine": optax.cosine_decay_schedule(peak, steps - warmup),
        "linear": optax.linear_schedule(peak, 0.0, steps - warmup),
        "constant": optax.constant_schedule(peak),
        "plateau": optax.constant_schedule(peak),  # See `plateau.py`.
    }
    # The rise starts above zero, so that the first step is not wasted.
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rise, decays[options.schedule]], [warmup])


def build_optimizer(options: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Clipping, then Adam or momentum, then decoupled weight decay."""
    clip = optax.clip_by_global_norm(options.clip_norm) if options.clip_norm else optax.identity()
    if options.name == "adamw":
        direction = optax.scale_by_adam(options.momentum, options.b2)
    else:
        direction = optax.trace(options.momentum, nesterov=options.name == "nesterov")
    decay = optax.add_decayed_weights(options.weight_decay, mask=_kernels)
    return optax.chain(clip, direction, decay, optax.scale_by_learning_rate(schedule))


def _kernels(params: Params) -> Any:
    # By name, since the biases of stacked experts and of attention heads are matrices too.
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)
