"""The files that come with a fairseq checkpoint: dictionaries, and BPE codes."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from convs2s.symbols import FIRST_WORD
from gatework.data import folders, textfiles

_OVERWRITE = " #fairseq:overwrite"


class Dictionary(NamedTuple):
    """A `dict.LANGUAGE.txt`, whose first word is token 4."""

    language: str
    words: list[str]
    path: epath.Path

    @property
    def size(self) -> int:
        """The rows of its embedding table."""
        return FIRST_WORD + len(self.words)


def find_dictionaries(
    folder: epath.Path, sizes: Sequence[int], asked: Sequence[str], saved: Sequence[str]
) -> tuple[Dictionary, Dictionary]:
    """The source's and the target's.

    Args:
        folder: that holds them.
        sizes: of the checkpoint's two vocabularies.
        asked: the languages that the user named; either may be empty.
        saved: those that the checkpoint names, likewise.
    """
    files = {
        match[1]: path
        for path in (folders.entries(folder) if folder.is_dir() else [])
        if (match := re.fullmatch(r"dict\.(.+)\.txt", path.name, re.IGNORECASE))
    }
    if not files:
        raise ValueError(f"{folder} holds no dict.*.txt; give their folder as --dicts.")
    if all(saved) and any(asked[side] == saved[1 - side] != saved[side] for side in (0, 1)):
        raise ValueError(
            f"The model translates {saved[0]} to {saved[1]}; --source and --target are swapped."
        )
    names = [mine or theirs for mine, theirs in zip(asked, saved, strict=True)]
    if absent := [name for name in names if name and name not in files]:
        raise ValueError(
            f"{folder} has no dict.{absent[0]}.txt; name two of {', '.join(files)} with --source "
            "and --target."
        )
    wanted = names if all(names) else files
    read = {name: Dictionary(name, _read_words(files[name]), files[name]) for name in wanted}
    sides = [[read[name]] if name else list(read.values()) for name in names]
    pairs = [
        (source, target)
        for source, target in itertools.product(*sides)
        if source is not target or all(names) or len(read) == 1
    ]
    fitting = [pair for pair in pairs if [side.size for side in pair] == list(sizes)]
    if len(fitting) > 1:
        raise ValueError(
            f"The checkpoint names no languages, and several of {', '.join(files)} fit its sizes; "
            "give --source and --target."
        )
    if not fitting:
        is_swapped = any([side.size for side in pair[::-1]] == list(sizes) for pair in pairs)
        found = ", ".join(f"{each.path.name} has {each.size}" for each in read.values())
        raise ValueError(
            f"The checkpoint has {sizes[0]} source and {sizes[1]} target symbols, but {found}. "
            + (
                "The dictionaries, or --source and --target, are swapped."
                if is_swapped
                else "Use the dictionaries that it was trained with; a rebuilt one differs."
            )
        )
    return fitting[0]


def _read_words(path: epath.Path) -> list[str]:
    words, seen = [], set()
    for number, line in _numbered_lines(path):
        word, _, count = line.removesuffix(_OVERWRITE).rpartition(" ")
        if not (word and re.fullmatch(r"-?\d+", count)):
            raise ValueError(
                f"{path}, line {number} is {line[:40]!r}; it should be 'SYMBOL COUNT'."
            )
        if word in seen and not line.endswith(_OVERWRITE):
            raise ValueError(f"{path}, line {number} repeats {word!r}, so its ids are ambiguous.")
        words.append(word)
        seen.add(word)
    return words


def read_codes(path: epath.Path) -> bytes:
    """The merges of subword-nmt or fastBPE, in the format of the former."""
    lines, header = _numbered_lines(path), "#version: 0.1"
    if lines and lines[0][1].startswith("#version:"):
        header = lines.pop(0)[1]
    elif lines and len(lines[0][1].split(" ")) == 3:
        header = "#version: 0.2"  # fastBPE, which adds a count.
    merges = []
    for number, line in lines:
        if not (match := re.fullmatch(r"([^ ]+ [^ ]+)( \d+)?", line)):
            raise ValueError(f"{path}, line {number} is {line[:40]!r}; it should be two symbols.")
        merges.append(match[1])
    if not merges or header not in ("#version: 0.1", "#version: 0.2"):
        raise ValueError(f"{path} holds no BPE merges of version 0.1 or 0.2; check --bpe-codes.")
    return "\n".join([header, *merges]).encode()


def _numbered_lines(path: epath.Path) -> list[tuple[int, str]]:
    """Those that are not empty. Other white space than ASCII's may be a symbol."""
    lines = (line.rstrip("\r\n \t") for line in textfiles.lines(path))
    return [(number, line) for number, line in enumerate(lines, 1) if line]
