"""V-MoE through the commands and `gatework.load`."""

import csv
import json
import shutil
import time

import jax
import numpy as np
import pytest
from helpers import (
    COLOURS,
    REFERENCE,
    assert_trees_close,
    assert_trees_identical,
    metric_rows,
    noisy_image,
    run_command,
    snapshot,
    start_command,
    train_args,
    write_classes,
)
from PIL import Image

import gatework
from gatework import config as configs
from gatework import mesh as meshes
from gatework import task as tasks
from gatework.training.state import Stepper


def last_params(workdir):
    return jax.device_get(gatework.load(workdir, checkpoint="latest").params)


def test_eval_reports_on_the_best_checkpoint(trained, command):
    before = snapshot(trained)
    (result,) = command("eval", "--workdir", trained)
    assert result == {
        "step": 20,
        "split": "val",
        "loss": pytest.approx(metric_rows(trained)[-1]["val_loss"]),
        # The embedding, two attentions, an MLP, a router and two experts for 5 tokens, the head.
        "flops": 2 * (3072 + 2 * 5920 + 2560 + 5760 + 48),
        "accuracy": 1.0,
        "macro_f1": 1.0,
        "examples": 12,
        "recall": dict.fromkeys(COLOURS, 1.0),
        "classes": list(COLOURS),
        "confusion": [[4, 0, 0], [0, 4, 0], [0, 0, 4]],
    }
    (other,) = command("eval", "--workdir", trained, "--split=train", "--checkpoint=10")
    assert (other["step"], other["examples"]) == (10, 48)
    assert snapshot(trained) == before


