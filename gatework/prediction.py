"""Answers from a trained model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gatework import trained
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
        if isinstance(inputs, str | os.PathLike):
            inputs = [inputs]
        return list(self._model.predict(self.params, inputs, **dial))

    def predict_files(self, files: Sequence[str], **dial: Any) -> Iterator[Metrics]:
        """Streams the answers that `gatework predict` prints for these files or folders."""
        return self._model.predict(self.params, self._model.read_inputs(files), **dial)


def load(
    workdir: PathLike,
    *,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
) -> Predictor:
    """Opens a workdir of any family for prediction.

    Args:
        workdir: a folder written by `train`.
        checkpoint: "best", "latest" or a step.
        overrides: config values to change, by dotted key.
        task: the run's task, if it is not an installed entry point.
    """
    return Predictor(trained.restore(workdir, checkpoint, overrides, task))
