"""Reads the paper's four datasets from the files in which they were published.

A reader returns nothing for a path without those files, which is then read as a user's own data.
"""

import re
import tarfile
import zlib
from collections.abc import Callable

from etils import epath

from gatework import storage
from gatework.data import folders, records, sources, textfiles
from skim.data import files
from skim.data.source import Columns, Example, Splits

_POLARITY = {"0": "negative", "1": "positive", "neg": "negative", "pos": "positive"}
_TOPICS = {"1": "World", "2": "Sports", "3": "Business", "4": "Sci/Tech"}
_GLUE = Columns(("sentence",), "label", "utf-8")
_REVIEW = re.compile(r"(?:^|/)(train|test)/(neg|pos)/\d+_\d+\.txt$")


def _named(root: epath.Path, pattern: str) -> dict[str, epath.Path]:
    """The files at `root` whose name fits `pattern`, by the part of it in parentheses."""
    paths = folders.entries(root) if root.is_dir() else [root]
    return {
        m[1]: path for path in paths if (m := re.fullmatch(pattern, textfiles.plain_name(path)))
    }


def _lines(path: epath.Path, encoding: str) -> list[tuple[str, str]]:
    """Each line that is not blank, and its place."""
    numbered = enumerate(textfiles.lines(path, encoding), 1)
    return [(line.strip(), f"{path.name} line {n}") for n, line in numbered if line.strip()]


def _first_line(path: epath.Path) -> str:
    return next(textfiles.lines(path, "latin-1"), "")


def _sst2(root: epath.Path) -> Splits:
    """Kim's `stsa.binary.*`, with a label and a sentence on each line; or GLUE's TSV files."""
    splits: Splits = {}
    for name, path in _named(root, r"stsa\.binary\.(?:phrases\.)?(train|dev|test)").items():
        if root.is_dir() and "phrases" in path.name:
            continue
        rows = [(line.partition(" "), place) for line, place in _lines(path, "utf-8")]
        splits[name] = [Example(text, label, place) for (label, _, text), place in rows]
    for name, path in _named(root, r"(train|dev|test)\.tsv").items():
        if name not in splits and "sentence" in _first_line(path).split():
            splits[name] = files.read_table(path, _GLUE, labelled=name != "test")
    return {
        sources.split_name(name) or name: [
            example._replace(label=_POLARITY.get(example.label, example.label))
            for example in examples
        ]
        for name, examples in splits.items()
    }


def _rotten_tomatoes(root: epath.Path) -> Splits:
    """`rt-polarity.neg` and `rt-polarity.pos`, which are not UTF-8."""
    examples = [
        Example(text, _POLARITY[label], place)
        for label, path in _named(root, r"rt-polarity\.(neg|pos)").items()
        for text, place in _lines(path, "cp1252")
    ]
    return {"train": examples} if examples else {}


def _imdb(root: epath.Path) -> Splits:
    """`aclImdb*.tar.gz`, or the folder that it unpacks to, without its unlabelled reviews."""
    reviews: dict[str, str] = {}
    for archive in _named(root, r"(aclimdb.*)\.tar").values():
        try:
            with (
                storage.reading(archive) as file,
                tarfile.open(fileobj=file, mode="r|*") as members,
            ):
                for member in members:
                    if _REVIEW.search(member.name) and (contents := members.extractfile(member)):
                        reviews[member.name] = contents.read().decode()
        except (tarfile.TarError, zlib.error, EOFError) as error:
            raise ValueError(
                f"{archive} is not a whole archive ({error}); fetch it again."
            ) from None
    if not reviews and root.is_dir():
        patterns = "t*/*/*.txt", "aclImdb/t*/*/*.txt"
        found = [str(path) for pattern in patterns for path in storage.matching(root, pattern)]
        paths = list(filter(_REVIEW.search, found))
        reviews = dict(zip(paths, textfiles.whole_files(paths, "utf-8"), strict=True))
    splits: Splits = {}
    for place, text in sorted(reviews.items()):
        split, label, _ = place.split("/")[-3:]
        splits.setdefault(split, []).append(Example(text, label, place))
    return splits


def _ag_news(root: epath.Path) -> Splits:
    """`train*.csv` and `test*.csv`: a class from 1 to 4, a title and a description; no header."""
    return {
        name: [
            Example("\n".join(row[1:]), _TOPICS.get(row[0], ""), f"{path.name} line {line}")
            for line, row in records.rows(path, ",", "utf-8")
            if row
        ]
        for name, path in _named(root, r"(train|test).*\.csv").items()
        if re.match(r'"?[1-4]"?,', _first_line(path))
    }


READERS: dict[str, Callable[[epath.Path], Splits]] = {
    "sst2": _sst2,
    "rotten_tomatoes": _rotten_tomatoes,
    "imdb": _imdb,
    "ag_news": _ag_news,
}
# The features of their TFDS versions that hold the text.
TFDS_TEXTS = {"sst2": ("sentence",), "ag_news": ("title", "description")}
