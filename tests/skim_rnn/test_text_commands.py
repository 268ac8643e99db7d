"""Text classification through the commands and `gatework.load`."""

import csv
import io
import json
import shutil

import jax
import numpy as np
import pytest
import skim_reference
from helpers import REFERENCE, assert_trees_close, assert_trees_identical, metric_rows, run_command
from skim_helpers import reviews, text_args, write_table

import gatework
from gatework import cli
from skim.data.tokens import words

NEW = reviews(30, seed=1)
TEXTS = [text for text, _ in NEW]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("text") / "reviews.csv", reviews(200))


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, table):
    path = tmp_path_factory.mktemp("skim")
    assert cli.main(text_args(path, {"data.path": table})) == 0
    return path


@pytest.fixture(scope="module")
def predictor(workdir):
    return gatework.load(workdir)


def test_learns_to_classify_and_to_skim(command, workdir, tmp_path):
    (held_out,) = command("eval", "--workdir", workdir)
    assert (held_out["split"], held_out["examples"], held_out["macro_f1"]) == ("val", 40, 1)
    new = write_table(tmp_path / "new.csv", [(text, label.title()) for text, label in NEW])
    (result,) = command("eval", "--workdir", workdir, "--config.data.path", new)
    assert (result["split"], result["examples"], result["accuracy"]) == ("test", 30, 1)
    rate = result["skim_rate"]
    assert rate == pytest.approx(0.6, abs=0.15)
    assert result["flop_reduction"] == pytest.approx(64 / (64 * (1 - rate) + 8 * rate + 2))


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_answers_agree_with_numpy_however_long_the_text(workdir, pooling):
    predictor = gatework.load(workdir, overrides={"model.pooling": pooling})
    known = json.loads((workdir / "assets" / "vocabulary.json").read_text())
    params = jax.device_get(predictor.params)
    texts = ["an AWFUL film", " ".join(TEXTS), " ".join(TEXTS[:17])]  # Up to three pieces.
    for text, answer in zip(texts, predictor.predict(texts, threshold=0.4), strict=True):
        tokens = [known.index(word) + 1 if word in known else 0 for word in words(text)]
        inputs = params["embed"]["embedding"][tokens]
        _, outputs, choices, _ = skim_reference.run(params["rnn"], inputs, np.zeros((2, 16)), 0.4)
        pooled = outputs[-1] if pooling == "last" else np.mean(outputs, 0)
        odds = np.exp(pooled @ params["head"]["kernel"] + params["head"]["bias"])
        assert answer == {
            "label": ["bad", "good"][odds.argmax()],
            "probability": pytest.approx(odds.max() / odds.sum(), abs=1e-5),
            "skim_rate": pytest.approx(np.mean(choices)),
        }


def test_any_text_gets_an_answer_and_the_same_in_any_batch(predictor):
    texts = [*TEXTS[:5], "", "zzz qqq", "很好", "the film was superb " * 25_000]
    together = predictor.predict(iter(texts))
    assert [answer["label"] for answer in together[:5]] == [label for _, label in NEW[:5]]
    assert together[-1]["label"] == "good"
    for text, answer in zip(texts[:-1], together, strict=False):
        assert 0.5 <= answer["probability"] <= 1
        assert predictor.predict(text) == [pytest.approx(answer, abs=1e-6)]
    assert predictor.predict({"Text": texts[0]}) == predictor.predict(texts[0])
    assert predictor.predict([]) == []


def test_the_threshold_is_the_dial(predictor):
    rates = [predictor.predict(TEXTS[0], threshold=t)[0]["skim_rate"] for t in (0, 1)]
    assert rates == [1, 0]
    for inputs, dial, message in [
        ("a", {"k": 1}, "no dial 'k'; use threshold"),
        ("a", {"threshold": 2}, "threshold is 2"),
        ([None], {}, "Cannot classify None"),
        ([{"body": "a"}], {}, "no column 'text'.*'body'"),
    ]:
        with pytest.raises(ValueError, match=message):
            predictor.predict(inputs, **dial)


