"""Training, evaluating and translating as users do."""

import csv
import io
import itertools
import json
import shutil

import jax
import numpy as np
import pytest
import sacrebleu
from fconv_helpers import IMPORTED, SMALL, toy_pairs, write_pairs
from helpers import (
    REFERENCE,
    assert_trees_identical,
    metric_rows,
    run_command,
    snapshot,
    train_args,
)

import gatework
from convs2s import task
from convs2s.text import learning
from gatework import cli, mesh, trained, workdir

TEST = toy_pairs(60, seed=1)
SOURCES, TARGETS = map(list, zip(*TEST, strict=True))


def train_command(folder, data, **overrides):
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    return train_args(folder, {"data.path": data} | changes, "convs2s/parallel", SMALL)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_pairs(tmp_path_factory.mktemp("numbers"), "train", toy_pairs(1500))
    return write_pairs(folder, "test", TEST)


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("run")
    assert cli.main(train_command(folder, data)) == 0
    return folder


@pytest.fixture(scope="module")
def predictor(run):
    return gatework.load(run)


@pytest.fixture(scope="module")
def imported():
    return gatework.load(IMPORTED)


def texts(answers):
    return [answer["text"] for answer in answers]


def test_learns_and_reports_sacrebleu(command, run, predictor):
    (result,) = command("eval", f"--workdir={run}")
    got, bleu = texts(predictor.predict(SOURCES)), sacrebleu.BLEU()
    assert result["bleu"] == pytest.approx(bleu.corpus_score(got, [TARGETS]).score)
    assert result["signature"] == str(bleu.get_signature())
    assert result["em"] == pytest.approx(100 * np.mean(np.array(got) == np.array(TARGETS)))
    assert (result["split"], result["examples"]) == ("test", 60) and result["bleu"] > 90


def test_a_resumed_run_is_identical_and_keeps_its_tokenisers(
    command, run, data, tmp_path, monkeypatch
):
    resumed = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(resumed / "checkpoints" / "200")
    monkeypatch.delattr(learning, "learn_tokenisers")
    command(*train_command(resumed, data))
    assert metric_rows(resumed) == metric_rows(run)
    assert_trees_identical(*(gatework.load(each).params for each in (resumed, run)))

    other = write_pairs(tmp_path / "other", "train", toy_pairs(50))
    assert "is not the data" in command(*train_command(resumed, other), status=2)


