"""Answers from a trained model."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gatework import trained
from gatework.data.records import find_column
from gatework.pages import Page
from gatework.task import Encoded, Encoder, Metrics, Task
from gatework.workdir import PathLike


class Predictor:
    """A workdir's model, ready for raw inputs.

    Attributes:
        config: the run's config.
        step: the step of the checkpoint in use.
        params: its parameters.
        model: the task's model; see `gatework.task.Model`.
    """

    def __init__(self, restored: trained.Trained) -> None:
        self.config, self.step, self.params = restored.run.config, restored.step, restored.params
        self.model = restored.model

    def predict(self, inputs: Iterable[Any], **dial: Any) -> list[Metrics]:
        """One answer for each input, in order. `dial` trades quality for time, for this call."""
        return list(self.model.predict(self.params, _several(inputs), **dial))

    def explain(self, inputs: Iterable[Any], **dial: Any) -> Page:
        """Where the compute for `inputs` goes: a page that a notebook displays, with its `html`."""
        from gatework.explaining import page_of  # Prediction does without the input pipeline.

        return page_of(self.model, self.params, list(_several(inputs)), dial)

    def features(self, inputs: Iterable[Any], **dial: Any) -> np.ndarray:
        """`[N, D]` what the head sees of each input."""
        return self._encode(inputs, dial).features

    def logits(self, inputs: Iterable[Any], **dial: Any) -> np.ndarray:
        """`[N, classes]` for each input, in the order of the workdir's classes."""
        return self._encode(inputs, dial).logits

    def _encode(self, inputs: Iterable[Any], dial: Mapping[str, Any]) -> Encoded:
        if not isinstance(self.model, Encoder):
            raise ValueError(f"A {self.config.task} model gives no features or logits.")
        return self.model.encode(self.params, _several(inputs), **dial)

    def predict_files(self, files: Sequence[str], **dial: Any) -> Iterator[Metrics]:
        """Streams the answers that `gatework predict` prints for these files or folders."""
        inputs = self.model.read_inputs(files)
        if not files and sys.stdin.isatty():  # Someone is typing, and waits for each answer.
            return (answer for item in inputs for answer in self.predict([item], **dial))
        return self.model.predict(self.params, inputs, **dial)

    def tabulate_files(self, files: Sequence[str], **dial: Any) -> Iterator[Metrics]:
        """As `predict_files`, but an input that is a record keeps its own columns.

        An answer's field that the record has too is renamed, with "predicted_" before it.
        """
        inputs, records = itertools.tee(self.model.read_inputs(files))
        for answer, record in zip(
            self.model.predict(self.params, inputs, **dial), records, strict=True
        ):
            row = dict(record) if isinstance(record, Mapping) else {}
            for name, value in answer.items():
                while find_column(row, name) is not None:
                    name = f"predicted_{name}"
                row[name] = value
            yield row


def _several(inputs: Any) -> Iterable[Any]:
    return [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs


def load(
    workdir: PathLike,
    *,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
) -> Predictor:
    """Opens a workdir of any family for prediction.

    Args:
        workdir: a folder written by `train` or `import_model`.
        checkpoint: "best", "latest" or a step.
        overrides: config values to change, by dotted key.
        task: the run's task, if it is not an installed entry point.
    """
    return Predictor(trained.restore(workdir, checkpoint, overrides, task))
