"""The training loop, on a task of a user's own that has nothing to do with images."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_identical, metric_rows, snapshot
from jax.sharding import PartitionSpec as P
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gatework
from gatework import config as configs
from gatework.task import DataRecord


@dataclasses.dataclass
class Line:
    """Fits y = 3x. It is its own task, data and model."""

    nan_at: int | None = None
    scores: list[float] | None = None
    splits: tuple[str, ...] = ("train", "val")
    traces: int = 0

    rules = {}  # noqa: RUF012
    record = DataRecord({"units.txt": b"metres"}, "line")

    def open_data(self, config, trained_on):
        return self

    def build_model(self, config, assets, mesh):
        assert assets == self.record.assets
        return self

    def train_batch(self, index):
        x = np.random.default_rng(index).standard_normal(8, np.float32)
        return x * np.nan if index + 1 == self.nan_at else x

    def eval_batches(self, split, devices):
        return [np.ones(devices, np.float32)]

    def init(self, key):
        return {"kernel": jax.random.normal(key)}

    def partition_specs(self, params):
        return {"kernel": P()}

    def loss(self, params, x, key, step):
        self.traces += 1
        noise = jax.random.normal(key)
        return jnp.mean(((params["kernel"] - 3) * x + 0.01 * noise) ** 2), {"noise": noise}

    def evaluate(self, params, batches):
        return {"loss": sum(float(jnp.mean(((params["kernel"] - 3) * x) ** 2)) for x in batches)}

    def score(self, metrics):
        return self.scores.pop(0) if self.scores else -metrics["loss"]

    def predict(self, params, inputs):
        return ({"y": float(params["kernel"]) * x} for x in inputs)


def train(workdir, task=None, **overrides):
    config = configs.defaults()
    base = {"data.path": "none:", "optimizer.learning_rate": 0.3, "train.steps": 50}
    every = {"train.log_every": 1, "train.eval_every": 10, "train.checkpoint_every": 10}
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    configs.override(config, base | every | changes)
    return gatework.train(config, workdir, task=task or Line())


def saved_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def params(workdir):
    return gatework.load(workdir, task=Line(), checkpoint="latest").params


def test_trains_with_one_trace_and_new_noise_at_each_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = train("relative", task := Line(), train__steps=100)
    assert (result["step"], result["split"], task.traces) == (100, "val", 1)
    assert gatework.load("relative", task=task).predict([2]) == [{"y": pytest.approx(6, abs=0.1)}]
    rows = metric_rows(tmp_path / "relative")
    assert [row["step"] for row in rows] == list(range(1, 101))
    assert len({row["noise"] for row in rows}) == 100

    board = EventAccumulator(str(tmp_path / "relative" / "tensorboard")).Reload()
    got = {event.step: event.value for event in board.Scalars("val_loss")}
    assert got == pytest.approx({row["step"]: row["val_loss"] for row in rows[9::10]})


def test_keeps_the_best_and_the_newest_two_across_a_resume(tmp_path):
    task = Line(scores=[1, 5, 2, 3, 4, 0, 4.5])
    assert train(tmp_path, task, train__checkpoint_every=25)["best_step"] == 20
    assert saved_steps(tmp_path) == [20, 25, 50]
    assert train(tmp_path, task, train__steps=70)["best_step"] == 20
    assert saved_steps(tmp_path) == [20, 60, 70]
    assert gatework.evaluate(tmp_path, task=task)["step"] == 20


def test_a_finished_run_repeats_its_result_and_writes_nothing(tmp_path):
    result, before = train(tmp_path), snapshot(tmp_path)
    assert train(tmp_path) == result
    assert snapshot(tmp_path) == before


def test_without_validation_the_newest_is_best(tmp_path):
    result = train(tmp_path, Line(splits=("train",)))
    assert (result["split"], result["best_step"], saved_steps(tmp_path)) == ("train", 50, [40, 50])


def test_nan_stops_the_run_and_spares_its_checkpoints(tmp_path):
    with pytest.raises(FloatingPointError, match=r"at step 27: the loss is nan.*step 20 is intact"):
        train(tmp_path / "broken", Line(nan_at=27))
    assert saved_steps(tmp_path / "broken") == [10, 20]
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 27, "lo')

    assert train(tmp_path / "broken", task := Line()) == train(tmp_path / "unbroken")
    assert task.traces == 1
    assert metric_rows(tmp_path / "broken") == metric_rows(tmp_path / "unbroken")
    assert_trees_identical(params(tmp_path / "broken"), params(tmp_path / "unbroken"))
    board = EventAccumulator(str(tmp_path / "broken" / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, 51))


@pytest.mark.parametrize(
    ("rate", "symptom"), [(1e30, "the validation loss is inf"), (3e38, "is not finite")]
)
def test_an_update_that_overflows_is_not_saved(tmp_path, rate, symptom):
    sgd = {"optimizer__name": "sgd", "optimizer__schedule": "constant"}
    train(tmp_path, train__steps=2, **sgd)
    with pytest.raises(FloatingPointError, match=symptom):
        train(tmp_path, train__steps=3, optimizer__learning_rate=rate, **sgd)
    assert saved_steps(tmp_path) == [2]


def test_a_run_without_a_checkpoint_may_start_over(tmp_path):
    with pytest.raises(FloatingPointError, match="Nothing was saved"):
        train(tmp_path, Line(nan_at=5))
    with pytest.raises(ValueError, match="no checkpoint yet"):
        params(tmp_path)
    assert train(tmp_path, seed=1)["step"] == len(metric_rows(tmp_path)) == 50


def test_anothers_files_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("precious")
    with pytest.raises(ValueError, match="not a gatework workdir"):
        train(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        train(tmp_path / "metrics.jsonl")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_a_damaged_or_newer_workdir_is_named(tmp_path):
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "50" / "params" / "d")
    with pytest.raises(ValueError, match=r"Cannot read .*checkpoints/50"):
        params(tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(ValueError, match="has format 99"):
        params(tmp_path)
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        train(tmp_path)


def test_stops_early_and_stays_stopped_until_patience_is_raised(tmp_path):
    task = Line(scores=[1, 5, 2, 3, 6, 0, 0, 0, 0])
    options = {"train__steps": 200, "train__checkpoint_every": 100}
    result = train(tmp_path, task, train__patience=20, **options)
    assert (result["step"], result["best_step"], result["split"]) == (40, 20, "val")
    assert metric_rows(tmp_path)[-1]["step"] == 40

    before = snapshot(tmp_path)
    assert train(tmp_path, task, train__patience=20, **options) == result
    assert snapshot(tmp_path) == before
    result = train(tmp_path, task, train__patience=30, **options)
    assert (result["step"], result["best_step"]) == (80, 50)


def test_an_interrupted_run_stops_early_at_the_same_step(tmp_path):
    options = {"train__patience": 30, "train__checkpoint_every": 5}
    with pytest.raises(FloatingPointError):
        train(tmp_path, Line(nan_at=28, scores=[5, 1]), **options)
    result = train(tmp_path, Line(scores=[2, 3]), **options)
    assert (result["step"], result["best_step"]) == (40, 10)


@dataclasses.dataclass
class Stalling(Line):
    """Its validation loss follows a script."""

    losses: tuple[float, ...] = (5, 4, 3, 3, 1, 0.5, 0.4, 0.3, 0.2)

    def evaluate(self, params, batches):
        loss, *self.losses = self.losses
        return {"loss": loss}


PLATEAU = {
    "optimizer__schedule": "plateau",
    "optimizer__warmup": 0.0,
    "train__steps": 500,
    "train__checkpoint_every": 5,
}


def test_a_plateau_lowers_the_rate_at_each_evaluation_and_ends_the_run(tmp_path):
    result = train(tmp_path, Stalling(), **PLATEAU)
    rates = [row["learning_rate"] for row in metric_rows(tmp_path)]
    assert rates == pytest.approx([0.3] * 40 + [0.03] * 10 + [3e-3] * 10 + [3e-4] * 10)
    before = snapshot(tmp_path)
    assert train(tmp_path, Stalling(), **PLATEAU) == result
    assert snapshot(tmp_path) == before
    assert train(tmp_path, Stalling(), optimizer__min_learning_rate=1e-5, **PLATEAU)["step"] == 80
    with pytest.raises(ValueError, match="needs a validation split"):
        train(tmp_path / "other", Line(splits=("train",)), **PLATEAU)


@pytest.mark.parametrize("stop", [35, 55])
def test_a_plateau_survives_a_resume(tmp_path, stop):
    """The first part ends between two evaluations, with an extra one that looks like a stall."""
    train(tmp_path / "whole", Stalling(), **PLATEAU)
    losses, broken = Stalling.losses, tmp_path / "broken"
    train(broken, Stalling(losses=(*losses[: stop // 10], 9)), **PLATEAU | {"train__steps": stop})
    assert train(broken, Stalling(losses=losses[stop // 10 :]), **PLATEAU)["step"] == 70
    assert_trees_identical(params(broken), params(tmp_path / "whole"))


def test_nesterov_with_a_changing_rate_is_fairseqs_rule(tmp_path):
    class Bowl(Stalling):
        def init(self, key):
            return {"kernel": jnp.float32(0)}

        def loss(self, params, x, key, step):
            return (params["kernel"] - 3) ** 2, {}

    options = {"optimizer__momentum": 0.99, "optimizer__clip_norm": 0.1}
    train(tmp_path, Bowl(), optimizer__name="nesterov", **options, **PLATEAU)
    weight, buffer, last_rate = 0.0, 0.0, 0.3
    for rate in (row["learning_rate"] for row in metric_rows(tmp_path)):
        gradient, carried = np.clip(2 * (weight - 3), -0.1, 0.1), 0.99 * rate / last_rate * buffer
        weight += 0.99 * carried - 1.99 * rate * gradient
        buffer, last_rate = carried - rate * gradient, rate
    assert params(tmp_path)["kernel"] == pytest.approx(weight, rel=1e-4)
