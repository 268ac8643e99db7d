r"""The official fine-tuning of `vmoe/b16_imagenet21k` on ImageNet at 384 px. Not run here.

    gatework train --config=vmoe/b16_imagenet_384 --workdir=runs/b16-384 \
        --config.init.from_workdir=runs/b16

Published by google-research/vmoe: 85.6% on ImageNet's validation set. It names no hardware; the
batch suits 8 to 128 devices, and --config.train.accumulate=N makes it fit the fewer of those.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """8 epochs, with a new head."""
    config = load("vmoe/s32_imagenet_384")
    config.model.update(size="B", patch_size=16, placement="every-2")
    config.train.workers = 32
    return config
