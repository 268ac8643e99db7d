"""What `gatework check` tries of V-MoE: images of noisy colours."""

import math
import pathlib
from typing import Any

import numpy as np

from gatework.targets import Target
from gatework.task import Trial

_EXPERTS = 8
_GROUP_IMAGES = 4


def trial(folder: pathlib.Path, devices: int, target: Target) -> Trial:
    """See `gatework.task.Checkable`."""
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    colours = 96 + 48 * np.eye(3)[labels]
    images = rng.normal(colours[:, None, None], 48, (300, 16, 16, 3)).clip(0, 255).astype(np.uint8)
    np.savez(folder / "colours.npz", images=images, labels=labels)

    expert_devices = math.gcd(devices, _EXPERTS)
    shared = {"model.num_experts": _EXPERTS, "mesh.expert": expert_devices}
    small = {
        "data.path": str(folder / "colours.npz"),
        "data.image_size": 16,
        "model.patch_size": 4,
        "model.pooling": "token",  # The number of tokens is then odd, as in most configs.
        "model.depth": 2,
        "model.placement": "0",
        "model.group_images": _GROUP_IMAGES,
        "optimizer.learning_rate": 3e-4,
        "train.batch_size": _GROUP_IMAGES * devices * math.ceil(8 / devices),
    }
    reference = {
        "compute.dtype": "float32",
        "compute.attention": "xla" if target.platform == "cpu" else "cpu",
        "compute.layout": "buffers" if target.platform == "cpu" else "tiles",
    }
    return Trial(
        config="vmoe/images",
        small=shared | small,
        inputs=list(images[:16]),
        reference=reference,
        timed=shared | _timed(devices, target),
        choices=_choices(expert_devices, target),
    )


def _timed(devices: int, target: Target) -> dict[str, Any]:
    """On an accelerator, four blocks of B/16. Their 225 tokens are an odd number too."""
    if target.platform == "cpu":
        rows = 8 * devices * math.ceil(2 / devices)
        sizes = {"model.size": "Ti", "model.depth": 2, "data.image_size": 56}
    else:
        rows = 64 * devices
        sizes = {
            "model.size": "B",
            "model.depth": 4,
            "model.patch_size": 16,
            "data.image_size": 240,
        }
    return sizes | {"train.batch_size": rows, "optimizer.learning_rate": 1e-4}


def _choices(expert_devices: int, target: Target) -> dict[str, list[str]]:
    on_cpu = target.platform == "cpu"
    layouts = ["buffers", "tiles"] if on_cpu else ["tiles"]  # A CPU's default goes by the shapes.
    return {
        "compute.attention": ["xla"] if on_cpu else ["xla", "cpu"] if target.has_cudnn else ["cpu"],
        "compute.dtype": [target.other_dtype],
        "compute.layout": layouts if expert_devices == 1 else [],  # Split experts use buffers.
    }
