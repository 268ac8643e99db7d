"""Opens `data.path` as splits of questions whose answers are all parts of their passages."""

import hashlib
import logging
import re
from typing import NamedTuple

import numpy as np

from gatework.data import sources, splitting
from skim.data import tokens
from skim.qa.questions import Answer, Question, Splits

log = logging.getLogger("gatework.skim")


class Dataset(NamedTuple):
    """Checked splits. The `fingerprint` differs whenever their questions do."""

    splits: Splits
    fingerprint: str


def check_dataset(found: Splits, path: str, val_fraction: float, trained_on: str | None) -> Dataset:
    """Checks what was `found` in `path`, and holds out whole passages if it has no "val".

    `trained_on` is None for training, or else a model's fingerprint.
    """
    splits = {name: kept for name, split in found.items() if (kept := _usable(split))}
    if not splits:
        raise ValueError(f"{path} has no questions with answers.")
    fingerprint = hashlib.sha256()
    for name, split in sorted(splits.items()):
        for question in split:
            fingerprint.update(ascii((name, *question[1:])).encode())
    if trained_on not in (None, fingerprint.hexdigest()):
        return Dataset(splitting.as_new_data(splits), fingerprint.hexdigest())
    if "train" not in splits:
        raise ValueError(f"{path} has no train split, only {list(splits)}; add a train*.json.")
    whole = splits["train"]
    made = splitting.make_splits(
        splits,
        {"val": val_fraction},
        lambda: (np.zeros(len(whole), int), tokens.digests(q.context for q in whole)),
    )
    splits |= {name: [whole[index] for index in indices] for name, indices in made.items()}
    return Dataset(splits, fingerprint.hexdigest())


def _usable(split: list[Question]) -> list[Question]:
    """Each question that has an answer, once, with its answers' offsets put right."""
    kept: dict[Question, None] = {}
    unanswered, repeated, moved = [], [], []
    for question in split:
        answers = tuple(answer for answer in question.answers if tokens.words(answer.text))
        placed = question._replace(answers=tuple(_placed(a, question) for a in answers))
        if not answers:
            unanswered.append(question.id)
        elif placed in kept:
            repeated.append(question.id)
        else:
            kept[placed] = None
            moved += [question.id] * (placed.answers != answers)
    sources.report_skipped("question(s) without an answer", unanswered)
    sources.report_skipped("repeated question(s)", repeated)
    if moved:
        log.warning(
            "In %d question(s), answer_start does not point at the answer's text, so the nearest "
            "place that has the text is used: %s.",
            *(len(moved), sources.first_few(moved)),
        )
    return list(kept)


def _placed(answer: Answer, question: Question) -> Answer:
    if answer.start >= 0 and question.context.startswith(answer.text, answer.start):
        return answer
    in_any_spacing = r"\s+".join(map(re.escape, answer.text.split()))
    places = re.finditer(in_any_spacing, question.context)
    if not (nearest := min(places, key=lambda m: abs(m.start() - answer.start), default=None)):
        raise ValueError(
            f"Question {question.id} has the answer {answer.text!r:.80}, which is not at its "
            f"answer_start {answer.start} or anywhere else in its context; copy it from there."
        )
    return Answer(nearest[0], nearest.start())
