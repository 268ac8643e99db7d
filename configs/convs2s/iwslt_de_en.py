"""German to English TED talks, from IWSLT 2014, with the paper's Nesterov recipe.

    gatework train --config=convs2s/iwslt_de_en --workdir=DIR --config.data.path=FOLDER

FOLDER holds `train`, `valid` and `test` as `.de` and `.en` files of raw text. One GPU is enough.
It has been run on Multi30k only; see `docs/convs2s-results.md`.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """The recipe of Gehring et al. 2017, section 4.2, in batches of tokens as fairseq has it."""
    config = load("convs2s/parallel")
    config.data.source = "de"
    config.data.target = "en"
    config.data.vocabulary_size = 8000
    config.data.max_train_tokens = 175
    config.loss.label_smoothing = 0.0
    config.optimizer.name = "nesterov"
    config.optimizer.learning_rate = 0.25
    config.optimizer.momentum = 0.99
    config.optimizer.clip_norm = 0.1
    config.optimizer.warmup = 0.0
    config.optimizer.schedule = "plateau"
    config.train.metric = "loss"
    config.train.batch_size = 4000
    config.train.eval_every = 1000  # About an epoch, which is how often the schedule should look.
    config.train.steps = 100_000  # At most: the schedule ends the run.
    config.train.patience = None
    return config
