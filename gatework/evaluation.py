"""Exact evaluation, during training and after it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from gatework import hosts, trained
from gatework.data import sources
from gatework.prefetch import evaluation_batches
from gatework.task import Data, Listable, Metrics, Model, Params, Task
from gatework.workdir import PathLike


def evaluate(
    workdir: PathLike,
    split: str | None = None,
    *,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
) -> Metrics:
    """Metrics over every example of `split`: by default "test", or else "val".

    With "data.path" among the `overrides`, evaluates on that data. The other arguments are those
    of `load`.
    """
    with hosts.together():
        restored = trained.restore(workdir, checkpoint, overrides, task)
        data, split = open_split(restored, overrides, [split] if split else ["test", "val"])
        facts = {"The checkpoint": restored.step, "--split": split}
        hosts.check_same(facts | {"The data's fingerprint": data.record.fingerprint})
    metrics = evaluate_split(restored.model, restored.params, data, split, restored.mesh)
    return {"step": restored.step, "split": split, **metrics}


def open_split(
    restored: trained.Trained,
    overrides: Mapping[str, Any] | None,
    wanted: Sequence[str],
    *,
    new_data: bool = False,
) -> tuple[Data, str]:
    """The run's data, or that which `overrides` name; and the first `wanted` split that it has.

    With `new_data`, other data than the run's will do even if it has only a test split.
    """
    run = restored.run
    sources.pin_paths(run.config)
    data = restored.task.open_data(run.config, run.data)
    is_other = data.record.fingerprint != run.data.fingerprint
    if is_other and "data.path" not in (overrides or {}):
        raise ValueError(
            f"The data in {run.config.data.path} has changed since training, so what was held out "
            "is no longer known. To evaluate it as new data, name it with --config.data.path."
        )
    names = [sources.split_name(name) or name for name in wanted]
    if new_data and is_other and list(data.splits) == ["test"]:
        return data, "test"
    if not (found := [name for name in names if name in data.splits]):
        raise ValueError(
            f"{run.config.data.path} has no split {names[-1]!r}; "
            f"give --split as one of: {', '.join(data.splits)}."
        )
    return data, found[0]


def sample_inputs(data: Data, split: str, most: int) -> list[Any]:
    """Raw inputs from all over `split`, the same each time."""
    if not isinstance(data, Listable):
        raise ValueError("This workdir's task cannot list its inputs; see gatework.task.Listable.")
    inputs = data.inputs(split)
    return [inputs[i] for i in np.random.default_rng(0).permutation(len(inputs))[:most].tolist()]


def evaluate_split(model: Model, params: Params, data: Data, split: str, mesh: Mesh) -> Metrics:
    """The model's metrics on one split."""
    with contextlib.closing(evaluation_batches(data, split, mesh)) as batches:
        return model.evaluate(params, batches)
