"""Question answering around a `Reader`: the loss, evaluation and prediction.

Axes: B rows, T passage words, W words of an answer, L small cells.
"""

import dataclasses
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple
from xml.etree.ElementTree import Element

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gatework import hosts
from gatework.data import records
from gatework.mesh import row_by_row
from gatework.task import Metrics, Params
from skim.fields import threshold_in
from skim.objective import Steering, weighed_by_rows
from skim.qa import files, pictures, scores
from skim.qa.batches import Batch, Exam, collate, groups
from skim.qa.encoding import Encoder, Example, characters
from skim.readers import Reader, Reading, flops
from skim.readers.attention import MASKED
from skim.trace import share_skimmed

_SORTED_TOGETHER = 16_384  # Inputs, of a stream of any length.


class Found(NamedTuple):
    """What a reader makes of a batch.

    Attributes:
        words: `[B, 2]` the first and the last of each answer.
        score: `[B]` its log-probability.
        loss: `[B]` minus that of the batch's own answer.
        taken: for each LSTM, `[B, 1 + L]` the words that each of its cells took.
        skimmed: for each LSTM, `[B, T]` whether a small cell took the word.
    """

    words: Any
    score: Any
    loss: Any
    taken: dict[str, Any]
    skimmed: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Answerer:
    """The `gatework.task.Model` of question answering.

    Attributes:
        encoding: of files.
        first_skim: the step from which training skims.
        threshold: the default of the dial.
        batch_size: questions per batch in prediction.
    """

    network: Reader
    mesh: Mesh
    encoder: Encoder
    encoding: str
    steering: Steering
    first_skim: int
    threshold: float
    max_answer_words: int
    batch_size: int

    reads_stdin: ClassVar[bool] = True
    most_explained: ClassVar[int] = 20

    def init(self, key: jax.Array) -> Params:
        return self.network.init(key, *collate([], 1, 1)[:2], train=True)["params"]

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        # At a threshold of 1 the small cells have no share, so they and the gates stay fresh.
        is_skimming = step >= self.first_skim
        reading: Any = self.network.apply(
            {"params": params},
            batch.passage,
            batch.question,
            train=True,
            threshold=jnp.where(is_skimming, 0.5, 1.0),
            temperature=self.steering.temperature(jnp.maximum(step - self.first_skim, 0)),
            rngs=dict(zip(("skim", "dropout"), jax.random.split(key), strict=True)),
        )
        loss, metrics = _losses(reading, batch).mean(where=batch.mask), {}
        if self.network.small_features:
            widths = [flops.input_features(params, name) for name in reading.traces]
            costs = [width + self.network.features for width in widths]
            metrics = self.steering(list(reading.traces.values()), costs)
            metrics["skim_loss"] *= is_skimming
            loss += metrics["skim_loss"]
        return weighed_by_rows(loss, batch.mask), metrics

    def evaluate(self, params: Params, batches: Iterable[Exam]) -> Metrics:
        settings, marks, results = (params, float(self.threshold)), [], []
        for exam in batches:
            exam, found = hosts.to_host((exam, self._find(settings, exam.batch)))
            for row in range(count := exam.batch.mask.sum()):
                context, *accepted = json.loads(exam.texts[row].tobytes())
                start, end = characters(exam.spans[row], found.words[row])
                marks.append(scores.against(context[start:end], accepted))
            rows = found._replace(skimmed={}), exam.batch.question.lengths
            results.append(jax.tree.map(lambda array, count=count: array[:count], rows))
        found, asked = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
        work = flops.count(self.network, params, found.taken, asked)
        em, f1 = np.mean(marks, 0).tolist()
        return {
            "loss": float(found.loss.mean(dtype=np.float64)),
            "f1": f1,
            "em": em,
            "examples": len(marks),
            "skim_rate": float(share_skimmed(np.sum(list(found.taken.values()), (0, 1)))),
            "skim_rates": {name: float(share_skimmed(t.sum(0))) for name, t in found.taken.items()},
            "flops": work.used / len(marks),
            "flop_reduction": work.reduction,
        }

    def score(self, metrics: Metrics) -> float:
        # A skimming reader's best checkpoint must not be one from before it learned to skim.
        is_early = bool(self.network.small_features) and not metrics["skim_rate"]
        return metrics["f1"] - 1e-7 * metrics["loss"] - 200 * is_early

    def read_inputs(self, paths: Sequence[str]) -> Iterator[records.Record]:
        return files.read_inputs(paths, self.encoding)

    def predict(self, params: Params, inputs: Iterable[Any], **dial: Any) -> Iterator[Metrics]:
        threshold, numbered = threshold_in(dial, self.threshold), enumerate(inputs, 1)
        while items := list(itertools.islice(numbered, _SORTED_TOGETHER)):
            examples = self._encoded(items)
            results = self._results(params, threshold, examples)
            for (_, item), example, found in zip(items, examples, results, strict=True):
                name = records.cell(item, "id")
                yield ({"id": name} if name else {}) | _answer(example, found)

    def explain(self, params: Params, inputs: Sequence[Any], **dial: Any) -> Iterator[Element]:
        examples = self._encoded(enumerate(inputs, 1))
        results = self._results(params, threshold_in(dial, self.threshold), examples)
        yield pictures.legend()
        for example, found in zip(examples, results, strict=True):
            yield pictures.answered(example, _answer(example, found), found.skimmed)

    def _encoded(self, numbered: Iterable[tuple[int, Any]]) -> list[Example]:
        return [self.encoder(files.asked(item, f"number {number}")) for number, item in numbered]

    def _results(self, params: Params, threshold: float, examples: list[Example]) -> list[Found]:
        """A row for each example."""
        # No result is read until all batches are queued, so that making them overlaps the work.
        queued = [
            (
                indices,
                self._find((params, threshold), collate([examples[i] for i in indices], *size)),
            )
            for indices, *size in groups(examples, self.batch_size, self.mesh.size)
        ]
        rows = {
            index: jax.tree.map(operator.itemgetter(row), found)
            for indices, found in hosts.to_host(queued)
            for row, index in enumerate(indices.tolist())
        }
        return [rows[index] for index in range(len(examples))]

    @property
    def _find(self) -> Any:
        return row_by_row(_find, self.mesh, self.network, self.max_answer_words)


