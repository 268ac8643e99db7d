"""Reads questions from SQuAD's JSON, from flat records, and from TFDS."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from gatework.data import folders, prepared, records, sources, textfiles
from skim.qa.questions import Answer, Question, Splits

COLUMNS = ("context", "question")
_LONGEST_DOCUMENT = 2**28  # Characters, or nine times SQuAD's training file.
_HINT = "Each record needs a context and a question."


def read_splits(path: str, tfds_dir: str, encoding: str) -> Splits:
    """Reads a file, a folder of files that are named after their splits, or `tfds:NAME`."""
    if (path := sources.located(path, tfds_dir)).startswith(sources.TFDS):
        builder = prepared.tfds_builder(path.removeprefix(sources.TFDS), tfds_dir)
        return {
            ours: _questions(enumerate(map(_plain, prepared.tfds_examples(builder, split))), split)
            for ours, split in prepared.tfds_splits(builder).items()
        }
    splits: Splits = {}
    for file, name in _split_of_each(sources.existing(path)).items():
        splits.setdefault(name, []).extend(_questions(_records(file, encoding), file.name))
    return splits


def read_inputs(files: Sequence[str], encoding: str) -> Iterator[records.Record]:
    """Streams a record for each question in `files`; without any, and for "-", in stdin."""
    for path in textfiles.named(files):
        if path and path.is_dir():
            raise ValueError(f"{path} is a folder; name the files in it that hold questions.")
        yield from (record for _, record in _records(path, encoding))


def asked(record: Any, place: str) -> Question:
    """The question in a record, without its answers."""
    if not isinstance(record, Mapping):
        raise ValueError(f"Cannot answer {record!r:.60}; give a dict with context and question.")
    name = records.cell(record, "id") or place
    if absent := [key for key in COLUMNS if records.find_column(record, key) is None]:
        raise ValueError(f"Question {name} has no {absent[0]!r}, only {list(record)}. {_HINT}")
    return Question(name, records.cell(record, "context"), records.cell(record, "question"))


def _split_of_each(root: epath.Path) -> dict[epath.Path, str]:
    if not root.is_dir():
        return {root: "train"}
    files = [file for file in folders.entries(root) if _is_json(file)]
    named = {file: name for file in files if (name := _split_in(file.name))}
    if not named:
        raise ValueError(
            f"{root} has no JSON file named train* or dev*; rename its files, or give one of them "
            "as data.path."
        )
    others = [file.name for file in files if file not in named]
    sources.report_skipped(f"file(s) in {root} that are not named train*, dev* or test*", others)
    return named


def _split_in(name: str) -> str | None:
    return next(filter(None, map(sources.split_name, itertools.accumulate(name))), None)


def _is_json(path: epath.Path) -> bool:
    return textfiles.plain_name(path).endswith((".json", ".jsonl", ".ndjson"))


def _records(path: epath.Path | None, encoding: str) -> Iterable[tuple[int, records.Record]]:
    """Each question's record, and its number or else that of its line."""
    if path and textfiles.plain_name(path).endswith((".csv", ".tsv")):
        return records.read(path, COLUMNS, encoding, _HINT)
    if path and textfiles.plain_name(path).endswith(".json"):
        try:
            document = json.loads(textfiles.whole(path, encoding, _LONGEST_DOCUMENT))
            return enumerate(_flattened(document), 1)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # Which means that more records follow the first.
                raise ValueError(f"{path} is not valid JSON: {error}.") from None
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError(
                f"{path} is not in SQuAD's layout ({error!r}), which is data > paragraphs > "
                "context and qas."
            ) from None
    return records.json_lines(path, encoding)


def _flattened(document: Any) -> list[records.Record]:
    if isinstance(document, list):
        return document
    if "data" not in document:
        return [document]
    return [
        {"context": paragraph["context"], **question}
        for article in document["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def _plain(value: Any) -> Any:
    """A TFDS record as JSON would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode() if isinstance(value, bytes) else value


def _questions(numbered: Iterable[tuple[int, records.Record]], source: str) -> list[Question]:
    questions = []
    for number, record in numbered:
        question = asked(record, f"{number} of {source}")
        answers = record.get(records.find_column(record, "answers") or "") or []
        try:
            if isinstance(answers, Mapping):  # TFDS and Hugging Face keep a list for each field.
                pairs = list(zip(answers["text"], answers["answer_start"], strict=True))
            else:
                pairs = [(answer["text"], answer["answer_start"]) for answer in answers]
            found = tuple(
                Answer(str(text), int(start)) for text, start in pairs if text is not None
            )
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError(
                f"Question {question.id} has the answers {answers!r:.80}; give each a text and an "
                "answer_start."
            ) from None
        questions.append(question._replace(answers=found))
    return questions
