"""What the model families share: configs, the training loop, workdirs and the command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gatework import config
    from gatework.checking.report import check
    from gatework.evaluation import evaluate
    from gatework.explaining import explain
    from gatework.exporting import export
    from gatework.importing import import_model
    from gatework.planning.planner import plan
    from gatework.prediction import load
    from gatework.probing import fewshot
    from gatework.sweeping import frontier
    from gatework.training.start import train

__all__ = [
    "check",
    "config",
    "evaluate",
    "explain",
    "export",
    "fewshot",
    "frontier",
    "import_model",
    "load",
    "plan",
    "train",
]

_HOMES = {
    "check": "checking.report",
    "evaluate": "evaluation",
    "explain": "explaining",
    "export": "exporting",
    "fewshot": "probing",
    "frontier": "sweeping",
    "import_model": "importing",
    "load": "prediction",
    "plan": "planning.planner",
    "train": "training.start",
}


def __getattr__(name: str) -> Any:
    # JAX and Orbax take seconds to import, which `gatework --help` should not pay.
    if name == "config":
        return importlib.import_module("gatework.config")
    if name not in _HOMES:
        raise AttributeError(f"module 'gatework' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gatework.{_HOMES[name]}"), name)