def _find(network: Reader, longest: int, settings: tuple[Params, jax.Array], batch: Batch) -> Found:
    params, threshold = settings
    reading: Any = network.apply({"params": params}, *batch[:2], threshold=threshold)
    words, score = best_spans(reading.start, reading.end, longest)
    taken = {name: trace.tokens for name, trace in reading.traces.items()}
    skimmed = {name: trace.skimmed for name, trace in reading.traces.items()}
    return Found(words, score, _losses(reading, batch), taken, skimmed)


def _answer(example: Example, found: Found) -> Metrics:
    rate = share_skimmed(np.sum(list(found.taken.values()), 0))
    return example.described(found.words, found.score, float(rate))


def best_spans(start: jax.Array, end: jax.Array, longest: int) -> tuple[jax.Array, jax.Array]:
    """`[B, 2]` the words for which `start [B, T]` and `end [B, T]` add up highest; and that sum."""
    steps, longest = start.shape[1], min(longest, start.shape[1])
    end = jnp.pad(end, ((0, 0), (0, longest)), constant_values=MASKED)
    totals = start[..., None] + end[:, np.arange(steps)[:, None] + np.arange(longest)]  # [B, T, W]
    first, extra = jnp.divmod(jax.lax.collapse(totals, 1).argmax(1), longest)
    return jnp.stack([first, first + extra], 1), totals.max((1, 2))


def _losses(reading: Reading, batch: Batch) -> jax.Array:
    rows = jnp.arange(len(batch.answers))
    return -reading.start[rows, batch.answers[:, 0]] - reading.end[rows, batch.answers[:, 1]]
