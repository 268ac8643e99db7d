"""A V-MoE as a program for `gatework export`."""

import dataclasses
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gatework.task import Params, Program
from vmoe_jax.classifier import Classifier, probabilities, scaled


def export_fields(config: ConfigDict, on_cpu: bool) -> dict[str, Any]:
    """See `gatework.task.Exportable`. No answer may depend on the rest of its batch."""
    return {
        "compute.dtype": None if on_cpu else config.compute.dtype,
        "compute.attention": None,
        "compute.layout": "tiles" if on_cpu else None,
        "model.inference_group_images": 1,
    }


def program(model: Classifier, length: int | None) -> Program:
    """See `gatework.task.Exportable`."""
    if length:
        raise ValueError("--length is for text; an image's size is data.image_size.")
    network, framing = model.network.clone(mesh=None), model.framing

    def classify(params: Params, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        out: Any = network.apply({"params": params}, scaled(inputs["images"]))
        if not model.classes:
            return {"features": out.features}
        shares = probabilities(out.logits, model.sigmoid)
        return {"features": out.features, "logits": out.logits, "probabilities": shares}

    return Program(
        classify,
        {"images": ((framing.size, framing.size, framing.channels), np.uint8)},
        rows=8,
        recipe={"framing": dataclasses.asdict(framing), "classes": list(model.classes)},
        runner="vmoe_jax.standalone",
    )
