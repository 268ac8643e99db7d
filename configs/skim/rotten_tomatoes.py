"""Binary sentiment of sentences from Pang and Lee's movie reviews.

    gatework train --config=skim/rotten_tomatoes --workdir=runs/rotten_tomatoes \\
        --config.data.path=FOLDER --config.data.glove=glove.6B.100d.txt

FOLDER holds `rt-polarity.neg` and `rt-polarity.pos`. TFDS does not have this dataset.
`docs/skim-results.md` gives the time and accuracy.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """The data states no splits: a tenth is held out for validation, and a tenth for testing."""
    config = load("skim/sst2")
    config.data.corpus = "rotten_tomatoes"
    config.data.path = ""
    config.data.test_fraction = 0.1
    return config
