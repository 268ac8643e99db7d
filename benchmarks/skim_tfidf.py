"""Compares `skim/text`, given only a path, with TF-IDF and logistic regression.

    python benchmarks/skim_tfidf.py --data=FOLDER

The data folder holds ag_news/ and imdb/. From each, an imbalanced CSV of 5,000 training rows is
drawn, and test texts in the same proportions. Needs the extra "benchmarks".
"""

import argparse
import csv
import pathlib
import random
import tempfile
import time
from collections.abc import Sequence

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from timing import print_row, race

import gatework
from skim.data.corpora import READERS
from skim.data.source import Example

SHARES = {
    "ag_news": {"Sci/Tech": 0.6, "Business": 0.25, "World": 0.1, "Sports": 0.05},
    "imdb": {"pos": 0.85, "neg": 0.15},
}


def sample(examples: Sequence[Example], shares: dict[str, float], size: int) -> list[Example]:
    """`size` examples with these shares of the classes, shuffled."""
    rng, drawn = random.Random(0), []
    for label, share in shares.items():
        drawn += rng.sample([e for e in examples if e.label == label], round(share * size))
    return rng.sample(drawn, len(drawn))


def train_ours(
    examples: Sequence[Example], folder: pathlib.Path
) -> "gatework.prediction.Predictor":
    """Trains `skim/text` on a CSV file of the examples."""
    with (folder / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *(example[:2] for example in examples)])
    config = gatework.config.load("skim/text")
    config.data.path = str(folder / "data.csv")
    gatework.train(config, folder / "run")
    return gatework.load(folder / "run")


def train_tfidf(examples: Sequence[Example], *, tuned: bool) -> Pipeline:
    """With scikit-learn's defaults; or with balanced classes, and a cross-validated search."""
    texts, labels, _ = zip(*examples, strict=True)
    if not tuned:
        return make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, labels)
    pipeline = make_pipeline(
        TfidfVectorizer(sublinear_tf=True),
        LogisticRegression(class_weight="balanced", max_iter=500),
    )
    grid = {"tfidfvectorizer__ngram_range": [(1, 1), (1, 2)], "logisticregression__C": [1, 10, 100]}
    return GridSearchCV(pipeline, grid, scoring="f1_macro", cv=3).fit(texts, labels).best_estimator_


def compare(name: str, root: pathlib.Path, scratch: pathlib.Path) -> None:
    """Prints a dataset's rows."""
    splits = READERS[name](root / name)
    examples = sample(splits["train"], SHARES[name], 5000)
    texts, labels, _ = zip(*sample(splits["test"], SHARES[name], 3000), strict=True)

    start = time.perf_counter()
    ours = train_ours(examples, scratch)
    predict = {"`skim/text`": lambda texts: [answer["label"] for answer in ours.predict(texts)]}
    seconds = [time.perf_counter() - start]
    for model, tuned in [("TF-IDF, defaults", False), ("TF-IDF, balanced and tuned", True)]:
        start = time.perf_counter()
        predict[model] = train_tfidf(examples, tuned=tuned).predict
        seconds.append(time.perf_counter() - start)

    singly = race({m: lambda f=f: [f([text]) for text in texts[:200]] for m, f in predict.items()})
    for (model, function), training in zip(predict.items(), seconds, strict=True):
        f1 = f1_score(labels, function(texts), average="macro")
        print_row(
            name,
            model,
            f"{f1:.3f}",
            f"{1e3 * singly[model] / 200:.2f}",
            f"{training:.2g}" if training < 10 else round(training),
        )


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=pathlib.Path, required=True)
    args = parser.parse_args()
    print_row("Data", "Model", "Macro-F1", "One text, ms", "Training, s", header=True)
    for name in SHARES:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, args.data, pathlib.Path(scratch))


if __name__ == "__main__":
    main()