def test_predicts_for_stdin_lines_records_and_folders(
    command, workdir, predictor, tmp_path, monkeypatch
):
    texts = [TEXTS[0], "", TEXTS[1]]
    (tmp_path / "lines.txt").write_text("\n".join(texts) + "\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(texts).encode())))
    write_table(tmp_path / "rows.csv", enumerate(texts), ("id", "text"))
    (tmp_path / "folder").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / "folder" / f"{number}.txt").write_text(text.replace(" ", "\n"))
    files = [tmp_path / name for name in ("lines.txt", "rows.csv", "folder")]
    want = [pytest.approx(answer, abs=1e-6) for answer in predictor.predict(texts)]
    assert command("predict", "--workdir", workdir, "-", *files) == want * 4


def test_out_keeps_the_columns_and_adds_the_answers(command, workdir, tmp_path):
    rows = write_table(tmp_path / "in.csv", [("=dull+1", "?", "007")], ("text", "Label", "id"))
    command("predict", "--workdir", workdir, rows, "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        header, row = csv.reader(file)
    assert header == ["text", "Label", "id", "predicted_label", "probability", "skim_rate"]
    assert row[:4] == ["'=dull+1", "?", "007", "bad"]


def test_resuming_is_exact_and_one_device_trains_as_eight_do(command, workdir, table, tmp_path):
    for steps in (50, 100):
        command(*text_args(tmp_path / "resumed", {"data.path": table, "train.steps": steps}))
    runs = (workdir, tmp_path / "resumed")
    assert_trees_identical(*(gatework.load(run, checkpoint="latest").params for run in runs))

    run_command(*text_args(tmp_path / "one", {"data.path": table, "train.steps": 10}), devices=1)
    eight, one = (metric_rows(run)[0] for run in (workdir, tmp_path / "one"))
    assert_trees_close({name: one[name] for name in eight}, eight, 1e-3)


def test_a_plain_run_becomes_a_skimming_one_on_new_words(command, table, tmp_path):
    plain = {"data.path": table, "model.cell": "gru", "model.skim": False, "train.steps": 30}
    (result,) = command(*text_args(tmp_path / "plain", plain))
    assert (result["accuracy"], result["skim_rate"], result["flop_reduction"]) == (1, 0, 1)

    # A new word, and so other numbers for all of the old ones.
    other = write_table(
        tmp_path / "other.csv", [(f"aha aha {text}", y) for text, y in reviews(200, 2)]
    )
    skimming = {
        "data.path": other,
        "init.from_workdir": tmp_path / "plain",
        "model.cell": "gru",
        "model.small_features": "4,0",
        "loss.gamma": "0.01,0.02",
        "optimizer.learning_rate": 1e-9,
        "train.steps": 1,
    }
    command(*text_args(tmp_path / "skimming", skimming))
    want = gatework.load(tmp_path / "plain").predict(TEXTS)
    got = gatework.load(tmp_path / "skimming").predict(TEXTS, threshold=1)
    assert got == [pytest.approx(answer, abs=1e-5) for answer in want]


def test_resuming_with_another_vocabulary_is_refused(command, workdir, table, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    (file := copy / "assets" / "vocabulary.json").write_text(file.read_text().replace("film", "x"))
    message = command(*text_args(copy, {"data.path": table, "train.steps": 200}), status=2)
    assert "is not the data" in message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.text_columns": "body"}, "no column 'body'; its columns are: 'text', 'label'"),
        ({"data.path": "/no/such.csv"}, "does not exist"),
        ({"data.glove": "/no/such.txt"}, "data.glove is /no/such.txt"),
        ({"data.encoding": "utf-9"}, "data.encoding is 'utf-9'"),
        ({"model.small_features": "17"}, "small_features is (17,) and features is 16"),
        ({"model.small_features": "two"}, "model.small_features is 'two'"),
        ({"loss.gamma": "0.1,0.2"}, "give one number, or one for each"),
        ({"loss.skim_rate": 60}, "loss.skim_rate is 60"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_workdir(
    command, table, tmp_path, overrides, message
):
    args = text_args(tmp_path / "run", {"data.path": table, **overrides})
    assert message in command(*args, status=2)
    assert not (tmp_path / "run").exists()


def test_a_released_workdir_gives_the_same_answers():
    recorded = json.loads((REFERENCE / "workdir_format_1_text.json").read_text())
    got = gatework.load(REFERENCE / "workdir_format_1_text").predict(recorded)
    assert [{**a, "text": r["text"]} for a, r in zip(got, recorded, strict=True)] == [
        pytest.approx(record, abs=1e-5) for record in recorded
    ]
