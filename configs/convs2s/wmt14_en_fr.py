"""English to French news, from WMT 2014.

    gatework train --config=convs2s/wmt14_en_fr --workdir=DIR

The data comes from TFDS; `--config.data.path=FOLDER` reads `.en` and `.fr` files instead. The batch
suits 8 GPUs or TPU chips. The paper reports 40.51 tokenised BLEU, after about 37 days on 8 GPUs.
This config has been run only for a few steps, on stand-in data.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """A wider network, with less dropout."""
    config = load("convs2s/wmt14_en_de")
    config.data.path = "tfds:wmt14_translate/fr-en"
    config.data.target = "fr"
    config.model.architecture = "fconv_wmt_en_fr"
    config.model.dropout_rate = 0.1
    config.train.batch_size = 24_000
    config.train.eval_every = 50_000
    config.train.steps = 3_000_000
    return config
