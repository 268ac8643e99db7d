"""Tables and lines as people save them."""

import csv
import gzip
import json

import numpy as np
import pytest
from etils import epath

from gatework.data import records, textfiles
from gatework.outputs import write_csv

ROWS = [("Good, very good", "yes"), ('A "so-so"; café', "no")]
CLEAN = 'text,label\n"Good, very good",yes\n"A ""so-so""; café",no\n'


def read(tmp_path, contents, name="data.csv", encoding="utf-8"):
    path = epath.Path(tmp_path / name)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    found = records.read(path, ["text", "label"], encoding, "Hint.")
    return [(records.cell(record, "text"), records.cell(record, "label")) for _, record in found]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", CLEAN),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r").rstrip()),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.csv", "Reviews, by text\n\n" + CLEAN.replace("text,label", " Text , LABEL")),
        ("a.csv", CLEAN.replace("yes\n", "yes,,\n\n,\ntext,label\n")),
        ("a.csv", 'sep=;\nlabel;id;text\nyes;1;Good, very good\nno;2;"A ""so-so""; café"\n'),
        ("a.csv", 'label, text\nyes, "Good, very good"\nno, "A ""so-so""; café"\n'),
        ("a.csv", 'text|label\nGood, very good|yes\nA "so-so"; café|no\n'),
        ("a.tsv", 'text\tlabel\nGood, very good\tyes\nA "so-so"; café\tno\n'),
        ("a.tsv", 'text\tlabel\nGood, very good\tyes\n"A ""so-so""; café"\tno\n'),
        ("a.jsonl", "\n\n".join(json.dumps({"Label": y, "text": x}) for x, y in ROWS)),
    ],
)
def test_any_spelling_gives_the_same_rows(tmp_path, name, contents):
    assert read(tmp_path, contents, name) == ROWS


@pytest.mark.parametrize("separator", ",;\t")
def test_reads_back_whatever_the_csv_module_writes(tmp_path, separator):
    rng, alphabet = np.random.default_rng(0), list('ab"",;\n\x85\u2028')
    for _ in range(100):
        rows = [("x" + "".join(rng.choice(alphabet, 4)), "y") for _ in range(3)]
        with (tmp_path / "written").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
        assert read(tmp_path, (tmp_path / "written").read_bytes()) == rows


def test_an_unpaired_quote_in_a_tsv_swallows_no_rows(tmp_path):
    rows = [('"Great', "a"), ("dull", "b"), ('six feet 2"', "c")]
    contents = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows])
    assert read(tmp_path, contents, "a.tsv") == rows


def test_line_numbers_count_the_lines_inside_a_field(tmp_path):
    (path := epath.Path(tmp_path / "a.csv")).write_text('Title\ntext\n"a\nb"\n\nc\n')
    assert list(records.read(path, ["text"], "utf-8", "")) == [
        (3, {"text": "a\nb"}),
        (6, {"text": "c"}),
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_lone_column_keeps_every_value(tmp_path, name):
    (path := epath.Path(tmp_path / name)).write_text('text\n""\n\ntext\nwide\0\n')
    found = [record["text"] for _, record in records.read(path, ["text"], "utf-8", "")]
    assert found == ["", "text", "wide\0"]


def test_a_named_encoding_and_a_long_field(tmp_path):
    assert read(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16") == ROWS
    assert read(tmp_path, f"text,label\n{'word ' * 100_000},a") == [("word " * 100_000, "a")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "Title\nreview;stars\nfine;3", "no column 'text'.*'review', 'stars'. Hint."),
        ("a.csv", "text;stars\nfine, but;3", "no column 'label'.*'text', 'stars'"),
        ("a.jsonl", '{"text": "a"}\n{"y": 1}', "no column 'label'.*'text', 'y'"),
        ("a.csv", "", "its columns are: none"),
        ("a.csv", "text,Text,label\n", "several columns called 'text'"),
        ("a.csv", "text,label\na,b\nfine, but long,b", "line 3: 3 fields under 2"),
        ("a.csv", 'text,label\na,b\n"open,b\nc,d\n', "line 3: a quoted field does not end"),
        ("a.jsonl", '{"text": "a", "label": 1}\n[1]', "line 2 is not a JSON object"),
        ("a.csv", CLEAN.encode("cp1252"), "is not utf-8 text.*data.encoding"),
        ("a.csv", CLEAN.encode("utf-16"), "is not utf-8 text.*data.encoding"),
        ("a.csv", "text,label".encode("utf-16-le"), "is not utf-8 text.*data.encoding"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "not a whole gzip file"),
    ],
)
def test_mistakes_are_named(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents, name)


def test_only_line_feeds_and_carriage_returns_end_a_line(tmp_path):
    (path := epath.Path(tmp_path / "a.txt")).write_bytes("a\x85b\u2028c\r\n\nd".encode())
    assert list(textfiles.lines(path)) == ["a\x85b\u2028c\r\n", "\n", "d"]


def test_a_written_table_has_every_column_of_every_row(tmp_path):
    write_csv([{"a": 1, "b": "=1+1"}, {"c": ["é"], "a": 2}], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["a", "b", "c"], ["1", "'=1+1", ""], ["2", "", '["é"]']]


def test_endless_text_is_refused_at_the_limit(tmp_path):
    path, longest = epath.Path(tmp_path / "a.csv.gz"), textfiles.LONGEST_TEXT
    megabyte = gzip.compress(b"x" * 2**20)  # Gzip files can be joined.
    path.write_bytes(gzip.compress(b"text,label\n") + megabyte * 10_000)
    with pytest.raises(ValueError, match=f"line 2 is longer than {longest:,} characters"):
        read(tmp_path, path.read_bytes(), path.name)
    path.write_bytes(gzip.compress(b"ab\r\ncd\n"))
    assert textfiles.whole(path, "utf-8", 7) == "ab\r\ncd\n"
    with pytest.raises(ValueError, match="is longer than 6 characters"):
        textfiles.whole(path, "utf-8", 6)
