"""Text classification around `TextClassifier`: the loss, evaluation and prediction.

Axes: B texts, T tokens, C classes, L small cells.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from xml.etree.ElementTree import Element

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gatework import classification, hosts, pages
from gatework.data import records
from gatework.mesh import batch_sharding, row_by_row
from gatework.task import Metrics, Params
from skim import pictures
from skim.data.batches import PIECE, Batch, sorted_batches
from skim.data.files import read_inputs
from skim.data.source import Columns
from skim.data.tokens import Vocabulary
from skim.fields import threshold_in
from skim.network import Memory, TextClassifier
from skim.objective import Objective
from skim.trace import share_skimmed

# Texts are read in pieces of this width or of `PIECE`, so that any length runs on a compiled shape.
_SHORT_PIECE = 32
# With more tokens on a device, a call's buffers would be mapped afresh each time, and not reused.
_PIECE_TOKENS = 8192
_SORTED_TOGETHER = 8192  # Inputs, of a stream of any length.


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The `gatework.task.Model` of text classification.

    Attributes:
        classes: the name of each logit.
        columns: where a record has its text.
        threshold: the default of the dial.
        metric: the one that ranks checkpoints.
        batch_size: texts per batch in prediction.
    """

    network: TextClassifier
    mesh: Mesh
    vocabulary: Vocabulary
    classes: Sequence[str]
    columns: Columns
    objective: Objective
    threshold: float
    metric: str
    batch_size: int

    reads_stdin: ClassVar[bool] = True
    most_explained: ClassVar[int] = 100

    def init(self, key: jax.Array) -> Params:
        tokens = jnp.zeros((1, 1), jnp.int32)
        return self.network.init(key, tokens, tokens[0], train=True)["params"]

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        def run(nudge: jax.Array | None) -> Any:
            return self.network.apply(
                {"params": params},
                batch.tokens,
                batch.lengths,
                train=True,
                nudge=nudge,
                temperature=self.objective.steering.temperature(step),
                rngs=dict(zip(("skim", "dropout"), jax.random.split(key), strict=True)),
            )

        nudge = None
        if self.objective.adversarial:
            zeros = jnp.zeros((*batch.tokens.shape, self.network.embedding_features))
            nudge = self.objective.worst_nudge(lambda nudge: run(nudge)[0], zeros, batch)
        logits, trace = run(nudge)
        return self._objective(logits, trace, batch)

    def evaluate(self, params: Params, batches: Iterable[Batch]) -> Metrics:
        results = [
            (batch.labels, batch.mask, *self._read(params, batch, self.threshold))
            for batch in map(hosts.to_host, batches)
        ]
        labels, mask, log_probs, tokens = map(np.concatenate, zip(*results, strict=True))
        labels, log_probs, tokens = labels[mask], log_probs[mask], tokens[mask]
        flops = self.network.flops(tokens)
        return {
            "loss": -float(log_probs[np.arange(len(labels)), labels].mean(dtype=np.float64)),
            "skim_rate": float(share_skimmed(tokens.sum(0))),
            "flops": flops.used / len(labels),
            "flop_reduction": flops.reduction,
            **classification.metrics(labels, log_probs.argmax(-1), self.classes),
        }

    def score(self, metrics: Metrics) -> float:
        # The loss breaks ties, or else a run whose metric stands still would never stop early.
        return metrics[self.metric] - 1e-7 * metrics["loss"]

    def read_inputs(self, files: Sequence[str]) -> Iterator[records.Record]:
        return read_inputs(files, self.columns)

    def predict(self, params: Params, inputs: Iterable[Any], **dial: Any) -> Iterator[Metrics]:
        threshold = self._threshold_in(dial)
        encoded = (self.vocabulary.encode(self._text(item)) for item in inputs)
        while texts := list(itertools.islice(encoded, _SORTED_TOGETHER)):
            labels, answers = np.zeros(len(texts), np.int32), {}
            for indices, batch in sorted_batches(texts, labels, self.batch_size, self.mesh.size):
                log_probs, tokens = self._read(params, batch, threshold)
                rows = indices, log_probs.argmax(-1), log_probs.max(-1), share_skimmed(tokens)
                for index, label, log_prob, rate in zip(*(r.tolist() for r in rows), strict=False):
                    answers[index] = {
                        "label": self.classes[label],
                        "probability": math.exp(log_prob),
                        "skim_rate": rate,
                    }
            yield from (answers[index] for index in range(len(texts)))

    def explain(self, params: Params, inputs: Sequence[Any], **dial: Any) -> Iterator[Element]:
        texts = list(map(self._text, inputs))
        were_read: dict[int, np.ndarray] = {}
        encoded, labels = list(map(self.vocabulary.encode, texts)), np.zeros(len(texts), np.int32)
        for indices, batch in sorted_batches(encoded, labels, self.batch_size, self.mesh.size):
            rows = self._were_read(params, batch, self._threshold_in(dial))
            were_read |= dict(zip(indices.tolist(), rows, strict=False))
        yield pages.legend([("Read", pictures.READ), ("Skimmed", pictures.SKIMMED)])
        for index, answer in enumerate(self.predict(params, texts, **dial)):
            yield pictures.classified(texts[index], answer, were_read[index][: len(encoded[index])])

    def _objective(self, logits: jax.Array, trace: Any, batch: Batch) -> tuple[jax.Array, Metrics]:
        return self.objective(logits, trace, batch)

    def _threshold_in(self, dial: Mapping[str, Any]) -> float:
        return threshold_in(dial, self.threshold)

    def _text(self, item: Any) -> str:
        if isinstance(item, str):
            return item
        if not isinstance(item, Mapping):
            raise ValueError(f"Cannot classify {item!r:.60}; give a text, or a record as a dict.")
        if item and all(records.find_column(item, name) is None for name in self.columns.texts):
            raise ValueError(
                f"A record has no column {self.columns.texts[0]!r}; its columns are: {list(item)}."
            )
        return self.columns.text_of(item)

    def _read(
        self, params: Params, batch: Batch, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities `[B, C]`, and how many tokens `[B, 1 + L]` each cell took."""
        log_probs, counts, _ = zip(*self._pieces(params, batch, threshold), strict=True)
        return hosts.to_host(log_probs[-1]), functools.reduce(np.add, hosts.to_host(counts))

    def _were_read(self, params: Params, batch: Batch, threshold: float) -> np.ndarray:
        """`[B, T]`."""
        *_, skimmed = zip(*self._pieces(params, batch, threshold), strict=True)
        return ~np.concatenate(hosts.to_host(skimmed), 1)

    def _pieces(self, params: Params, batch: Batch, threshold: float) -> Iterator[list[jax.Array]]:
        rows, longest = len(batch.tokens), max(batch.lengths.max(), 1)
        is_wide = longest > _SHORT_PIECE and rows * PIECE <= _PIECE_TOKENS * self.mesh.size
        piece, memory = PIECE if is_wide else _SHORT_PIECE, self._blank(rows)
        for start in range(0, longest, piece):
            tokens, left = batch.tokens[:, start : start + piece], batch.lengths - start
            memory, *results = self._read_piece((params, threshold), (memory, tokens, left))
            yield results

    @functools.cached_property
    def _blank(self) -> Any:
        sharding = batch_sharding(self.mesh)
        return functools.cache(
            lambda rows: jax.device_put(self.network.blank(np.zeros(rows, np.int32)), sharding)
        )

    @functools.cached_property
    def _read_piece(self) -> Any:
        return row_by_row(_read_piece, self.mesh, self.network)


def _read_piece(
    network: TextClassifier, settings: tuple[Params, Any], rows: tuple[Memory, Any, Any]
) -> tuple[Memory, jax.Array, jax.Array, jax.Array]:
    """The memory after a piece, the log-probabilities so far, each cell's tokens, and the skims."""
    (params, threshold), (memory, tokens, left) = settings, rows
    network, lengths = network.bind({"params": params}), jnp.clip(left, 0, tokens.shape[1])
    memory, trace = network.read(memory, tokens, lengths, threshold=threshold)
    return memory, jax.nn.log_softmax(network.classify(memory)), trace.tokens, trace.skimmed
