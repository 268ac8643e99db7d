"""Signals, damage, a full disk and rival runs, on the one-parameter task."""

import dataclasses
import json
import resource
import shutil
import signal
import threading

import jax
import pytest
from etils import epath
from helpers import assert_trees_identical, metric_rows, snapshot
from test_loop import Line, params, saved_steps, train

from gatework import locking
from gatework.checkpoints import Checkpoints, DamagedError, Saver
from gatework.training.reports import Reporter


@pytest.fixture
def at_step(monkeypatch):
    """Runs an action once, as the loop counts a step."""

    def install(step, action):
        advance, calls = Reporter.advance, iter(range(1, 10**6))

        def counting(self):
            advance(self)
            if next(calls) == step:
                action()

        monkeypatch.setattr(Reporter, "advance", counting)

    return install


def assert_ends_as_unbroken(broken, unbroken, **options):
    assert train(broken, **options) == train(unbroken, **options)
    assert metric_rows(broken) == metric_rows(unbroken)
    assert_trees_identical(params(broken), params(unbroken))


def test_sigterm_saves_and_leaves_no_trace_in_the_metrics(tmp_path, at_step):
    at_step(12, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "broken", train__log_every=5)
    assert saved_steps(tmp_path / "broken") == [10, 13]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_ends_as_unbroken(tmp_path / "broken", tmp_path / "unbroken", train__log_every=5)


def cut(file):
    file.write_bytes(file.read_bytes()[:5])


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: shutil.rmtree(step / "opt_state"),
        lambda step: cut(step / "params" / "manifest.ocdbt"),
        lambda step: cut(step / "metrics" / "metrics"),
        lambda step: cut(step / "_CHECKPOINT_METADATA"),
    ],
)
def test_a_damaged_newest_checkpoint_is_reported_kept_and_passed_over(tmp_path, caplog, damage):
    run = tmp_path / "broken"
    with pytest.raises(FloatingPointError):
        train(run, Line(nan_at=35))
    damage(run / "checkpoints" / "30")
    before = sorted(snapshot(run / "checkpoints" / "30").values())
    assert_ends_as_unbroken(run, tmp_path / "unbroken")
    (kept,) = (run / "damaged").iterdir()
    assert sorted(snapshot(kept).values()) == before
    assert "step 30 is damaged" in caplog.text and str(kept) in caplog.text


def test_without_a_sound_checkpoint_nothing_is_touched(tmp_path):
    train(tmp_path, train__steps=20)
    for step in ("10", "20"):
        cut(tmp_path / "checkpoints" / step / "params" / "manifest.ocdbt")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=r"Cannot read .*checkpoints/20"):
        train(tmp_path)
    assert snapshot(tmp_path) == before


def test_one_changed_bit_is_noticed(tmp_path):
    state = {"params": {"kernel": jax.random.normal(jax.random.key(0), (100, 100))}}
    with Saver(epath.Path(tmp_path)) as saver:
        saver.save(1, state, {}, None)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    largest = max(files, key=lambda file: file.stat().st_size)
    contents = bytearray(largest.read_bytes())
    contents[len(contents) // 2] ^= 1
    largest.write_bytes(contents)
    with pytest.raises(DamagedError, match="checksum of its params"):
        Checkpoints(epath.Path(tmp_path)).restore(1, state)


@dataclasses.dataclass
class Heavy(Line):
    """Its checkpoints are larger than its logs."""

    def init(self, key):
        return {**super().init(key), "ballast": jax.random.normal(key, (100_000,))}

    def partition_specs(self, params):
        return dict.fromkeys(params, jax.P())


def test_a_save_that_finds_no_room_ends_the_run_and_spares_the_others(tmp_path, at_step):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    options = {"train__steps": 5000, "train__eval_every": 5000, "train__checkpoint_every": 200}
    options |= {"train__log_every": 100}
    at_step(599, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1])))
    try:
        with pytest.raises(OSError, match=r"Cannot save a checkpoint.*are intact"):
            train(tmp_path, Heavy(), **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    steps = Checkpoints(epath.Path(tmp_path)).steps
    assert len(steps) >= 1 and steps[-1] < 600
    assert train(tmp_path, Heavy(), **options | {"train__steps": 600})["step"] == 600
    assert [row["step"] for row in metric_rows(tmp_path)] == list(range(100, 601, 100))


def test_a_second_run_is_refused_while_the_first_lasts(tmp_path, at_step):
    def rival():
        with pytest.raises(ValueError, match="Another run is writing"):
            train(tmp_path)
        tried.append(True)

    tried = []
    at_step(3, rival)
    assert train(tmp_path)["step"] == len(metric_rows(tmp_path)) == 50 and tried
    assert train(tmp_path, train__steps=51)["step"] == 51


def test_a_lease_refuses_a_live_rival_and_revokes_a_silent_one(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "is_remote", lambda path: True)
    monkeypatch.setattr(locking, "_RENEW_SECONDS", 0.02)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 20)
    (workdir := epath.Path(tmp_path)).joinpath("locks").mkdir()
    with locking.locked(workdir) as guard:
        with pytest.raises(ValueError, match="Another run is writing"), locking.locked(workdir):
            pass
        guard()

    monkeypatch.setattr(locking, "_RENEW_SECONDS", 1000)
    with locking.locked(workdir) as silent:
        monkeypatch.setattr(locking, "_LEASE_SECONDS", 0)
        with locking.locked(workdir) as guard:
            guard()
            with pytest.raises(ValueError, match="Another run took over"):
                silent()


def test_speed_is_logged_apart_and_the_profiler_traces_its_window(tmp_path):
    train(tmp_path, train__profile_steps=2, train__log_every=10)
    rows = [json.loads(line) for line in (tmp_path / "speed.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [10, 20, 30, 40, 50]
    for row in rows:
        assert row["examples_per_second"] == pytest.approx(64 * row["steps_per_second"])
        assert 0 < row["input_wait"] < 1
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    lines = (
        line for p in jax.profiler.ProfileData.from_file(str(trace)).planes for line in p.lines
    )
    assert sum(event.name == "train" for line in lines for event in line.events) == 2


def test_saving_often_leaves_no_threads_behind(tmp_path):
    train(tmp_path, train__steps=2)
    before = threading.active_count()
    train(tmp_path, train__steps=22, train__checkpoint_every=1)
    assert threading.active_count() < before + 10
