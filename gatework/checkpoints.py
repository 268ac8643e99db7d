"""Saves and restores training state. Orbax's v1 API is still moving, so only this file uses it."""

import contextlib
import functools
import json
import textwrap
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from gatework import failures, hosts, storage
from gatework.task import Metrics, Params
from gatework.trees import misfit
from gatework.workdir import CHECKPOINTS, DAMAGED

_NEWEST_KEPT = 2
# Orbax finishes a checkpoint on a disk by renaming it, and in an object store by adding this file.
_COMMITTED = "commit_success.txt"
_SCORE = "metrics/metrics"


class DamagedError(hosts.SharedError):
    """A checkpoint cannot be read, or is not what was saved."""

    def __init__(self, path: epath.Path, cause: str) -> None:
        super().__init__(
            f"Cannot read {path}, which may be damaged ({cause}). Move it away to use another."
        )
        self.cause = cause


class Checkpoints:
    """Reads the checkpoints of a workdir, each apart, so that a damaged one spoils no other.

    It changes nothing, and so may watch a run in progress.

    Attributes:
        steps: those that are saved, oldest first. Imported weights are step 0.
    """

    def __init__(self, workdir: epath.Path) -> None:
        self._directory = directory = workdir / CHECKPOINTS
        folders = storage.children(directory) if directory.exists() else []
        self._metadata = functools.cache(ocp.checkpointables_metadata)  # It opens every array.
        self.steps = sorted(
            int(folder.name)
            for folder in folders
            if folder.name.isdecimal()
            and (not storage.is_remote(folder) or (folder / _COMMITTED).exists())
        )

    def find(self, which: str | int) -> int:
        """The step of the "best" or "latest" checkpoint, or of the one with this number."""
        if not self.steps:
            raise ValueError(
                f"{self._directory.parent} has no checkpoint yet; let it train longer."
            )
        if which == "best":
            return _best({step: self.score(step) for step in self.steps})
        if which == "latest":
            return self.steps[-1]
        if str(which) not in map(str, self.steps):
            raise ValueError(f"There is no checkpoint {which!r}; use best, latest or {self.steps}.")
        return int(which)

    def score(self, step: int) -> float | None:
        """The validation score of a step, if it was evaluated."""
        with self._reading(step) as path:
            file = path / _SCORE
            return float(json.loads(file.read_bytes())["score"]) if file.exists() else None

    def result(self, step: int) -> Metrics:
        """The `result` that was saved with a step."""
        with self._reading(step) as path:
            return self._metadata(path).custom_metadata["result"]

    def restore(self, step: int, abstract: dict[str, Any]) -> dict[str, Any]:
        """Loads the items of `abstract` straight into its shardings, and checks their sums."""
        if "params" in abstract and (wrong := misfit(self.saved_params(step), abstract["params"])):
            raise ValueError(
                f"The config's model does not fit the checkpoint in {self._directory}: {wrong}."
            )
        with self._reading(step) as path:
            saved = self._metadata(path).custom_metadata.get("checksums", {})
            state = ocp.load_checkpointables(path, abstract)
        found = _checksums(state)
        with self._reading(step):
            if changed := [item for item in found if saved.get(item, found[item]) != found[item]]:
                raise OSError(f"the checksum of its {changed[0]} differs")
        return state

    def saved_params(self, step: int) -> Params:
        """The shape and dtype of each saved parameter."""
        with self._reading(step) as path:
            params = self._metadata(path).metadata["params"]
            if not jax.tree.leaves(params):
                raise FileNotFoundError("its arrays are missing")
            return params

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[epath.Path]:
        """Raises `DamagedError` on every host, if any of them cannot read its part."""
        # Orbax would have the hosts that can read theirs wait for the one that cannot.
        alone = ocp.Context()
        here = ocp.multihost.process_index()  # On a TPU pod, `jax.process_index()` is another.
        alone.multiprocessing.primary_host = here
        alone.multiprocessing.active_processes = {here}
        path, failure = self._directory / str(step), None
        try:
            with alone:
                yield path
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            if failures.message_for(error):  # The machine is at fault, and not the checkpoint.
                raise
            failure = error
        if causes := [cause for cause in hosts.gather(failure and _brief(failure)) if cause]:
            raise DamagedError(path, causes[0]) from failure