def test_eval_on_new_data_is_exact_and_agrees_with_predict(trained, command, tmp_path):
    new = write_classes(tmp_path / "new", 37, seed=1, colours=["red"])
    answers = command("predict", "--workdir", trained, new)
    assert [answer["label"] for answer in answers] == ["red"] * 37
    loss = -np.log([answer["probability"] for answer in answers]).mean()
    for rows in (8, 256):
        flags = [f"--config.data.path={new}", "--config.train.eval_batch_size", rows]
        (result,) = command("eval", "--workdir", trained, *flags)
        assert (result["examples"], result["recall"]) == (37, {"red": 1.0})
        assert result["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_prediction_is_the_same_alone_and_in_any_batch(trained, images):
    predictor = gatework.load(trained, overrides={"train.eval_batch_size": 16})
    files = sorted(images.rglob("*.png"))
    together = predictor.predict(files)
    assert [(a["file"], a["label"]) for a in together] == [(str(f), f.parent.name) for f in files]
    for rows in (slice(7, 8), slice(3, 40, 4), slice(None, None, -1)):
        want = [pytest.approx(answer, abs=1e-6) for answer in together[rows]]
        assert predictor.predict(files[rows]) == want


def test_predict_takes_paths_arrays_and_pillow_images(trained, tmp_path):
    predictor, pixels = gatework.load(trained), noisy_image("green", np.random.default_rng(0))
    (image := Image.fromarray(pixels)).save(file := tmp_path / "a.png")
    (want,) = predictor.predict([pixels])
    assert want["label"] == "green"
    for inputs in (pixels, pixels[None], image, iter([image])):
        assert predictor.predict(inputs) == [want]
    assert predictor.predict(file) == [{"file": str(file), **want}]
    assert predictor.predict([]) == []


def test_the_dial_changes_one_call(trained, images, command):
    predictor, files = gatework.load(trained), sorted(images.rglob("*.png"))
    plain = predictor.predict(files)
    dials = [
        {"k": 1},
        {"k": 8, "capacity_factor": 0.1},
        {"k": 8, "capacity_factor": 0.1, "batch_priority": False},
    ]
    turned = [predictor.predict(files, **dial) for dial in dials]
    assert len({json.dumps(answers) for answers in [plain, *turned]}) == 4
    assert predictor.predict(files) == plain
    assert command("predict", "--workdir", trained, "--config.model.k=1", images) == turned[0]
    for dial, message in [({"beam": 2}, "no dial 'beam'"), ({"k": 9}, "k is 9")]:
        with pytest.raises(ValueError, match=message):
            predictor.predict(files, **dial)


def test_predict_to_csv_keeps_names_as_text(trained, images, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(images / "red" / "000.png", "=1+1,é.png")
    assert command("predict", "--workdir", trained, "--out=answers.csv", "=1+1,é.png") == []
    with open("answers.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["file"], row["label"]) == ("'=1+1,é.png", "red")

    (tmp_path / "bad.jpg").write_text("?")
    before = snapshot(tmp_path)
    assert "bad.jpg" in command(
        "predict", "--workdir", trained, "--out=answers.csv", "bad.jpg", status=2
    )
    assert snapshot(tmp_path) == before


def test_eight_devices_train_as_one_does(trained, images, tmp_path):
    run_command(*train_args(tmp_path / "one", {"data.path": images}), devices=1)
    rows = metric_rows(trained)
    assert len(rows) == 20
    assert_trees_close(rows, metric_rows(tmp_path / "one"), 1e-4)
    assert_trees_close(last_params(trained), last_params(tmp_path / "one"), 1e-4)
    assert run_command("eval", "--workdir", trained, devices=1)["accuracy"] == 1


def test_the_step_splits_experts_and_their_moments_and_gathers_nothing(trained):
    config = gatework.load(trained).config
    task, mesh = tasks.resolve(config, None), meshes.for_training(4)
    data = task.open_data(config, None)
    stepper = Stepper(config, task.build_model(config, data.record.assets, mesh), mesh)
    state = stepper.initial_state("", {})
    batch = jax.device_put(data.train_batch(0), meshes.batch_sharding(mesh))
    as_one_program = stepper.trace(batch).lower().compile()  # As accelerators run it.
    assert "all-to-all(" in as_one_program.as_text()
    assert "all-gather" not in as_one_program.as_text()
    want = as_one_program(stepper.initial_state("", {}), batch, np.int32(0))

    new, metrics = stepper.step(state, batch, np.int32(0))
    assert_trees_close((new, metrics), want, 1e-5)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    experts = [
        x
        for path, x in jax.tree.leaves_with_path(new)
        if "['Moe']['Mlp']" in jax.tree_util.keystr(path)
    ]
    assert [x.addressable_shards[0].data.shape[0] for x in experts] == [2] * 12


def test_a_killed_run_resumes_bit_for_bit(images, tmp_path):
    overrides = {
        "data.path": images,
        "train.steps": 300,
        "train.eval_every": 70,
        "train.checkpoint_every": 50,
    }
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    with start_command(*train_args(broken, overrides)) as process:
        while not (broken / "checkpoints" / "50").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert not (broken / "checkpoints" / "300").exists()

    assert run_command(*train_args(broken, overrides)) == run_command(
        *train_args(unbroken, overrides)
    )
    assert metric_rows(broken) == metric_rows(unbroken)
    assert_trees_identical(last_params(broken), last_params(unbroken))


def test_divergence_ends_the_command_and_spares_the_checkpoints(trained, train):
    before = snapshot(trained / "checkpoints")
    message = train(trained, {"train.steps": 30, "optimizer.learning_rate": 1e30}, status=1)
    assert "non-finite at step 22" in message
    assert snapshot(trained / "checkpoints") == before


def test_starting_from_another_workdir(trained, train, tmp_path):
    two = write_classes(tmp_path / "two", colours=["blue", "red"])
    still = {"optimizer.learning_rate": 1e-30, "train.steps": 1}
    train(tmp_path / "new", {"data.path": two, "init.from_workdir": trained, **still})
    got, source = last_params(tmp_path / "new"), last_params(trained)
    assert got.pop("head")["kernel"].shape == (16, 2)
    del source["head"]
    assert_trees_close(got, source, 1e-20)


@pytest.mark.parametrize("name", ["workdir_format_1", "workdir_format_1_finetuned"])
def test_a_workdir_of_format_1_still_opens(name, tmp_path):
    predictor = gatework.load(REFERENCE / name)
    swatches = [np.full((8, 8, 3), colour, np.uint8) for colour in COLOURS.values()]
    want = json.loads((REFERENCE / f"{name}.json").read_text())
    assert predictor.predict(swatches) == [pytest.approx(answer, abs=1e-5) for answer in want]

    # A workdir knows its data by its bytes, and another Pillow would write these images otherwise.
    shutil.unpack_archive(REFERENCE / "workdir_format_1_images.zip", images := tmp_path / "images")
    config, steps = predictor.config, predictor.config.train.steps
    configs.override(config, {"data.path": images, "train.steps": steps + 1})
    workdir = shutil.copytree(REFERENCE / name, tmp_path / "run")
    assert gatework.train(config, workdir)["step"] == steps + 1
    assert metric_rows(workdir)[:-1] == metric_rows(REFERENCE / name)
    assert not (workdir / "damaged").exists()


@pytest.mark.parametrize("name", [name for name in configs.bundled() if name.startswith("vmoe/")])
def test_bundled_configs_build(name):
    config, mesh = configs.load(name), meshes.for_training(1)
    if config.init.from_workdir is None:
        config.init.from_workdir = "source"
        tasks.find(config).inherit(config, configs.load("vmoe/mnist5k"))
    classes = {"classes.json": json.dumps([str(i) for i in range(18_291)]).encode()}
    params = meshes.abstract_params(
        tasks.resolve(config, None).build_model(config, classes, mesh), mesh
    )
    assert params["head"]["bias"].shape == (18_291,)
    assert config.train.batch_size % (max(8, config.mesh.expert) * config.model.group_images) == 0
    # The paper's counts, in millions, for JFT's classes. Its 15B model had another head than
    # this one of 26 million, of unknown size.
    published = {"vmoe/l16": (3446.0, 0.1), "vmoe/h14": (7160.8, 0.1), "vmoe/15b": (14705.1, 26)}
    if name in published:
        millions = sum(leaf.size for leaf in jax.tree.leaves(params)) / 1e6
        assert millions == pytest.approx(published[name][0], abs=published[name][1])


def test_the_demos_data():
    pytest.importorskip("mlxtend", reason="needs the extra 'demo'")
    config = configs.load("vmoe/mnist5k")
    data = tasks.resolve(config, None).open_data(config, None)
    counts = {s: sum(batch.mask.sum() for batch in data.eval_batches(s, 1)) for s in data.splits}
    assert counts == {"train": 3500, "val": 500, "test": 1000}


def test_no_checkpoint_is_written_where_it_could_not_be_read(command, train, trained, tmp_path):
    folder = tmp_path / "runs [old]"
    assert "square brackets" in train(folder / "a", status=2)
    assert "square brackets" in command("import", "vmoe", "any", "--workdir", folder, status=2)
    assert not folder.exists()
    assert command("eval", "--workdir", trained.rename(folder))[0]["accuracy"] == 1
