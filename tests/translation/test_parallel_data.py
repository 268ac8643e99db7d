"""Reading, tokenising and packing pairs."""

import collections
import csv
import gzip
import json

import numpy as np
import pytest
from fconv_helpers import toy_pairs, write_pairs
from helpers import prepare_tfds

import gatework
from convs2s import EOS, PAD, UNK, task
from convs2s.data.dataset import pairs_in
from convs2s.data.packing import PackedBatches, Tokens
from convs2s.text import learning, tokenisers

PAIRS = toy_pairs(40)


def open_data(path, trained_on=None, **options):
    config = gatework.config.load("convs2s/parallel")
    changes = {f"data.{name}": value for name, value in options.items()}
    gatework.config.override(config, {"data.path": path, "data.val_fraction": 0.0} | changes)
    return task.open_data(config, trained_on)


def pairs_of(data, split="train"):
    return [pair[:2] for batch in data.eval_batches(split, 8) for pair in pairs_in(batch)]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("train.src", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
        ("train.src", lambda text: text.replace(b"\n", b"\r")),
        ("train.src", lambda text: text.rstrip()),
        ("train.src", lambda text: text + b"\n \n\n"),
        ("train.src", lambda text: text.replace(b" ", " \t\u2028\x85".encode())),
        ("train.src", lambda text: text[:60] + text[60:].replace(b" ", b"\r")),
        ("Train.SRC.txt", bytes),
        ("train.src-tgt.src.gz", gzip.compress),
    ],
)
def test_files_as_people_save_them(tmp_path, name, save):
    clean = open_data(write_pairs(tmp_path, "train", PAIRS)).record
    text = (tmp_path / "train.src").read_bytes()
    (tmp_path / "train.src").unlink()
    (tmp_path / name).write_bytes(save(text))
    data = open_data(tmp_path)
    assert (pairs_of(data), data.record) == (PAIRS, clean)


def test_tables_and_tfds(tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=";").writerows([("Input", "Output"), *PAIRS])
    assert pairs_of(open_data(tmp_path / "pairs.csv")) == PAIRS

    rows = [{"de": source, "en": target} for source, target in PAIRS]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert pairs_of(open_data(tmp_path, source="en", target="de")) == [p[::-1] for p in PAIRS]
    with pytest.raises(ValueError, match="no column 'source'; its columns are: 'de', 'en'"):
        open_data(tmp_path)

    def features(tfds):
        return {"de": tfds.features.Text(), "en": tfds.features.Text()}

    prepare_tfds(tmp_path / "tfds", "numbers", features, {"train": rows, "validation": rows[:3]})
    data = open_data("tfds:numbers", tfds_dir=tmp_path / "tfds", source="de")
    assert (sorted(pairs_of(data)), len(pairs_of(data, "val"))) == (sorted(PAIRS), 3)


@pytest.mark.parametrize("shorter", ["src", "tgt"])
def test_different_line_counts_name_both_files(tmp_path, shorter):
    write_pairs(tmp_path, "train", PAIRS)
    (tmp_path / f"train.{shorter}").write_text("a\n" * 39)
    counts = (39, 40) if shorter == "src" else (40, 39)
    with pytest.raises(ValueError, match="src has {} lines, and .*tgt has {}".format(*counts)):
        open_data(tmp_path)


def test_the_direction_and_the_splits_are_never_guessed(tmp_path):
    write_pairs(tmp_path, "train", PAIRS, ("de", "en"))
    with pytest.raises(ValueError, match=r"has de, en\. Name yours"):
        open_data(tmp_path)
    with pytest.raises(ValueError, match=r"data\.source is 'fr'"):
        open_data(tmp_path, source="fr")
    assert pairs_of(open_data(tmp_path, target="DE")) == [pair[::-1] for pair in PAIRS]
    with pytest.raises(ValueError, match="swapped"):
        open_data(tmp_path, open_data(tmp_path, source="de").record, source="en")

    for year in (2016, 2017):
        write_pairs(tmp_path, f"test_{year}", PAIRS[: year - 2015], ("de", "en"))
    with pytest.raises(ValueError, match=r"both for the split 'test'.*data\.test_name"):
        open_data(tmp_path, source="de")
    assert pairs_of(open_data(tmp_path, source="de", test_name="test_2017"), "test") == PAIRS[:2]
    (tmp_path / "val.de").write_text("eins\n")
    with pytest.raises(ValueError, match=r"val\.de has no partner that ends in \.en"):
        open_data(tmp_path, source="de", test_name="test_2017")