class Saver:
    """Writes checkpoints in the background, and keeps the best and the newest two. Use `with`."""

    def __init__(self, workdir: epath.Path) -> None:
        self._directory = workdir / CHECKPOINTS
        keep = ocp.training.preservation_policies
        best = keep.BestN(
            get_metric_fn=lambda metrics: metrics["score"],
            n=1,
            keep_checkpoints_without_metrics=False,
        )
        self._orbax = ocp.training.Checkpointer(
            self._directory,
            preservation_policy=keep.AnyPreservationPolicy([keep.LatestN(_NEWEST_KEPT), best]),
            cleanup_tmp_directories=True,
        )
        self._saving: Any = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._finish()
        finally:
            with self._writing():
                self._orbax.close()

    @property
    def scores(self) -> dict[int, float | None]:
        """By step, the one that is being saved included."""
        return {c.step: c.metrics["score"] if c.metrics else None for c in self._orbax.checkpoints}

    @property
    def best(self) -> int:
        """The step of the best checkpoint."""
        return _best(self.scores)

    def would_be_best(self, score: float) -> bool:
        """Whether a new checkpoint with this score would be the best."""
        return all(saved is None or score >= saved for saved in self.scores.values())

    def save(self, step: int, state: dict[str, Any], result: Metrics, score: float | None) -> None:
        """Starts to save `state`, each of its items loadable alone.

        `state` may be donated once this returns. Older checkpoints go once the new one is whole.
        """
        notes = {"result": result, "checksums": _checksums(state)}
        self._finish()
        with self._writing():
            self._saving = self._orbax.save_checkpointables_async(
                step,
                dict(state),  # Orbax adds the metrics to the dict that it is given.
                force=True,
                metrics=None if score is None else {"score": score},
                custom_metadata=notes,
            )

    def check(self) -> None:
        """Raises OSError as soon as the last save has failed, and not only at the next."""
        if self._saving is not None and not self._orbax.is_saving_in_progress():
            self._finish()

    def _finish(self) -> None:
        # Until its result is asked for, each save holds on to a thread and some open files.
        saving, self._saving = self._saving, None
        if saving is not None:
            with self._writing():
                saving.result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # As in reading, there are many kinds.
            raise OSError(
                f"Cannot save a checkpoint in {self._directory} ({_brief(error)}). Those saved "
                "before are intact; check the free space, and run the command again."
            ) from error


def set_aside(workdir: epath.Path, step: int) -> epath.Path:
    """Moves a damaged checkpoint to where no run will use or delete it. Returns that place."""
    target = workdir / DAMAGED / f"{step}.{time.strftime('%Y%m%dT%H%M%S')}"
    with hosts.together():
        if hosts.is_leader():
            storage.move_folder(workdir / CHECKPOINTS / str(step), target)
    return target


def _best(scores: Mapping[int, float | None]) -> int:
    """The step with the highest score, and the later in a tie; without scores, the newest."""
    return max(scores, key=lambda step: (scores[step] is not None, scores[step] or 0, step))


def _checksums(state: Mapping[str, Any]) -> dict[str, int]:
    """For each item, the sum of its arrays' bits as integers, which is the same on any mesh.

    TensorStore notices a file that is missing or cut short, but not a changed byte of an array.
    """

    def total(tree: Any) -> int:
        shards = (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards)
        arrays = (np.asarray(shard.data) for shard in shards if shard.replica_id == 0)
        return sum(int(array.view(f"u{array.itemsize}").sum(dtype=np.uint32)) for array in arrays)

    parts = hosts.gather({item: total(tree) for item, tree in state.items()})
    return {item: sum(part[item] for part in parts) % 2**32 for item in state}


def _brief(error: Exception) -> str:
    return textwrap.shorten(str(error) or repr(error), 200)
