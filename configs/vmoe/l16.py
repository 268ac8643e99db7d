"""The paper's L/16 every-2 with 32 experts: 3.4 billion parameters. Not run here.

    gatework train --config=vmoe/l16 --workdir=runs/l16 --config.data.path=FOLDER

The paper pre-trained it on JFT-300M, which is not public, in 1,206 TPUv3 core-days, and reports
87.41% on ImageNet after fine-tuning. It needs a multiple of 32 devices. The augmentation and the
number of steps are those of `vmoe/b16_imagenet21k`, so that figure is not to be expected.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """One expert of each layer on a device."""
    config = load("vmoe/b16_imagenet21k")
    config.model.update(size="L", pre_logits=1024, num_experts=32)
    config.optimizer.learning_rate = 4e-4
    config.train.workers = 24
    config.mesh.expert = 32
    config.compute.remat = True
    return config
