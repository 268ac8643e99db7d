"""Puts imported weights, their settings and their class names together."""

import argparse
import collections
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gatework import config as configs
from gatework.data import textfiles
from gatework.importing import Imported
from gatework.task import Params
from gatework.workdir import PathLike, absolute
from vmoe_jax.classifier import CLASSES

log = logging.getLogger("gatework.vmoe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that both importers have."""
    parser.add_argument("--k", type=int, default=2, help="experts per token (default: 2)")
    parser.add_argument("--classes", help="a text file with a line for each logit: its class")


def assemble(
    params: Params, fields: Mapping[str, Any], names: Sequence[str], classes: PathLike | None
) -> Imported:
    """The workdir of `vmoe/images` with `fields` changed; the file `classes` replaces `names`."""
    config = configs.load("vmoe/images")
    configs.override(config, {"train.eval_batch_size": 32, **fields})
    if config.model.placement != "dense":
        config.mesh.expert = config.model.num_experts  # Inference takes what the devices allow.
    if classes is not None:
        listed = _read_names(classes)
        if len(listed) != len(names):
            raise ValueError(
                f"{classes} names {len(listed)} classes, and the model has {len(names)}; give one "
                "name to a line, in the order of the logits, with no header."
            )
        names = listed
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        log.warning("Several classes share a name: %s. --classes renames them.", ", ".join(twice))
    params = jax.tree.map(lambda weight: weight.astype(np.float32, copy=False), params)
    return Imported(config, {CLASSES: json.dumps(list(names)).encode()}, params)


def _read_names(file: PathLike) -> list[str]:
    return [name for line in textfiles.lines(absolute(file)) if (name := line.strip())]
