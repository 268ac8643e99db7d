"""A ConvS2S for your own pairs of texts: translations, summaries, spellings or any other.

    gatework train --config=convs2s/parallel --workdir=runs/mine --config.data.path=FOLDER

FOLDER holds `train.src` and `train.tgt`. For other endings, add `--config.data.source=de` and
`--config.data.target=en`. The other ConvS2S configs start from this one.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from gatework.config import defaults


def get_config() -> ConfigDict:
    """Every field of the task "convs2s"."""
    config = defaults()
    config.task = "convs2s"

    config.data.source = ""  # The ending of the source files, or a table's column.
    config.data.target = ""
    config.data.train_name = ""  # The part of the files' names before that, if it is unusual.
    config.data.val_name = ""
    config.data.test_name = ""
    config.data.encoding = "utf-8"
    config.data.val_fraction = 0.05  # Held out, up to 2,000 pairs, if the data has no such split.
    config.data.test_fraction = 0.0
    config.data.vocabulary_size = placeholder(int)  # Of each side, at most. None suits the data.
    config.data.max_train_tokens = placeholder(int)  # Leaves out pairs with a longer side.

    # With init.from_workdir, all of these but the dropout rate come from that run.
    config.model = ConfigDict()
    config.model.architecture = "fconv_iwslt_de_en"  # Each field that is not None changes it.
    config.model.encoder = placeholder(str)  # Such as "[(256, 3)] * 4": widths and kernels.
    config.model.decoder = placeholder(str)
    config.model.attention = placeholder(str)  # Such as "[True, False, True]".
    config.model.features = placeholder(int)  # Of the embeddings.
    config.model.output_features = placeholder(int)  # Before the softmax layer.
    config.model.tied = placeholder(bool)  # That layer reuses the target embeddings.
    config.model.source_positions = placeholder(int)  # A text may have three tokens fewer.
    config.model.target_positions = placeholder(int)
    config.model.dropout_rate = 0.2

    config.loss = ConfigDict()
    config.loss.label_smoothing = 0.1

    # The dial of eval and predict. `docs/translation.md` explains each field.
    config.decode = ConfigDict()
    config.decode.beam = 5
    config.decode.nbest = 1
    config.decode.length_penalty = 1.0
    config.decode.unknown_penalty = 0.0
    config.decode.min_length = 1
    config.decode.max_length = placeholder(int)
    config.decode.max_length_ratio = 0.0
    config.decode.no_repeat_ngram = 0
    config.decode.temperature = 1.0
    config.decode.sample = False
    config.decode.top_k = 0
    config.decode.top_p = 1.0
    config.decode.seed = 0
    config.decode.prefix = ""
    config.decode.prefix_column = ""
    config.decode.ensemble = ""
    config.decode.alignments = False
    config.decode.replace_unknown = False
    config.decode.lexicon = ""

    config.compute = ConfigDict()
    config.compute.dtype = placeholder(str)  # Of matmuls: float32 or bfloat16; None by hardware.

    config.train.metric = "bleu"  # Ranks checkpoints; or em (exact match), or loss.
    config.train.eval_tokeniser = placeholder(str)  # sacreBLEU's; None goes by data.target.
    config.train.steps = 3000
    config.train.batch_size = 2000  # Tokens, on the longer side and with padding.
    config.train.eval_every = 250
    config.train.patience = 1000
    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup = 0.05
    config.optimizer.schedule = "linear"
    config.optimizer.clip_norm = 1.0
    config.optimizer.b2 = 0.98
    return config
