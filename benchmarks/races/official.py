"""Describes our V-MoE models to the official code, so that both run the same weights."""

import argparse
import json
import os
import sys
from typing import Any

import jax

from gatework.prediction import Predictor
from vmoe_jax import VMoE
from vmoe_jax.vit import expert_blocks


def put_on_path(args: argparse.Namespace) -> None:
    """For this process, and those that it starts."""
    checkouts = [str(args.vmoe), str(args.vision_transformer)]
    sys.path[:0], os.environ["PYTHONPATH"] = checkouts, os.pathsep.join(checkouts)


def fields_of(model: VMoE, image_size: int, capacity_factor: float | None) -> dict[str, Any]:
    """The official model has no dropless mode, so None becomes the capacity that drops nothing."""
    tokens = (image_size // model.patch_size) ** 2 + (model.pooling == "token")
    router = {
        "num_selected_experts": model.k,
        "importance_loss_weight": model.importance_weight,
        "load_loss_weight": model.load_weight,
        "dispatcher": {
            "capacity_factor": capacity_factor or model.num_experts / model.k,
            "batch_priority": False,
        },
    }
    moe = {
        "layers": expert_blocks(model.placement, model.depth),
        "num_experts": model.num_experts,
        "group_size": model.group_images * tokens,
        "router": router,
    }
    sizes = {"num_layers": model.depth, "mlp_dim": model.mlp_dim, "num_heads": model.num_heads}
    return {
        "num_classes": model.num_classes,
        "patch_size": (model.patch_size,) * 2,
        "hidden_size": model.width,
        "representation_size": model.pre_logits,
        "classifier": {"token": "token", "mean": "gap"}[model.pooling],
        "encoder": {**sizes, "moe": moe},
    }


def saved(predictor: Predictor) -> dict[str, Any]:
    """A workdir's model, for `official_peer.predictor`."""
    model: Any = predictor.model
    about = {
        "fields": fields_of(model.network, model.framing.size, None),
        "image_size": model.framing.size,
        "group_images": model.network.group_images,
        "classes": model.classes,
    }
    return {"about": json.dumps(about), "params": jax.device_get(predictor.params)}
