"""English to Romanian news, from WMT 2016.

    gatework train --config=convs2s/wmt16_en_ro --workdir=DIR

The data comes from TFDS; `--config.data.path=FOLDER` reads `.en` and `.ro` files instead. One GPU
is enough. The paper reports 30.02 BLEU, after about a week on one M40. This config has been run
only for a few steps, on stand-in data.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """Twenty layers on each side."""
    config = load("convs2s/iwslt_de_en")
    config.data.path = "tfds:wmt16_translate/ro-en"
    config.data.source = "en"
    config.data.target = "ro"
    config.data.vocabulary_size = 32_000
    config.model.architecture = "fconv_wmt_en_ro"
    config.train.eval_every = 5000
    config.train.checkpoint_every = 2500
    config.train.steps = 500_000
    return config
