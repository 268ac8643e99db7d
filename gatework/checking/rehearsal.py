"""Takes a small model through a run's whole life, and compares it with float32 on the CPU."""

import json
import statistics
from typing import Any, NamedTuple

import jax
from etils import epath
from jax.sharding import Mesh

from gatework import hosts, trained
from gatework import mesh as meshes
from gatework.checking import agreement
from gatework.checking.steps import ADAM, Step, config_with
from gatework.checkpoints import Checkpoints
from gatework.evaluation import evaluate_split
from gatework.task import Batch, Metrics, Model, Params, Task, Trial
from gatework.training.start import train
from gatework.workdir import METRICS

_STEPS = 20  # Before the resume, and again after it.
_SCHEDULE = {
    **ADAM,
    "train.log_every": 1,
    "train.eval_every": _STEPS,
    "train.steps": 2 * _STEPS,
}


class Rehearsal(NamedTuple):
    """The `report` on a task, and one `batch` of its data."""

    report: Metrics
    batch: Batch


def rehearse(task: Task, trial: Trial, workdir: epath.Path) -> Rehearsal:
    """Trains, saves, resumes, evaluates and predicts, with the defaults and on all devices."""
    sharding = {"mesh.shard_params": jax.device_count() > 1}
    config = config_with(trial.config, trial.small, _SCHEDULE, sharding)
    halfway = config_with(trial.config, trial.small, _SCHEDULE, sharding, {"train.steps": _STEPS})
    train(halfway, workdir, task=task)
    train(config, workdir, task=task)
    restored = trained.restore(workdir, "latest", None, task)
    data = task.open_data(config, restored.run.data)
    assets = restored.run.data.assets
    params = hosts.to_host(restored.params)

    batch = data.train_batch(0)
    cpu = meshes.for_training(1, [_reference_device()])
    plain = config_with(trial.config, trial.small, _SCHEDULE, trial.reference)
    reference = Step(task, plain, assets, cpu, batch)
    outcome = Step(task, config, assets, restored.mesh, batch).outcome(params)
    gradients = agreement.of_steps(outcome, reference.outcome(params))

    # As `gatework predict` does, each host answers by itself.
    here = meshes.for_inference(config.mesh.expert, jax.local_devices())
    local_model = task.build_model(config, assets, here)
    local_params = _on(here, local_model, params)
    reference_params = _on(cpu, reference.model, params)
    losses = (
        evaluate_split(restored.model, restored.params, data, "val", restored.mesh)["loss"],
        evaluate_split(reference.model, reference_params, data, "val", cpu)["loss"],
    )
    answers = (
        list(local_model.predict(local_params, trial.inputs)),
        list(reference.model.predict(reference_params, trial.inputs)),
    )
    inference = agreement.of_inference(losses, answers, outcome.is_rounded)
    report = {"training": _training(workdir), "gradients": gradients, "inference": inference}
    return Rehearsal(report, batch)


def _training(workdir: epath.Path) -> Metrics:
    """Whether the loss fell, and both halves of the run left their checkpoint."""
    rows = [json.loads(line) for line in (workdir / METRICS).read_bytes().splitlines()]
    first = rows[0]["loss"]
    last = statistics.fmean(row["loss"] for row in rows[-5:])
    steps = Checkpoints(workdir).steps
    is_whole = steps == [_STEPS, 2 * _STEPS] and len(rows) == 2 * _STEPS
    return {"ok": is_whole and last < 0.8 * first, "first_loss": first, "last_loss": last}


def _reference_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def _on(mesh: Mesh, model: Model, params: Params) -> Params:
    return jax.device_put(params, meshes.shardings(meshes.abstract_params(model, mesh)))
