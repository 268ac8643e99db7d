"""Finds the tasks and importers that packages register, and the versions of packages."""

import functools
import importlib.metadata
import pathlib
import tomllib
from importlib.metadata import EntryPoint, EntryPoints
from typing import Any


def registered(group: str) -> EntryPoints:
    """The entry points of `group`. A checkout has its own, even if it is not installed."""
    own = _checkout().get("entry-points", {}).get(group, {})
    found = {name: EntryPoint(name, module, group) for name, module in own.items()}
    found |= {point.name: point for point in importlib.metadata.entry_points(group=group)}
    return EntryPoints(found.values())


def version(package: str) -> str:
    """The version of an installed package, or of the checkout that this code runs from."""
    if package == _checkout().get("name"):
        return _checkout()["version"]
    return importlib.metadata.version(package)


@functools.cache
def _checkout() -> dict[str, Any]:
    """The table "project" of our pyproject.toml, which an installed wheel does not have."""
    file = pathlib.Path(__file__).parent.parent / "pyproject.toml"
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.exists() else {}
    return project if project.get("name") == "gatework" else {}