def test_one_device_trains_as_eight_do(run, data, tmp_path):
    options = {"train__steps": 10, "optimizer__warmup": 0.99}
    options["optimizer__learning_rate"] = 0.01 * 10 / 11  # The warm-up of the longer run.
    run_command(*train_command(tmp_path, data, **options), devices=1)
    got, want = ([row["loss"] for row in metric_rows(each)[:10]] for each in (tmp_path, run))
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_lines_in_lines_out(command, run, predictor, tmp_path, monkeypatch):
    lines = [*SOURCES[:9], "", " \t", "eins\rzwei"]
    want = texts(predictor.predict(lines))
    assert want[9:] == ["", "", "one two"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert texts(command("predict", f"--workdir={run}")) == want

    (tmp_path / "in.txt").write_text("\n".join(lines), "utf-8")
    command("predict", f"--workdir={run}", tmp_path / "in.txt", f"--out={tmp_path}/out.txt")
    assert (tmp_path / "out.txt").read_text().splitlines() == want
    arguments = "predict", f"--workdir={run}", tmp_path / "in.txt", f"--out={tmp_path}/in.txt"
    assert "also an input" in command(*arguments, status=2)

    rows = "".join(f"{number};{line}\n" for number, line in enumerate(SOURCES[:9]))
    (tmp_path / "in.csv").write_text(f"id;Text\n{rows}", "utf-8")
    command("predict", f"--workdir={run}", tmp_path / "in.csv", f"--out={tmp_path}/out.csv")
    table = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    assert [row["predicted_text"] for row in table] == want[:9]


def test_a_typed_line_is_answered_before_the_next_is_read(predictor, monkeypatch):
    class Terminal(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", Terminal(io.BytesIO()))
    typed = iter(["eins\n", "zwei\n"])
    monkeypatch.setattr("gatework.data.textfiles.lines", lambda *_: typed)
    assert next(predictor.predict_files([]))["text"] == "one"
    assert list(typed) == ["zwei\n"]


def test_a_stream_is_answered_in_order_without_being_read_whole(run, monkeypatch):
    devices = jax.devices()[:2]  # Each one compiles for itself.
    monkeypatch.setattr(jax, "devices", lambda: devices)
    *_, model, params, _ = trained.restore(run, "best", None, None)
    want, read = texts(model.predict(params, SOURCES)), itertools.count()
    endless = (SOURCES[next(read) % 60] for _ in itertools.count())
    answers = model.predict(params, endless)
    assert texts(itertools.islice(answers, 1500)) == want * 25
    assert next(read) < 1500 + 512 * 5
    answers.close()


def test_too_long_a_source_is_named_after_the_lines_before_it(run, predictor, tmp_path, capsys):
    fits, beyond = "eins " * 29, "eins " * 30
    assert len(predictor.predict(fits, alignments=True)[0]["source_tokens"]) == 29
    (tmp_path / "in.txt").write_text(f"zwei\n{beyond}\ndrei\n")
    assert cli.main(["predict", f"--workdir={run}", str(tmp_path / "in.txt")]) == 2
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout)["text"] == "two"
    assert "Input 2" in stderr and "30 tokens" in stderr
    with pytest.raises(ValueError, match="10000000 characters"):
        predictor.predict("x" * 10**7)


def test_evaluation_counts_a_pair_that_does_not_fit(run, tmp_path, caplog):
    write_pairs(tmp_path, "test", [*TEST[:9], ("eins " * 40, "one")])
    result = gatework.evaluate(run, overrides={"data.path": tmp_path})
    assert (result["examples"], result["too_long"]) == (10, 1) and result["em"] <= 90
    assert "empty translations: test.src line 10." in caplog.text


def test_an_output_at_its_cap_is_reported(predictor, caplog):
    cut, whole = predictor.predict(["eins zwei drei vier", "eins"], max_length=2, beam=1)
    assert (cut["text"], cut["truncated"], whole["truncated"]) == ("one two", True, False)
    assert "input 1 is truncated" in caplog.text and "input 2" not in caplog.text


def test_a_source_column_beside_a_text_column_is_not_guessed(run, predictor):
    record = {"source": "drei", "text": "eins"}
    with pytest.raises(ValueError, match="both 'source' and 'text'"):
        predictor.predict(record)
    for column, want in [("source", "three"), ("text", "one")]:
        named = gatework.load(run, overrides={"data.source": column})
        assert texts(named.predict(record)) == [want]


def test_prefixes_and_alignments(predictor):
    inputs = [{"source": "eins zwei", "start": "four"}, {"source": "eins zwei drei", "start": ""}]
    forced, free = predictor.predict(inputs, prefix_column="start", alignments=True)
    assert forced["text"].startswith("four")
    assert (free["text"], free["alignment"]) == ("one two three", [0, 1, 2])
    assert np.mean(free["token_scores"]) == pytest.approx(free["score"], abs=1e-5)
    assert predictor.predict(inputs, prefix="Ω", alignments=True)[1]["text"].startswith("Ω")


def test_unknown_tokens_become_the_attended_source_word(imported, tmp_path):
    dial = {"unknown_penalty": -30.0, "max_length": 4, "alignments": True}
    words = ["Köln", "</s>", "s5"]
    (plain,) = imported.predict(" ".join(words), **dial)
    assert plain["text"] == "<unk> <unk> <unk> <unk>"
    copied = [words[index] for index in plain["alignment"]]
    assert texts(imported.predict(" ".join(words), replace_unknown=True, **dial)) == [
        " ".join(copied)
    ]
    (tmp_path / "lexicon").write_text(f"{copied[0]}\tfound\n", "utf-8")
    (answer,) = imported.predict(" ".join(words), lexicon=tmp_path / "lexicon", **dial)
    assert answer["tokens"] == ["found" if word == copied[0] else word for word in copied]


def test_samples_follow_the_seed_and_the_line_number(imported):
    def sample(lines, seed):
        return texts(imported.predict(lines, sample=True, beam=1, temperature=3, seed=seed))

    first = sample(["s1 s2"] * 8, 0)
    assert len(set(first)) > 4
    assert sample(["s9", "s1 s2"], 0)[1] == first[1]
    assert sample(["s1 s2"] * 8, 1) != first


def test_an_ensemble_needs_the_same_dictionaries(run, predictor):
    alone, doubled = (predictor.predict("eins zwei", ensemble=others) for others in ([], [run]))
    assert doubled == [pytest.approx(alone[0], abs=1e-5)]
    with pytest.raises(ValueError, match="other dictionaries"):
        predictor.predict("eins", ensemble=[IMPORTED])
    with pytest.raises(ValueError, match=r"no dial 'beams'\. Did you mean beam"):
        predictor.predict("eins", beams=2)


def test_an_imported_model_is_fine_tuned_with_its_own_dictionaries(command, tmp_path):
    source = shutil.copytree(IMPORTED, tmp_path / "imported")
    runs = np.random.default_rng(0).integers(0, 6, (300, 3))
    pairs = [tuple(" ".join(f"{side}{n}" for n in row) for side in "st") for row in runs]
    data, tuned = write_pairs(tmp_path / "data", "train", pairs), tmp_path / "tuned"
    before = snapshot(source)
    assert "holds an imported model" in command(*train_command(source, data), status=2)

    (start,) = command("eval", f"--workdir={source}", f"--config.data.path={data}")
    arguments = train_command(tuned, data, init__from_workdir=source, train__steps=100)
    (end,) = command(*arguments)
    assert metric_rows(tuned)[0]["nll"] == pytest.approx(start["loss"], rel=0.25)
    assert end["loss"] < start["loss"] / 5
    assert workdir.read(tuned).data.assets == workdir.read(source).data.assets
    assert snapshot(source) == before
    shutil.rmtree(source)
    assert command(*arguments) == [end]


@pytest.mark.parametrize("name", [n for n in gatework.config.bundled() if n.startswith("convs2s")])
def test_each_config_traces_its_loss(name, tmp_path):
    config = gatework.config.load(name)
    languages = config.data.source or "src", config.data.target or "tgt"
    config.data.path = str(write_pairs(tmp_path, "train", TEST, languages))
    gatework.config.check(config, task.rules)
    data = task.open_data(config, None)
    model, key = (
        task.build_model(config, data.record.assets, mesh.for_training(1)),
        jax.random.key(0),
    )
    loss, _ = jax.eval_shape(
        model.loss, jax.eval_shape(model.init, key), data.train_batch(0), key, 0
    )
    assert loss.shape == ()


@pytest.mark.parametrize("name", ["workdir_format_1_imported", "workdir_format_1_pairs"])
def test_a_released_workdir_gives_the_same_answers(name):
    recorded = json.loads((REFERENCE / f"{name}.json").read_text("utf-8"))
    got = gatework.load(REFERENCE / name).predict(list(recorded))
    assert got == [pytest.approx(recorded[text], abs=1e-4) for text in recorded]


def test_parameters_in_numpy_translate_too(imported):
    on_host = gatework.load(IMPORTED)
    on_host.params = jax.device_get(on_host.params)
    assert on_host.predict(SOURCES[:1]) == imported.predict(SOURCES[:1])
