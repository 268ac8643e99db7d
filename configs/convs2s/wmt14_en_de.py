"""English to German news, from WMT 2014.

    gatework train --config=convs2s/wmt14_en_de --workdir=DIR

The data comes from TFDS; `--config.data.path=FOLDER` reads `.en` and `.de` files instead. The batch
suits 8 GPUs or TPU chips. The paper reports 25.16 tokenised BLEU, after 18.5 days on one M40. This
config has been run only for a few steps, on stand-in data.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """The architecture, rate and smoothing of fairseq's recipe, on the paper's schedule."""
    config = load("convs2s/iwslt_de_en")
    config.data.path = "tfds:wmt14_translate/de-en"
    config.data.source = "en"
    config.data.target = "de"
    config.data.vocabulary_size = 40_000
    config.data.max_train_tokens = 250
    config.model.architecture = "fconv_wmt_en_de"
    config.loss.label_smoothing = 0.1
    config.optimizer.learning_rate = 0.5
    config.train.batch_size = 32_000
    config.train.eval_every = 5000
    config.train.checkpoint_every = 2500
    config.train.steps = 300_000
    return config
