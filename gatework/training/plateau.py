"""The plateau schedule of Gehring et al. 2017, section 4.2.

Once the validation loss stops falling, the learning rate drops tenfold at every evaluation. Its
state is an item of each checkpoint, so that a resumed run goes on as an unbroken one would.
"""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

log = logging.getLogger(__name__)

Plateau = dict[str, Any]

# Finite, since a state that is not counts as diverged.
START = {"best_loss": np.finfo(np.float32).max, "drops": np.int32(0)}
_LEAST_GAIN = 1e-4  # As a share of the best loss.


def factor(plateau: Plateau) -> jax.Array:
    """What the learning rate is multiplied by."""
    return jnp.float32(0.1) ** plateau["drops"]


def after(plateau: Plateau, loss: float) -> Plateau:
    """The state after an evaluation, on the same devices."""
    best, drops = float(plateau["best_loss"]), int(plateau["drops"])
    stalled = drops > 0 or loss > best - _LEAST_GAIN * abs(best)
    values = {"best_loss": np.float32(min(best, loss)), "drops": np.int32(drops + stalled)}
    return {name: jax.device_put(value, plateau[name].sharding) for name, value in values.items()}


def is_spent(plateau: Plateau, options: ConfigDict) -> bool:
    """Whether the rate has dropped below the minimum in a config's optimizer section."""
    drops = int(plateau["drops"])
    rate = options.learning_rate / 10**drops
    if not drops or rate >= options.min_learning_rate:
        return False
    log.info("Stopping: the learning rate fell to %g, under optimizer.min_learning_rate.", rate)
    return True
