"""The data and the workdirs that several parts use."""

import argparse
import pathlib
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from convs2s import flops
from gatework.data import textfiles
from gatework.prediction import Predictor
from gatework.workdir import absolute
from races.processes import GATEWORK, run
from skim.data.corpora import READERS
from skim.data.source import Example
from vmoe_jax.data.source import FOLDERS

SQUAD_TRAIN, SQUAD_DEV = "squad/train*.json*", "squad/dev*.json*"


def find(args: argparse.Namespace, pattern: str) -> pathlib.Path:
    """A file or folder of the data."""
    if not (found := sorted(args.data.glob(pattern))):
        raise SystemExit(f"{args.data} has no {pattern}.")
    return found[0]


def trained(args: argparse.Namespace, name: str) -> pathlib.Path:
    """A workdir that a training part has left."""
    if not (args.workdir / name).exists():
        raise SystemExit(f"{args.workdir} has no {name}; run the training parts first.")
    return args.workdir / name


def imported(args: argparse.Namespace, model: pathlib.Path, name: str) -> pathlib.Path:
    """The workdir of a fairseq model."""
    if not (workdir := args.workdir / name).exists():
        run([*GATEWORK, "import", "fairseq", model, "--workdir", workdir])
    return workdir


def multi30k_model(args: argparse.Namespace) -> pathlib.Path:
    """The workdir of the model that fairseq trained."""
    return imported(args, args.fairseq_model, "multi30k-imported")


def images(args: argparse.Namespace) -> list[str]:
    """CIFAR-10's 10,000 test files, shuffled."""
    return _shuffled(FOLDERS.find([str(find(args, "cifar10/test"))]))


def reviews(args: argparse.Namespace, split: str) -> list[Example]:
    """25,000 of IMDb's, shuffled. They have 4 to 2,500 words."""
    return _shuffled(READERS["imdb"](absolute(find(args, "imdb")))[split])


def sentences(args: argparse.Namespace, name: str) -> list[str]:
    """The lines of a file of Multi30k."""
    return list(textfiles.sentences(absolute(find(args, f"multi30k/{name}*")), "utf-8"))


def german(args: argparse.Namespace) -> list[str]:
    """The 1,000 test sentences, and then those for validation and training."""
    return [
        s for name in ("test_2016_flickr", "val", "train") for s in sentences(args, f"{name}.de")
    ]


def translation_flops(
    predictor: Predictor, texts: Sequence[str], answers: Sequence[str], beam: int
) -> float:
    """Of a search that finds these answers."""
    model: Any = predictor.model
    sides = zip(model.tokenisers[:2], (texts, answers), strict=True)
    lengths = (np.array([len(side.encode(line)) for line in lines]) for side, lines in sides)
    return flops.count(model.network.architecture, predictor.params, *lengths, beam)


def skim_work(predictor: Predictor, texts: Sequence[str], answers: Any) -> tuple[float, float]:
    """The FLOPs and the skim rate behind a classifier's `answers`."""
    model: Any = predictor.model
    lengths = np.array([len(model.vocabulary.encode(text)) for text in texts])
    skimmed = np.rint(lengths * [answer["skim_rate"] for answer in answers])
    flops = model.network.flops(np.stack([lengths - skimmed, skimmed], 1)).used
    return flops, skimmed.sum() / lengths.sum()


def _shuffled(items: list[Any]) -> list[Any]:
    return random.Random(0).sample(items, len(items))
