"""Opens `data.path` as checked splits that share one list of classes."""

import collections
import hashlib
import logging
import re
from typing import NamedTuple

import numpy as np
from etils import epath

from gatework import classification
from gatework.data import sources, splitting
from skim.data import corpora, files, tokens
from skim.data.source import Columns, Example, Splits

log = logging.getLogger("gatework.skim")

# What R, pandas, databases and spreadsheets write for a missing value; or else a real class.
_DOUBTFUL_LABELS = {"na", "n/a", "#n/a", "nan", "null"}


class Location(NamedTuple):
    """Where the data is, and how to read it. The fields are those of a config's data section."""

    path: str
    extra_train: str
    tfds_dir: str
    corpus: str | None
    columns: Columns


class Dataset(NamedTuple):
    """Splits whose labels are all among `classes`."""

    splits: Splits
    classes: list[str]
    fingerprint: str


def open_dataset(
    location: Location, shares: dict[str, float], known: tuple[list[str], str] | None
) -> Dataset:
    """Reads a dataset, and makes the splits that it lacks.

    Args:
        location: of the data.
        shares: of the training examples for "val" and for "test", if the data has none.
        known: None for training, or else the classes and fingerprint of a trained model.
    """
    splits = _labelled(_read(location.path, location), location.path)
    classes = known[0] if known else _training_classes(splits, location.path)
    splits = {name: _relabel(split, classes, location.path) for name, split in splits.items()}
    digests = {name: _digests(split) for name, split in splits.items()}
    fingerprint = _fingerprint(splits, digests)
    if known and not known[1].startswith(fingerprint):
        return Dataset(splitting.as_new_data(splits), classes, fingerprint)

    whole = splits["train"]
    labels = np.searchsorted(classes, [example.label for example in whole])
    made = splitting.make_splits(splits, shares, lambda: (labels, digests["train"]))
    splits |= {name: [whole[index] for index in indices] for name, indices in made.items()}
    if known:  # Evaluation does without the extra examples.
        return Dataset(splits, classes, known[1])
    if location.extra_train:
        extra = _extra(location, splits, classes)
        splits["train"] = splits["train"] + extra
        fingerprint += "+" + _fingerprint({"extra": extra}, {"extra": _digests(extra)})
    return Dataset(splits, classes, fingerprint)


def _fingerprint(splits: Splits, digests: dict[str, np.ndarray]) -> str:
    fingerprint = hashlib.sha256()
    for name, split in sorted(splits.items()):
        fingerprint.update(repr((name, [example.label for example in split])).encode())
        fingerprint.update(digests[name].tobytes())
    return fingerprint.hexdigest()


def _read(path: str, location: Location) -> Splits:
    columns, named = location.columns, path
    if (path := sources.located(path, location.tfds_dir)) != named:
        name = epath.Path(path).name
        location = location._replace(corpus=name if name in corpora.READERS else None)
    if path.startswith(sources.TFDS):
        from skim.data.tfds import read_tfds  # Slow to import, and most runs do without.

        columns = columns._replace(
            texts=corpora.TFDS_TEXTS.get(location.corpus or "", columns.texts)
        )
        return read_tfds(path.removeprefix(sources.TFDS), location.tfds_dir, columns)
    root = sources.existing(path)
    published = corpora.READERS[location.corpus](root) if location.corpus else {}
    return published or files.read_labelled(root, columns)


def _labelled(splits: Splits, path: str) -> Splits:
    """The examples that have a label, in which "1.0" and " 1" are both "1"."""
    kept: Splits = {}
    for name, split in splits.items():
        if examples := [e._replace(label=_tidy(e.label)) for e in split if e.label.strip()]:
            kept[name] = examples
            unlabelled = [example.place for example in split if not example.label.strip()]
            sources.report_skipped("row(s) without a label", unlabelled)
        elif len(splits) > 1:
            log.warning("Skipped the %s split, which has no labelled rows.", name)
    if not kept:
        raise ValueError(f"{path} has no labelled rows.")
    return kept


def _tidy(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(label.split()))


def _training_classes(splits: Splits, path: str) -> list[str]:
    """The sorted labels. Of several spellings of one, the commonest stands for all."""
    if "train" not in splits:
        raise ValueError(f"{path} has no train split, only {list(splits)}; add one.")
    counts = collections.Counter(example.label for example in splits["train"])
    spellings = collections.defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings[classification.loose(label)].append(label)
    for key, (usual, *others) in spellings.items():
        if others:
            log.warning("Counting %s as the class %r.", ", ".join(map(repr, others)), usual)
        if key in _DOUBTFUL_LABELS:
            log.warning("%r counts as a class. If it means no label, empty those cells.", usual)
    classes = sorted(labels[0] for labels in spellings.values())
    if len(classes) < 2:
        raise ValueError(f"{path} has the single class {classes[0]!r}; training needs two or more.")
    if len(classes) > max(counts.total() / 2, 20):
        raise ValueError(
            f"{path} has {len(classes)} different labels in {counts.total()} rows, such as "
            f"{classes[0][:40]!r}; check data.label_column."
        )
    if lone := [
        label for label, *others in spellings.values() if counts[label] == 1 and not others
    ]:
        log.warning("These classes have one text each, and may be typing mistakes: %.300s", lone)
    return classes


def _relabel(split: list[Example], classes: list[str], where: str) -> list[Example]:
    names = sorted({example.label for example in split})
    matched = dict(zip(names, classification.match_classes(names, classes, where), strict=True))
    return [example._replace(label=classes[matched[example.label]]) for example in split]


def _digests(split: list[Example]) -> np.ndarray:
    return tokens.digests(example.text for example in split)


def _extra(location: Location, splits: Splits, classes: list[str]) -> list[Example]:
    """The examples of `extra_train`, but for those that are held out."""
    found = _labelled(_read(location.extra_train, location), location.extra_train)
    examples = _relabel(found.get("train", []), classes, location.extra_train)
    if not examples:
        raise ValueError(f"data.extra_train is {location.extra_train}, which has no train split.")
    held_out = [example for name, split in splits.items() if name != "train" for example in split]
    leaks = np.isin(_digests(examples), _digests(held_out))
    places = [example.place for example, leak in zip(examples, leaks, strict=True) if leak]
    sources.report_skipped("extra row(s) whose text is also in val or test", places)
    return [example for example, leak in zip(examples, leaks, strict=True) if not leak]
