"""The official S/32 last-2 with 8 experts, from scratch on ImageNet. Not run here.

    gatework train --config=vmoe/s32_imagenet --workdir=runs/s32

Published by google-research/vmoe: 73.1% on ImageNet's validation set, after about 6 hours on a
TPUv3-32. `docs/vmoe-results.md` lists where this recipe differs from the official one.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """300 epochs over 1.28 million images."""
    config = load("vmoe/images")
    config.data.path = "tfds:imagenet2012"
    config.data.planned_classes = 1000
    config.data.update(image_size=224, crop_fraction=224 / 256, val_fraction=0.01)
    config.augment.update(min_area=0.05, flip=True, mixup=0.2)
    config.augment.update(randaugment_layers=2, randaugment_magnitude=10.0)
    config.model.update(size="S", patch_size=32, placement="last-2", pooling="token")
    config.model.update(pre_logits=512, expert_dropout_rate=0.2)
    config.loss.name = "sigmoid"
    config.train.update(steps=46_900, batch_size=8192, eval_batch_size=1024)
    config.train.workers = 128  # Or as many as a host has cores; see `docs/pod-data.md`.
    config.train.update(log_every=100, eval_every=1000, checkpoint_every=1000)
    config.optimizer.update(learning_rate=3e-3, schedule="linear", warmup=10_000 / 46_900)
    config.mesh.expert = 8
    return config
