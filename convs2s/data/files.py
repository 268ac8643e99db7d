"""Finds the pairs that `data.path` stands for, and streams them."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from etils import epath

from convs2s.text.tokenisers import tidy
from gatework.data import folders, prepared, records, sources, textfiles

_HINT = "Name yours with --config.data.source=NAME and --config.data.target=NAME."
# Names that tell which side is which.
_ROLES = (("source", "target"), ("src", "tgt"), ("src", "trg"), ("input", "output"), ("in", "out"))


class Pair(NamedTuple):
    """Two `tidy` texts, and where they stand."""

    source: str
    target: str
    file: str
    line: int

    @property
    def place(self) -> str:
        """For messages."""
        return f"{self.file} line {self.line}"


Reader = Callable[[], Iterator[Pair]]


class Location(NamedTuple):
    """Where the data is. The fields are those of a config's data section, and may be empty."""

    path: str
    source: str
    target: str
    stems: Mapping[str, str]  # By split.
    encoding: str
    tfds_dir: str


class Corpus(NamedTuple):
    """The names of the two sides, and a reader for each split that the data states."""

    languages: tuple[str, str]
    splits: dict[str, Reader]


def open_corpus(location: Location, known: Sequence[str]) -> Corpus:
    """`known` are the languages of the model, if there is one already."""
    if location.path.startswith(sources.TFDS):
        return _open_tfds(location, known)
    root = sources.existing(sources.located(location.path, location.tfds_dir))
    if not root.is_dir():
        if not records.is_table(root):
            raise ValueError(
                f"data.path is the file {root}; give the folder that holds train.SRC and "
                "train.TGT, or a .csv, .tsv or .jsonl file of pairs."
            )
        return _open_tables({"train": root}, location, known)

    files = _by_split(root, location.stems)
    if not files:
        raise ValueError(
            f"{root} holds no files named like train.de and train.en; rename yours, or give the "
            "part before the language as data.train_name, data.val_name and data.test_name."
        )
    if all(records.is_table(file) for found in files.values() for file in found):
        tables = {split: _only(found, split) for split, found in files.items()}
        return _open_tables(tables, location, known)
    return _open_lines(files, location, known)


def _stem_and_language(file: epath.Path) -> tuple[str, str]:
    stem, _, language = textfiles.plain_name(file).removesuffix(".txt").rpartition(".")
    return stem, language


def _by_split(root: epath.Path, stems: Mapping[str, str]) -> dict[str, list[epath.Path]]:
    files = collections.defaultdict(list)
    named = {stem.lower(): split for split, stem in stems.items() if stem}
    for file in folders.entries(root):
        stem, _ = _stem_and_language(file)
        usual = sources.split_name(re.split("[^a-z]", stem)[0])
        split = named.get(stem) or (usual if not stems.get(usual or "") else None)
        if split and not file.is_dir():
            files[split].append(file)
    for stem, split in named.items():
        if split not in files:
            raise ValueError(f"data.{split}_name is {stem!r}, but {root} has no such files.")
    return files


def _only(files: Sequence[epath.Path], split: str) -> epath.Path:
    if len(files) > 1:
        raise ValueError(
            f"{files[0]} and {files[1].name} are both for the split {split!r}; remove one, or give "
            f"the part before the language as data.{split}_name."
        )
    return files[0]


def _direction(found: Collection[str], location: Location, known: Sequence[str]) -> tuple[str, str]:
    """Which of the names `found` are the source and the target."""
    given = location.source.lower(), location.target.lower()
    for source, target in [given, tuple(map(str.lower, known)) or given, *_ROLES]:
        is_allowed = given[0] in ("", source) and given[1] in ("", target)
        if is_allowed and len({source, target} & set(found)) == 2:
            return source, target
    others = sorted(set(found) - set(given))
    if len(others) == 1 and len(found) == 2 and "" in given:
        return given[0] or others[0], given[1] or others[0]
    raise ValueError(
        f"data.source is {location.source!r} and data.target is {location.target!r}, but "
        f"{location.path} has {', '.join(sorted(found))}. {_HINT}"
    )


