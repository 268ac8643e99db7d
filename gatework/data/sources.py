"""Where data comes from: paths, named datasets, and the names of splits."""

import logging
import os
import re
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from gatework.data import catalogue
from gatework.storage import matching
from gatework.workdir import absolute

log = logging.getLogger(__name__)

TFDS, DOWNLOAD = "tfds:", "download:"

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


def split_name(name: str) -> str | None:
    """Which of "train", "val" and "test" a file or folder called `name` holds, if any."""
    return _SPLIT_NAMES.get(name.lower())


def pin_paths(config: ConfigDict) -> None:
    """Makes the config's data paths absolute, so that they hold from any working directory."""
    if not config.data.path:
        raise ValueError("data.path is not set; add --config.data.path=FOLDER_OR_FILE.")
    if not re.match(r"[a-z]{2,}:", config.data.path):  # "tfds:NAME" and the like are not paths.
        config.data.path = str(absolute(config.data.path))
    if config.data.tfds_dir:
        config.data.tfds_dir = str(absolute(config.data.tfds_dir))


def located(path: str, tfds_dir: str) -> str:
    """`path`, or the folder of the published dataset that it names, downloaded if need be.

    `tfds:NAME` stays as it is if TFDS has prepared it.
    """
    name, root = path.partition(":")[2], tfds_root(tfds_dir)
    if path.startswith(TFDS) and name in catalogue.FOR_TFDS:
        folder = root / "published" / catalogue.FOR_TFDS[name]
        if prepared_versions(root / name, "*.*.*"):
            return path
    elif path.startswith(DOWNLOAD):
        folder = root / "published" / name
    else:
        return path
    from gatework.data import downloads  # Most runs do without.

    downloads.fetch(catalogue.FOR_TFDS[name] if path.startswith(TFDS) else name, folder)
    return str(folder)


def existing(path: str) -> epath.Path:
    """The file or folder of some data. Raises ValueError if there is none."""
    if not (root := epath.Path(path).expanduser()).exists():
        raise ValueError(f"The data {path} does not exist; check its spelling.")
    return root


def report_skipped(reason: str, names: Sequence[str]) -> None:
    """Tells the user what was left out, and why."""
    if names:
        log.warning("Skipped %d %s: %s.", len(names), reason, first_few(names))


def first_few(names: Sequence[str]) -> str:
    """Up to ten of `names`, for a message."""
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def tfds_root(data_dir: str) -> epath.Path:
    """The folder of named datasets."""
    return absolute(data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))


def prepared_versions(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """The folders that match `pattern`, are named like a version, and hold a TFDS dataset."""
    versions = [info.parent for info in matching(folder, f"{pattern}/dataset_info.json")]
    return [path for path in versions if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
