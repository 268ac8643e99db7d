"""The folder in which a run lives. `docs/workdir.md` describes the format."""

import dataclasses
import fnmatch
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from gatework import config as configs
from gatework import plugins
from gatework import task as tasks
from gatework.storage import make_folder, replace_file, stay_current
from gatework.task import DataRecord, Task

FORMAT = 1
MANIFEST = "run.json"
ASSETS = "assets"
DATA_INDEX = "data_index.json"
CHECKPOINTS = "checkpoints"
DAMAGED = "damaged"
METRICS = "metrics.jsonl"
SPEED = "speed.jsonl"
DIAL = "dial.json"
FRONTIER = "frontier.png"
TENSORBOARD = "tensorboard"

PathLike = str | os.PathLike[str]

# What may change when a run resumes: nothing that the checkpoints or the batches depend on.
# The data may move, since its fingerprint vouches for it.
_FREE_ON_RESUME = (
    "train.steps",
    "train.log_every",
    "train.eval_",
    "train.checkpoint_every",
    "train.patience",
    "train.accumulate",
    "train.workers",
    "train.profile_",
    "optimizer.learning_rate",
    "optimizer.min_learning_rate",
    "data.path",
    "data.tfds_dir",
    "data.planned_",
    "mesh.",
    "compute.",
    "decode.",
    "init.",
)
START_ANEW = "To start from its weights, use a new --workdir with --config.init.from_workdir="


@dataclasses.dataclass(frozen=True)
class Run:
    """What a workdir says about itself."""

    path: epath.Path
    config: ConfigDict
    data: DataRecord

    def check_same_config(self, config: ConfigDict) -> None:
        """Raises ValueError if `config` describes another run than this one."""
        old, new = configs.flatten(self.config), configs.flatten(config)
        changes = [
            f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in sorted(old.keys() | new.keys())
            if old.get(key) != new.get(key) and not key.startswith(_FREE_ON_RESUME)
        ]
        if changes:
            raise ValueError(
                f"{self.path} holds another run: {'; '.join(changes)}. {START_ANEW}{self.path}."
            )

    def check_same_data(self, config: ConfigDict, data: DataRecord) -> None:
        """Raises ValueError if `data` is not what this run was trained on."""
        if (data.assets, data.fingerprint) != (self.data.assets, self.data.fingerprint):
            raise ValueError(
                f"The data in {config.data.path} is not the data that {self.path} was trained on. "
                f"{START_ANEW}{self.path}."
            )


def absolute(path: PathLike) -> epath.Path:
    """`path` made absolute, which Orbax needs; a URL such as gs:// stays as it is."""
    stay_current(text := os.fspath(path))
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


def exists(path: epath.Path) -> bool:
    """Whether `path` is a workdir."""
    return (path / MANIFEST).exists()


def read(workdir: PathLike, task: Task | None = None) -> Run:
    """Opens a workdir, whose `task` is needed if it is not installed. Nothing is run as code."""
    path = absolute(workdir)
    manifest = _read_manifest(path)
    assets = {name: (path / ASSETS / _base(name)).read_bytes() for name in manifest["assets"]}
    index = (path / DATA_INDEX).read_bytes() if (path / DATA_INDEX).exists() else b""
    data = DataRecord(assets, manifest["data_fingerprint"], index)
    saved = ConfigDict(manifest["config"])
    if task is None and (name := saved.get("task")) in (known := tasks.installed()).names:
        task = known[name].load()
    # Fields that are newer than the run come from the shared defaults, and from the task.
    config = configs.defaults()
    config.update(saved)
    if isinstance(task, tasks.Extended):
        configs.fill(config, task.later_fields)
    return Run(path, config.lock(), data)


def _read_manifest(path: epath.Path) -> dict[str, Any]:
    if not exists(path):
        raise ValueError(
            f"{path} is not a workdir: it has no {MANIFEST}. `gatework train` makes one."
        )
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(
                f"{path} has format {manifest['format']}, and this version reads format {FORMAT}; "
                "upgrade gatework."
            )
        return {key: manifest[key] for key in ("config", "assets", "data_fingerprint")}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path / MANIFEST} is damaged ({error!r}); restore it.") from error


def check_free(path: epath.Path) -> None:
    """Raises ValueError if a run in `path` would overwrite what is not ours, or be unreadable."""
    # Orbax finds the parts of a checkpoint by a pattern that starts with its path, unescaped.
    if not fnmatch.fnmatchcase(str(path), str(path)):
        raise ValueError(
            f"{path} has square brackets, under which Orbax writes checkpoints that cannot be "
            "read; choose a --workdir without them. A finished one can be moved there."
        )
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file; give a folder as --workdir.")
    if exists(path):
        _read_manifest(path)
    elif taken := [
        name for name in (ASSETS, CHECKPOINTS, DATA_INDEX, METRICS, SPEED) if (path / name).exists()
    ]:
        raise ValueError(
            f"{path} holds {', '.join(taken)} but no {MANIFEST}, so it is not a gatework workdir; "
            "choose another --workdir."
        )


def write(run: Run) -> None:
    """Creates the workdir, or records the config with which it resumes."""
    manifest = {
        "format": FORMAT,
        "config": run.config.to_dict(),
        "data_fingerprint": run.data.fingerprint,
        "assets": sorted(run.data.assets),
        "environment": environment(),
    }
    # The manifest comes first: whatever a crash leaves here, it is then known to be ours.
    make_folder(run.path)
    replace_file(run.path / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
    make_folder(run.path / ASSETS)
    for name, contents in run.data.assets.items():
        replace_file(run.path / ASSETS / _base(name), contents)
    if run.data.data_index:
        replace_file(run.path / DATA_INDEX, run.data.data_index)


def write_dial(path: epath.Path, fields: Mapping[str, Any]) -> None:
    """Sets config values for inference. The manifest stays as it is, so training can resume."""
    replace_file(path / DIAL, json.dumps(dict(fields), indent=2).encode() + b"\n")


def read_dial(path: epath.Path) -> dict[str, Any]:
    """What `write_dial` set, if anything."""
    try:
        return dict(json.loads((path / DIAL).read_bytes())) if (path / DIAL).exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path / DIAL} is damaged ({error}); delete it.") from None


def _base(name: str) -> str:
    return os.path.basename(name)  # A manifest must not be able to name files outside its workdir.


def environment() -> dict[str, Any]:
    """The versions and the devices that a run records."""
    packages = ("gatework", "jax", "flax", "optax", "orbax-checkpoint", "grain")
    versions = {package: plugins.version(package) for package in packages}
    devices = {"devices": jax.device_count(), "device_kind": jax.devices()[0].device_kind}
    return {**versions, **devices, "processes": jax.process_count()}
