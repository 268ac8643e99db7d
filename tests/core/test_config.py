"""Configs, and the optimizer that they describe."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees_close

from gatework import cli
from gatework import config as configs
from gatework.training.optimizer import build_optimizer, build_schedule


def test_the_command_lists_bundled_configs(capsys):
    assert cli.main(["configs"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert {"vmoe/mnist5k", "vmoe/images", "vmoe/fashion_mnist", "vmoe/cifar10"} <= lines.keys()


def test_overrides_follow_the_fields_type():
    config = configs.load("vmoe/images")
    texts = {
        "data.path": "2024",
        "optimizer.learning_rate": "1",
        "augment.flip": "TRUE",
        "model.train_capacity_factor": "None",
        "model.capacity_factor": "5e-1",
    }
    configs.override(config, texts)
    got = [config[key] for key in texts]
    assert list(map(repr, got)) == ["'2024'", "1.0", "True", "None", "0.5"]


def users_file(tmp_path, start, line):
    (file := tmp_path / "mine.py").write_text(
        f"from gatework import config\ndef get_config():\n c = config.{start}\n {line}\n return c\n"
    )
    return str(file)


def test_a_users_file(tmp_path):
    config = configs.load(users_file(tmp_path, "load('vmoe/cifar10')", "c.train.steps = 7"))
    assert (config.train.steps, config.data.image_size) == (7, 32)


def test_a_typo_in_a_users_file(tmp_path):
    with pytest.raises(ValueError, match=r'mine\.py, line 4: .*Did you mean "steps"'):
        configs.load(users_file(tmp_path, "load('vmoe/cifar10')", "c.train.step = 7"))
    with pytest.raises(ValueError, match=r"'train\.step' is unknown. Did you mean train\.steps"):
        configs.check(configs.load(users_file(tmp_path, "defaults()", "c.train.step = 7")), {})


@pytest.mark.parametrize("name", ["vmoe/mnist", "mnist5k"])
def test_a_mistyped_name(name):
    with pytest.raises(ValueError, match="Did you mean vmoe/mnist5k"):
        configs.load(name)


@pytest.mark.parametrize(
    ("name", "at_a_third"), [("cosine", 0.75), ("linear", 2 / 3), ("constant", 1)]
)
def test_schedules(name, at_a_third):
    options = configs.defaults().optimizer
    options.update(schedule=name, learning_rate=1.0, warmup=0.1)
    schedule = build_schedule(options, 100)
    assert [schedule(s) for s in (0, 10, 40)] == pytest.approx([1 / 11, 1, at_a_third])
    assert build_schedule(options, 1)(0) == 1


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_optimizer_clips_and_decays_kernels_only(name):
    options = configs.defaults().optimizer
    options.update(name=name, weight_decay=0.5, clip_norm=1.0)
    optimizer = build_optimizer(options, optax.constant_schedule(0.1))
    params = {"kernel": jnp.ones((1, 1)), "bias": jnp.ones((1, 1))}
    gradient = {"kernel": jnp.full((1, 1), 3.0), "bias": jnp.full((1, 1), 4.0)}
    updates, _ = optimizer.update(gradient, optimizer.init(params), params)
    kernel, bias = (1, 1) if name == "adamw" else (0.6, 0.8)
    want = {"kernel": np.array([[-0.1 * (kernel + 0.5)]]), "bias": np.array([[-0.1 * bias]])}
    assert_trees_close(updates, want, 1e-5)
