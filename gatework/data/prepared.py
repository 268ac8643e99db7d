"""Opens a dataset that TFDS has prepared, or has TFDS prepare it."""

import importlib.util
import logging
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from gatework.data.sources import TFDS, prepared_versions, report_skipped, split_name, tfds_root

log = logging.getLogger(__name__)


def tfds_builder(name: str, data_dir: str) -> Any:
    """Opens `NAME[/CONFIG][:VERSION]`, by default at its newest version; or else builds it.

    The folder is found here, because `tfds.builder` may go to the network to look up a name.
    """
    root = tfds_root(data_dir)
    folder, _, version = name.partition(":")
    prepared = prepared_versions(root / folder, version or "*.*.*")
    if not prepared:
        variants = {v.parent.name for v in prepared_versions(root / folder, "*/*.*.*")}
        if variants:
            names = ", ".join(f"{TFDS}{folder}/{variant}" for variant in sorted(variants))
            raise ValueError(f"{TFDS}{name} has configs; use one of: {names}.")
        prepared = [_prepare(name, root)]

    import tensorflow_datasets as tfds  # Slow to import, and most runs do without.

    newest = max(prepared, key=lambda path: [int(part) for part in path.name.split(".")])
    builder = tfds.builder_from_directory(newest)
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise ValueError(
            f"{newest} is not in the array_record format, which random access needs. "
            f"Copy it with `gatework convert {newest} --tfds-dir=NEW`, and set data.tfds_dir=NEW."
        )
    return builder


def tfds_splits(builder: Any) -> dict[str, str]:
    """The name in a TFDS dataset of each of "train", "val" and "test" that it has."""
    names = sorted(builder.info.splits)
    others = [name for name in names if not split_name(name)]
    report_skipped("split(s) that are not for train, val or test", others)
    return {ours: name for name in names if (ours := split_name(name))}


def tfds_examples(builder: Any, split: str, decoders: Mapping[str, Any] | None = None) -> Any:
    """Returns the examples of a split as a sequence of dicts; see `shards.Examples`."""
    from gatework.data.shards import Examples  # It needs array_record, which Windows lacks.

    return Examples(builder.info, split, decoders)


def _prepare(name: str, root: epath.Path) -> epath.Path:
    """Has TFDS download and build a dataset, for which it needs TensorFlow."""
    absent = f"{TFDS}{name} is not prepared in {root}"
    # A name such as "huggingface:NAME" would have TFDS fetch code, and run it.
    if not re.fullmatch(r"\w[\w/.-]*(:[\d.*]+)?", name):
        raise ValueError(f"{absent}; build it with `{_build_command(name, root)}`.")
    if not importlib.util.find_spec("tensorflow"):
        raise ValueError(
            f"{absent}. Install the extra 'tfds-prepare' and repeat this command, or set "
            "data.tfds_dir to where it is."
        )
    import tensorflow_datasets as tfds

    log.info("%s, so TFDS is building it.", absent)
    # Or else a name that it does not know would be looked up in the cloud.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    try:
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each builder fails in its own way, and says what it needs.
        raise ValueError(
            f"{absent}, and TFDS cannot build it: {' '.join(str(error).split())[:600]} Build it "
            f"elsewhere with `{_build_command(name, root)}`, and copy it here."
        ) from error
    return epath.Path(builder.data_dir)


def _build_command(name: str, root: object) -> str:
    builder = f"tfds.builder({name!r}, data_dir='{root}', file_format='array_record')"
    return f'python -c "import tensorflow_datasets as tfds; {builder}.download_and_prepare()"'