def test_a_made_split_keeps_copies_together_and_new_data_is_all_test(tmp_path):
    pairs = toy_pairs(400)
    data = open_data(write_pairs(tmp_path, "train", pairs), val_fraction=0.1)
    train, val = pairs_of(data), pairs_of(data, "val")
    assert sorted(train + val) == sorted(pairs)
    assert 20 <= len(val) <= 40 and not set(train) & set(val)
    assert pairs_of(open_data(tmp_path, data.record, val_fraction=0.1), "val") == val
    new = open_data(write_pairs(tmp_path, "train", PAIRS), data.record, val_fraction=0.1)
    assert (list(new.splits), pairs_of(new, "test")) == (["test"], PAIRS)


def test_unusable_training_pairs_are_reported_by_line(tmp_path, caplog):
    pairs = [("eins", "one"), ("", "two"), ("", ""), ("zwei " * 50, "two"), ("drei", "three")]
    data = open_data(write_pairs(tmp_path, "train", pairs), max_train_tokens=20)
    assert (data.train_batch(0).target == EOS).sum() == 2
    assert "an empty side: train.src line 2." in caplog.text
    assert "over 20 source or 20 target tokens: train.src line 4." in caplog.text


@pytest.mark.parametrize(
    "texts",
    [
        ["a"],
        ["½ cup\uff0c ﬁne ℃", "</s> <pad> <unk> <s>", "Ünï 😀 x\u200dy"],
        ["".join(chr(0x4E00 + 50 * row + i) for i in range(50)) for row in range(40)],
        ["x" * 40_000],
    ],
)
def test_any_training_text_comes_back_unchanged(texts):
    assets = learning.learn_tokenisers([(text, text) for text in texts], ("a", "b"), 32)
    tokeniser = tokenisers.from_assets(assets).target
    for text in texts:
        *ids, end = tokeniser.encode(text)
        assert min(ids) > UNK and end == EOS
        assert tokeniser.join([tokeniser.symbols[number] for number in ids]) == text


def test_the_vocabulary_grows_with_the_data_and_accents_may_be_separate():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefé"), 6)) for _ in range(500)]
    texts = [" ".join(rng.choice(words, 8)) for _ in range(3000)]
    small, large = (
        tokenisers.from_assets(learning.learn_tokenisers([(t, t) for t in some], "ab", None)).source
        for some in (texts[:50], texts)
    )
    assert len(small.symbols) < 20 < 300 < len(large.symbols) < 400
    assert large.encode("cafe\u0301") == large.encode("café")


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_packs_every_pair_once_in_a_few_shapes(seed):
    rng = np.random.default_rng(seed)
    count, budget = rng.choice([1, 7, 1500]), rng.choice([10, 300, 4000])
    lengths = 1 + rng.lognormal(rng.uniform(0, 3, 2), rng.uniform(0, 1.2), (count, 2)).astype(int)
    pairs = [((4 + n,) * source, (4 + n,) * target) for n, (source, target) in enumerate(lengths)]
    packed = PackedBatches(Tokens(pairs), budget, seed, devices=1)
    spread = PackedBatches(Tokens(pairs), budget, seed, devices=8)
    found, shapes = collections.Counter(), set()
    for index in range(packed.per_epoch, 2 * packed.per_epoch):
        batch, padded = packed.batch(index), spread.batch(index)
        rows = len(batch.source)
        shapes.add((batch.source.shape, batch.target.shape))
        assert rows == 1 or max(batch.source.size, batch.target.size) <= budget
        assert len(padded.source) % 8 == 0 and (padded.target[rows:] == PAD).all()
        np.testing.assert_array_equal(padded.target[:rows], batch.target)
        for source, left, target, right in zip(*batch, strict=True):
            assert ((source == PAD) == (left == 0)).all() and left.max() == right.max()
            numbers = range(1, left.max() + 1)
            found.update((tuple(source[left == n]), tuple(target[right == n])) for n in numbers)
    assert found == collections.Counter(pairs)
    assert len(shapes) <= 6


def test_ordinary_text_needs_one_shape_and_little_padding():
    rng = np.random.default_rng(0)
    target = rng.integers(5, 30, 5000)
    pairs = [([4] * (n + rng.integers(-3, 5)), [4] * n) for n in target]
    packed = PackedBatches(Tokens(pairs), 2000, 0, devices=1)
    batches = [packed.batch(index).target for index in range(packed.per_epoch)]
    assert np.mean(np.stack(batches) != PAD) > 0.88
