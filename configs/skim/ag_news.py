"""The topic of news articles from AG News.

    gatework train --config=skim/ag_news --workdir=runs/ag_news \\
        --config.data.path=FOLDER --config.data.glove=glove.6B.100d.txt

FOLDER holds `train.csv` and `test.csv`; without it, the data comes from TFDS.
`docs/skim-results.md` gives the time and accuracy.
"""

from ml_collections import ConfigDict

from gatework.config import load


def get_config() -> ConfigDict:
    """Title and description are joined."""
    config = load("skim/sst2")
    config.data.corpus = "ag_news"
    config.data.path = "tfds:ag_news_subset"
    config.loss.skim_rate = 0.4
    return config
