"""Turns foreign weights into an ordinary workdir.

An importer is an entry point in the group "gatework.importers": a module with the members of
`Importer`.
"""

import argparse
from typing import Any, NamedTuple, Protocol

import jax
from ml_collections import ConfigDict

from gatework import locking, plugins
from gatework import mesh as meshes
from gatework import task as tasks
from gatework import workdir as workdirs
from gatework.checkpoints import Saver
from gatework.task import Assets, DataRecord, Metrics, Params
from gatework.trees import misfit


class Imported(NamedTuple):
    """A foreign model, in the terms of one of our tasks."""

    config: ConfigDict
    assets: Assets
    params: Params


class Importer(Protocol):
    """Reads one foreign format."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Declares the options of `convert` as flags."""

    def convert(self, source: str, /, **options: Any) -> Imported:
        """Reads `source`, and runs no code from it."""


def find_importer(name: str) -> Importer:
    """The installed importer with this name."""
    installed = plugins.registered("gatework.importers")
    if name not in installed.names:
        raise ValueError(f"Cannot import from {name!r}; use one of {sorted(installed.names)}.")
    return installed[name].load()


def import_model(
    importer: str, source: workdirs.PathLike, /, workdir: workdirs.PathLike, **options: Any
) -> Metrics:
    """Writes the model in `source` to `workdir`, which must be new or empty, as step 0.

    `options` are the importer's flags, with underscores for hyphens.
    """
    path = workdirs.absolute(workdir)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} is not empty; import into a new --workdir.")
    workdirs.check_free(path)
    config, assets, params = find_importer(importer).convert(str(source), **options)

    mesh = meshes.for_inference(config.mesh.expert)
    model = tasks.resolve(config, None).build_model(config, assets, mesh)
    abstract = meshes.abstract_params(model, mesh)
    if wrong := misfit(params, abstract):
        raise ValueError(f"The weights in {source} do not fit its own settings: {wrong}.")
    params = jax.device_put(params, meshes.shardings(abstract))
    with locking.locked(path, new=True):
        workdirs.write(workdirs.Run(path, config, DataRecord(assets, "")))
        with Saver(path) as saver:
            saver.save(0, {"params": params}, {}, None)
    return {"task": config.task, "parameters": sum(leaf.size for leaf in jax.tree.leaves(params))}
