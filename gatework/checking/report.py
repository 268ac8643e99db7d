"""Runs the rehearsal and the race of each task, and sums them up."""

import contextlib
import functools
import logging
import pathlib
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from gatework import compilation, failures, hosts, storage, targets
from gatework import task as tasks
from gatework import workdir as workdirs
from gatework.checking import race
from gatework.checking.rehearsal import rehearse
from gatework.task import Metrics

log = logging.getLogger(__name__)

# No timing starts later than this, so that the whole check stays within five minutes.
_LAST_START_SECONDS = 240
_CLEARLY_FASTER = 1.1  # A smaller gain may be noise.


def check(workdir: workdirs.PathLike | None = None, only: Sequence[str] = ()) -> Metrics:
    """Tries this machine's devices. For several hosts, call `jax.distributed.initialize` first.

    Args:
        workdir: where to save and resume, in a folder of its own that is deleted afterwards. None
            means a temporary folder, which several hosts could not share.
        only: the names of the tasks to try; by default all that can be tried.

    Returns:
        The report that `docs/hardware.md` explains. Its "ok" says whether all went well.
    """
    start = time.monotonic()
    hosts.check_launch()
    compilation.use_cache()
    chosen = _checkable_tasks(only)
    target = targets.of_device(jax.local_devices()[0])
    peak = race.peak_flops(target)
    reports: dict[str, Metrics] = {name: {} for name in chosen}
    races: dict[str, race.Race] = {}

    def rehearse_task(name: str, data: pathlib.Path, runs: epath.Path) -> Metrics:
        trial = chosen[name].trial(data, jax.device_count(), target)
        rehearsal = rehearse(chosen[name], trial, runs / name)
        races[name] = race.Race(chosen[name], trial, rehearsal.batch, peak["flops"])
        return rehearsal.report

    with tempfile.TemporaryDirectory() as data, _own_folder(workdir, data) as runs:
        for name in chosen:
            log.info("Rehearsing %s.", name)
            reports[name] = _tried(functools.partial(rehearse_task, name, pathlib.Path(data), runs))

    not_timed = _time_all(races, reports, start + _LAST_START_SECONDS)
    found = hosts.gather(list(_failed(reports, "")))
    failed = list(dict.fromkeys(part for of_host in found for part in of_host))
    return {
        "ok": not failed,
        "failed": failed,
        "faster_than_default": list(_faster_settings(reports)),
        "not_timed": not_timed,
        "seconds": round(time.monotonic() - start),
        "peak_per_device": peak,
        "environment": workdirs.environment(),
        "tasks": reports,
    }


def _time_all(
    races: dict[str, race.Race], reports: dict[str, Metrics], deadline: float
) -> list[str]:
    """Adds each race's timings to its task's report. Returns the settings that were left out."""
    not_timed = []
    # The task with the most choices has the most to tell, so it is the last to be left out.
    for name in sorted(races, key=lambda name: -len(races[name].settings)):
        timings = reports[name]["timings"] = {}
        for setting, measure in races.pop(name).entries():
            is_late = hosts.gather(time.monotonic() > deadline)[0]
            if is_late or "error" in timings.get(race.DEFAULT, {}):
                not_timed.append(f"{name}: {setting}")
            else:
                log.info("Timing %s: %s.", name, setting)
                timings[setting] = _tried(measure)
    return not_timed


def _checkable_tasks(only: Sequence[str]) -> dict[str, Any]:
    loaded = {point.name: point.load() for point in tasks.installed()}
    known = {name: task for name, task in loaded.items() if isinstance(task, tasks.Checkable)}
    if unknown := [name for name in only if name not in known]:
        raise ValueError(f"There is no task {unknown[0]!r} to check; use {', '.join(known)}.")
    return {name: known[name] for name in only or sorted(known)}


@contextlib.contextmanager
def _own_folder(workdir: workdirs.PathLike | None, temporary: str) -> Iterator[epath.Path]:
    """Makes a folder in `workdir` that no one else uses, and deletes it at the end."""
    if workdir is None and jax.process_count() > 1:
        raise hosts.SharedError(
            "Several hosts need a --workdir that they all see, on a shared disk or in gs://."
        )
    name = hosts.gather(f"check-{uuid.uuid4().hex[:8]}")[0]
    folder = workdirs.absolute(workdir or temporary) / name
    with hosts.together():
        workdirs.check_free(folder)
        if hosts.is_leader():  # A folder that cannot be written is no fault of the devices.
            storage.make_folder(folder)
            storage.replace_file(folder / "README", b"`gatework check` made this. Delete it.\n")
    try:
        yield folder
        hosts.gather(None)  # Waits for the hosts that are still reading.
    finally:
        if hosts.is_leader():
            folder.rmtree()


def _tried(part: Callable[[], Metrics]) -> Metrics:
    """The result of `part`, or else its error, so that one failure does not hide the others."""
    try:
        return part()
    except Exception as error:
        is_on_all_hosts = isinstance(error, hosts.SharedError | FloatingPointError)
        if jax.process_count() > 1 and not is_on_all_hosts:  # The others would wait for this one.
            raise
        log.exception("This part of the check failed.")
        message = failures.message_for(error) or f"{type(error).__name__}: {error}"
        return {"ok": False, "error": message[:1000]}


def _failed(node: Metrics, path: str) -> Iterator[str]:
    """Yields the path of each part of the report whose "ok" is false."""
    if not node.get("ok", True):
        yield path.lstrip("/")
    for name, child in node.items():
        if isinstance(child, dict):
            yield from _failed(child, f"{path}/{name}")


def _faster_settings(reports: dict[str, Metrics]) -> Iterator[Metrics]:
    for name, report in reports.items():
        timings = report.get("timings", {})
        seconds = {setting: row["step_seconds"] for setting, row in timings.items() if row["ok"]}
        for setting in seconds:
            gain = seconds[race.DEFAULT] / seconds[setting]
            if gain >= _CLEARLY_FASTER:
                yield {"task": name, "setting": setting, "times_as_fast": round(gain, 2)}