def _open_lines(
    files: Mapping[str, list[epath.Path]], location: Location, known: Sequence[str]
) -> Corpus:
    found = {_stem_and_language(file)[1] for split in files.values() for file in split}
    languages, splits = _direction(found, location, known), {}
    for split, candidates in files.items():
        sides = [[f for f in candidates if _stem_and_language(f)[1] == name] for name in languages]
        if all(sides):
            both = [_only(side, split) for side in sides]
            splits[split] = functools.partial(_read_lines, both, location.encoding)
        elif lone := sides[0] + sides[1]:
            if split != "test":  # A competition's test set has no references.
                missing = languages[bool(sides[0])]
                raise ValueError(f"{lone[0]} has no partner that ends in .{missing}; add it.")
            sources.report_skipped("test file(s) without a partner", [f.name for f in lone])
    return Corpus(languages, dict(splits))


def _read_lines(files: Sequence[epath.Path], encoding: str) -> Iterator[Pair]:
    """Blank lines at the end of a file do not count."""
    streams = [map(tidy, textfiles.sentences(file, encoding)) for file in files]
    counts, last_text = [0, 0], 0
    for line, (source, target) in enumerate(itertools.zip_longest(*streams), 1):
        counts = [counts[0] + (source is not None), counts[1] + (target is not None)]
        if source or target:
            last_text = line
            if min(counts) == line:
                yield Pair(source, target, files[0].name, line)
    if last_text > min(counts):
        raise ValueError(
            f"{files[0]} has {counts[0]} lines, and {files[1]} has {counts[1]}. Line n of one must "
            "be the translation of line n of the other."
        )


def _open_tables(
    tables: Mapping[str, epath.Path], location: Location, known: Sequence[str]
) -> Corpus:
    pairs = [known or _ROLES[0], *_ROLES]
    choices = [(location.source or source, location.target or target) for source, target in pairs]
    columns = first_columns(next(iter(tables.values())), choices, location.encoding)

    def read(table: epath.Path) -> Iterator[Pair]:
        for line, record in records.read(table, columns, location.encoding, _HINT):
            source, target = (tidy(records.cell(record, column)) for column in columns)
            if source or target:
                yield Pair(source, target, table.name, line)

    readers: dict[str, Reader] = {s: functools.partial(read, t) for s, t in tables.items()}
    return Corpus((columns[0], columns[1]), readers)


def first_columns(
    table: epath.Path, choices: Sequence[Sequence[str]], encoding: str
) -> Sequence[str]:
    """The first of `choices` whose columns `table` has; failing that, the first of all."""
    return next((each for each in choices if records.has(table, each, encoding)), choices[0])


def _open_tfds(location: Location, known: Sequence[str]) -> Corpus:
    builder = prepared.tfds_builder(location.path.removeprefix(sources.TFDS), location.tfds_dir)
    keys = {key.lower(): key for key in builder.info.features.keys()}  # noqa: SIM118
    languages = _direction(keys, location, known)

    def read(split: str) -> Iterator[Pair]:
        for number, record in enumerate(prepared.tfds_examples(builder, split), 1):
            source, target = (tidy(record[keys[name]].decode()) for name in languages)
            if source or target:
                yield Pair(source, target, split, number)

    splits = prepared.tfds_splits(builder).items()
    return Corpus(languages, {ours: functools.partial(read, theirs) for ours, theirs in splits})


def read_inputs(files: Sequence[str], columns: Sequence[str], encoding: str) -> Iterator[dict]:
    """Streams a record for each line of a file or of stdin, and for each row of a table.

    A table has its text in one of `columns`.
    """
    for path in textfiles.named(files):
        if path and path.is_dir():
            raise ValueError(f"{path} is a folder; name the files to translate.")
        if path and records.is_table(path):
            column = first_columns(path, [[name] for name in columns], encoding)
            yield from (record for _, record in records.read(path, column, encoding, _HINT))
        else:
            yield from ({"source": line} for line in textfiles.sentences(path, encoding))
