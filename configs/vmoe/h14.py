"""The paper's H/14 every-2 with 32 experts: 7.2 billion parameters. Not run here.

    gatework train --config=vmoe/h14 --workdir=runs/h14 --config.data.path=FOLDER

The paper pre-trained it on JFT-300M, which is not public, on TPUv3s, and reports 88.36% on ImageNet
after fine-tuning. It needs a multiple of 32 devices. The augmentation and the number of steps are
those of `vmoe/b16_imagenet21k`, so that figure is not to be expected.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """One expert of each layer on a device."""
    config = load("vmoe/l16")
    config.model.update(size="H", patch_size=14, pre_logits=1280)
    config.optimizer.update(learning_rate=3e-4, clip_norm=10.0)
    config.train.workers = 12
    return config
