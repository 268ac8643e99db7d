"""The training loss of the text classifier. Axes: B texts, C classes."""

import dataclasses
from collections.abc import Callable, Sequence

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
        adversarial: the size of `worst_nudge`.
        gamma: the weight of the paper's skim loss; None aims for `skim_rate` instead.
        skim_rate: the share of tokens to skim.
        rate_weight: of the squared distance from that share.
        anneal_steps: until the temperature reaches its floor.
    """

    class_counts: Sequence[int]
    balance: float
    adversarial: float
    gamma: float | Sequence[float] | None
    skim_rate: float
    rate_weight: float
    anneal_steps: float

    def __call__(self, logits: jax.Array, trace: Trace, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss, and scalars to log."""
        loss = self._cross_entropy(logits, batch)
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

    def worst_nudge(
        self, logits_for: Callable[[jax.Array], jax.Array], zeros: jax.Array, batch: Batch
    ) -> jax.Array:
        """`[B, T, E]` the small change of each text's embeddings that raises its loss most.

        Training on that keeps a model from leaning on a few words (Miyato et al. 2017).
        """
        logits, pull_back = jax.vjp(logits_for, zeros)
        (slope,) = pull_back(jax.grad(self._cross_entropy)(logits, batch))
        # A text is nudged only as far as it has been learned. At full size from the start, the
        # nudge can outweigh the words, and the model then settles for one answer to everything.
        right = jax.nn.softmax(logits)[jnp.arange(len(logits)), batch.labels]
        chance = 1 / logits.shape[1]
        size = self.adversarial * jnp.maximum(right - chance, 0) / (1 - chance)
        scale = size / jnp.maximum(jnp.sqrt((slope**2).sum((1, 2))), 1e-15)
        return jax.lax.stop_gradient(scale[:, None, None] * slope)

    def _cross_entropy(self, logits: jax.Array, batch: Batch) -> jax.Array:
        # Logit adjustment (Menon et al. 2021): with the classes' frequencies supplied here, the
        # model need not learn them, and predicts without them.
        prior = self.balance * jnp.log(jnp.maximum(jnp.array([self.class_counts]), 1))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits + prior, batch.labels)
        return losses.mean(where=batch.mask)
