"""Answers from a trained model."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gatework import trained
from gatework.records import find_column
from gatework.task import Metrics, Task
from gatework.workdir import PathLike


class Predictor:
    """A workdir's model, ready for raw inputs.

    Attributes:
        config: the run's config.
        step: the step of the checkpoint in use.
        params: its parameters.
    """

    def __init__(self, restored: trained.Trained) -> None:
        self.config, self.step, self.params = restored.run.config, restored.step, restored.params
        self._model = restored.model

    def predict(self, inputs: Iterable[Any], **dial: Any) -> list[Metrics]:
        """One answer for each input, in order. `dial` trades quality for time, for this call."""
        if isinstance(inputs, str | os.PathLike | Mapping):
            inputs = [inputs]
        return list(self._model.predict(self.params, inputs, **dial))

    def predict_files(self, files: Sequence[str], **dial: Any) -> Iterator[Metrics]:
        """Streams the answers that `gatework predict` prints for these files or folders."""
        inputs = self._model.read_inputs(files)
        if not files and sys.stdin.isatty():  # Someone is typing, and waits for each answer.
            return (answer for item in inputs for answer in self.predict([item], **dial))
        return self._model.predict(self.params, inputs, **dial)

    def tabulate_files(self, files: Sequence[str], **dial: Any) -> Iterator[Metrics]:
        """As `predict_files`, but an input that is a record keeps its own columns.

        An answer's field that the record has too is renamed, with "predicted_" before it.
        """
        inputs, records = itertools.tee(self._model.read_inputs(files))
        for answer, record in zip(
            self._model.predict(self.params, inputs, **dial), records, strict=True
        ):
            row = dict(record) if isinstance(record, Mapping) else {}
            for name, value in answer.items():
                while find_column(row, name) is not None:
                    name = f"predicted_{name}"
                row[name] = value
            yield row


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
