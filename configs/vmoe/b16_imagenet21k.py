"""The official B/16 every-2 with 8 experts, from scratch on ImageNet-21k. Not run here.

    gatework train --config=vmoe/b16_imagenet21k --workdir=runs/b16 --config.data.path=FOLDER

FOLDER holds a folder of images for each of the 21,843 classes. google-research/vmoe publishes
this model's accuracy only after fine-tuning (see `vmoe/b16_imagenet_384`), and names no hardware.
The batch suits 8 to 512 devices.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """300 epochs over 14 million images."""
    config = load("vmoe/s32_imagenet")
    config.data.update(path="", planned_classes=21_843, val_fraction=0.007)
    config.augment.update(mixup=0.5, randaugment_magnitude=20.0)
    config.model.update(size="B", patch_size=16, placement="every-2")
    config.model.update(pre_logits=None, expert_dropout_rate=None)
    config.train.update(steps=1_032_000, batch_size=4096, workers=80)
    config.optimizer.update(learning_rate=8e-4, warmup=10_000 / 1_032_000)
    return config
