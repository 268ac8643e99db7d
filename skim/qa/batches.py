"""Batches of questions. Axes: B rows, T passage words, N bytes."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from gatework.data import sources
from gatework.data.buckets import Buckets
from gatework.task import DataRecord
from skim.data.batches import Batching, by_length
from skim.qa.encoding import CUES, MAX_QUESTION_WORDS, Encoder, Example, Text, arrays
from skim.qa.questions import Splits
from skim.readers import Words
from skim.symbols import SPELLING_BYTES

log = logging.getLogger("gatework.skim")

# A batch has room for a question this many times shorter than a passage, so one width sets a shape.
_RATIO = 4
_WIDTHS = np.array([128, 192, *2 ** np.arange(8, 17)])  # Of inference. Each is compiled once.
_MAX_BATCH_WORDS = 2**15  # On a device.


class Batch(NamedTuple):
    """`answers [B, 2]` holds first and last words, and `mask [B]` is False for padding rows."""

    passage: Words
    question: Words
    answers: np.ndarray
    mask: np.ndarray


class Exam(NamedTuple):
    """A batch, and what it takes to mark its answers.

    Attributes:
        spans: `[B, T, 2]` the characters of each word.
        texts: `[B, N]` JSON of the passage and then the accepted answers, padded with spaces.
    """

    batch: Batch
    spans: np.ndarray
    texts: np.ndarray


def collate(examples: Sequence[Example], rows: int, width: int) -> Batch:
    """Pads `examples` to `rows`, and their passages to `width`."""
    pairs = [(example.passage, example.question) for example in examples]
    question_width = min(-(-width // _RATIO), MAX_QUESTION_WORDS)
    return Batch(
        _words(pairs, rows, width),
        _words([pair[::-1] for pair in pairs], rows, question_width),
        _padded([np.array(example.answer) for example in examples], (rows, 2), np.int32),
        np.arange(rows) < len(examples),
    )


def groups(
    examples: Sequence[Example], most_rows: int, devices: int
) -> list[tuple[np.ndarray, int, int]]:
    """The indices, rows and width of each batch for inference."""
    sizes = _sizes(examples)
    widths = _WIDTHS[np.searchsorted(_WIDTHS, sizes)]
    return by_length(sizes, widths, most_rows, devices, _MAX_BATCH_WORDS * devices)


def _sizes(examples: Sequence[Example]) -> np.ndarray:
    return np.array([max(len(e.passage.words), _RATIO * len(e.question.words)) for e in examples])


def _words(pairs: Sequence[tuple[Text, Text]], rows: int, width: int) -> Words:
    """The first text of each pair, with the cues that the second gives."""
    texts = [arrays(*pair) for pair in pairs]
    return Words(
        _padded([text["tokens"] for text in texts], (rows, width), np.int32),
        _padded([text["spelling"] for text in texts], (rows, width, SPELLING_BYTES), np.uint8),
        _padded([text["cues"] for text in texts], (rows, width, CUES), np.float32),
        np.array([text["lengths"] for text in texts] + [0] * (rows - len(texts)), np.int32),
    )


def _padded(arrays: Sequence[np.ndarray], shape: tuple[int, ...], dtype: type) -> np.ndarray:
    padded: np.ndarray = np.zeros(shape, dtype)
    for row, array in zip(padded, arrays, strict=False):
        row[: len(array)] = array
    return padded


@dataclasses.dataclass
class QuestionBatches(Batching):
    """The `gatework.task.Data` of question answering, which is also `Pretrained`."""

    questions: Splits
    encoder: Encoder
    record: DataRecord
    initial_params: Callable[[], Mapping[str, np.ndarray]]

    def __post_init__(self) -> None:
        self.splits: Collection[str] = tuple(self.questions)
        self.examples = functools.cache(lambda name: list(map(self.encoder, self.questions[name])))

    def train_batch(self, index: int) -> Batch:
        examples, buckets = self._training
        indices, width = buckets.batch(index)
        return collate([examples[i] for i in indices], self.batch_size, width)

    def eval_batches(self, split: str, devices: int) -> Any:
        def exam(group: tuple[np.ndarray, int, int]) -> Exam:
            indices, rows, width = group
            chosen = [examples[i] for i in indices]
            texts = [
                json.dumps([e.source.context, *(answer.text for answer in e.source.answers)])
                for e in chosen
            ]
            longest = max(map(len, texts))
            encoded = [np.frombuffer(text.ljust(longest).encode(), np.uint8) for text in texts]
            return Exam(
                collate(chosen, rows, width),
                _padded([e.passage.spans for e in chosen], (rows, width, 2), np.int32),
                _padded(encoded, (rows, longest), np.uint8),
            )

        examples = self.examples(split)
        return grain.MapDataset.source(groups(examples, self.eval_batch_size, devices)).map(exam)

    def inputs(self, split: str) -> list[dict[str, Any]]:
        return [question._asdict() for question in self.questions[split]]

    @functools.cached_property
    def _training(self) -> tuple[list[Example], Buckets]:
        whole = self.examples("train")
        if long := [e.source.id for e in whole if len(e.passage.words) > self.max_train_tokens]:
            log.warning(
                "Training reads only %d words (data.max_train_tokens) around the answer of %d "
                "question(s): %s. Evaluation and prediction read every word.",
                *(self.max_train_tokens, len(long), sources.first_few(long)),
            )
        examples = [self._around_answer(example, number) for number, example in enumerate(whole)]
        return examples, Buckets(_sizes(examples), self.buckets, self.batch_size, self.seed)

    def _around_answer(self, example: Example, number: int) -> Example:
        (first, last), width = example.answer, self.max_train_tokens
        if (spare := len(example.passage.words) - width) <= 0:
            return example
        # Anywhere in the window, or else its place would give the answer away.
        last = min(last, first + width - 1)
        rng = np.random.default_rng([self.seed, number])
        start = int(rng.integers(max(last + 1 - width, 0), min(first, spare) + 1))
        passage = example.passage.cut(start, start + width)
        return example._replace(passage=passage, answer=(first - start, last - start))
