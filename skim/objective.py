"""The training loss of the text classifier. Axes: B texts, C classes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from gatework.task import Metrics
from skim.data.batches import Batch
from skim.trace import Trace


@dataclasses.dataclass(frozen=True)
class Objective:
    """Cross-entropy, and a loss that makes the gate skim.

    Attributes:
        class_counts: `[C]` training examples.
        balance: 1 trains as if all classes were equally common, and 0 as they are.
        gamma: the weight of the paper's skim loss; None aims for `skim_rate` instead.
        skim_rate: the share of tokens to skim.
        rate_weight: of the squared distance from that share.
        anneal_steps: until the temperature reaches its floor.
    """

    class_counts: Sequence[int]
    balance: float
    gamma: float | Sequence[float] | None
    skim_rate: float
    rate_weight: float
    anneal_steps: float

    def __call__(self, logits: jax.Array, trace: Trace, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss, and scalars to log."""
        # Logit adjustment (Menon et al. 2021): with the classes' frequencies supplied here, the
        # model need not learn them, and predicts without them.
        prior = self.balance * jnp.log(jnp.maximum(jnp.array([self.class_counts]), 1))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits + prior, batch.labels)
        loss = losses.mean(where=batch.mask)
        metrics = {"accuracy": (logits.argmax(-1) == batch.labels).mean(where=batch.mask)}
        if trace.log_probs.shape[-1] > 1:
            if self.gamma is None:
                skim_loss = self.rate_weight * trace.rate_loss(self.skim_rate)
            else:
                skim_loss = trace.skim_loss(jnp.asarray(self.gamma))
            loss += skim_loss
            metrics |= {"skim_loss": skim_loss, "skim_rate": trace.likely_skim_rate}
        # A bucket's last batch may be nearly empty. Its texts must weigh no more than others.
        share = batch.mask.mean()
        return share * loss + jax.lax.stop_gradient((1 - share) * loss), metrics
