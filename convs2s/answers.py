"""The dial of a translation, and the answer that a user gets for one sentence."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from convs2s.decoding.loop import Hypotheses
from convs2s.decoding.options import SearchOptions
from convs2s.symbols import BOS, EOS, UNK
from convs2s.text.tokenisers import Tokeniser
from gatework import config
from gatework.data import textfiles
from gatework.task import Metrics

_SEARCH = [field.name for field in dataclasses.fields(SearchOptions) if field.name != "details"]
_PATHS = config.Rule(lambda value: isinstance(value, str | list | tuple), "a list of workdirs")
# `SearchOptions` checks its own.
RULES = {
    **dict.fromkeys(_SEARCH, config.Rule(lambda _: True, "")),
    "seed": config.between(0, 2**32 - 1),
    "alignments": config.FLAG,
    "replace_unknown": config.FLAG,
    "lexicon": config.TEXT,
    "prefix": config.TEXT,
    "prefix_column": config.TEXT,
    "ensemble": _PATHS,
}


class Dial:
    """The fields of a config's decode section, checked. `configs/convs2s/parallel.py` has them."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        values = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()}
        for name, value in values.items():
            if name not in RULES:
                raise ValueError(f"ConvS2S has no dial {name!r}.{config.suggest(name, RULES)}")
            if not RULES[name].accepts(value):
                raise ValueError(f"{name} is {value!r}; use {RULES[name].wording}.")
        self.values = values
        self.replaces_unknown = bool(values["replace_unknown"] or values["lexicon"])
        details = values["alignments"] or self.replaces_unknown
        self.search = SearchOptions(**{name: values[name] for name in _SEARCH}, details=details)
        others = values["ensemble"]
        names = others.split(",") if isinstance(others, str) else map(str, others)
        self.ensemble = [name.strip() for name in names if name.strip()]

    @functools.cached_property
    def lexicon(self) -> dict[str, str]:
        """What to write for a source word in place of an unknown token."""
        if not self.values["lexicon"]:
            return {}
        path = epath.Path(self.values["lexicon"]).expanduser()
        table: dict[str, str] = {}
        for number, line in enumerate(textfiles.lines(path), 1):
            if len(words := line.split()) == 1:
                raise ValueError(f"{path}, line {number}: give a source word and its translation.")
            if words:
                table.setdefault(words[0], words[1])
        return table


def answer(
    found: Hypotheses | None,
    source: Sequence[str],
    prefix: Sequence[str],
    target: Tokeniser,
    dial: Dial,
) -> Metrics:
    """What `predict` gives for the pieces `source`. An empty one has no hypotheses."""
    if found is None:
        details: Metrics = {"tokens": [], "token_scores": [], "alignment": []}
        blank = {"text": "", "score": 0.0, "truncated": False}
        ranked = [blank | details if dial.values["alignments"] else blank]
    else:
        ranked = [
            _describe(found, rank, source, prefix, target, dial)
            for rank in np.flatnonzero(np.isfinite(found.scores)).tolist()
        ]
    if not ranked:
        raise ValueError(
            "No translation is possible: min_length and no_repeat_ngram ban every token, or the "
            "model's weights are not finite."
        )
    best = dict(ranked[0])
    if dial.values["alignments"]:
        best["source_tokens"] = list(source)
    if dial.search.nbest > 1:
        best["nbest"] = ranked
    return best


def _describe(
    found: Hypotheses,
    rank: int,
    source: Sequence[str],
    prefix: Sequence[str],
    target: Tokeniser,
    dial: Dial,
) -> Metrics:
    tokens = found.tokens[rank].tolist()
    tokens = tokens[: tokens.index(EOS)]
    pieces = [target.symbols[token] for token in tokens]
    if dial.replaces_unknown:
        assert found.alignment is not None
        for index in np.flatnonzero(np.equal(tokens, UNK)):
            word = source[int(found.alignment[rank, index])]
            pieces[index] = dial.lexicon.get(word, word)
    pieces[: len(prefix)] = prefix[: len(pieces)]  # The dictionary may lack some of them.
    described = {
        "text": target.join([p for p, token in zip(pieces, tokens, strict=True) if token != BOS]),
        "score": float(found.scores[rank]),
        "truncated": bool(found.truncated[rank]),
    }
    if dial.values["alignments"]:
        assert found.alignment is not None and found.token_scores is not None
        described["tokens"] = pieces
        described["token_scores"] = found.token_scores[rank, : len(tokens) + 1].tolist()
        described["alignment"] = found.alignment[rank, : len(tokens)].tolist()
    return described
