"""XLA's real GPU compiler takes every bundled config. Nothing here runs on a GPU."""

import hashlib
import importlib.util
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import question_helpers
import skim_helpers
from fconv_helpers import SMALL, toy_pairs, write_pairs
from hardware_helpers import config_of, pretend_to_be_on, traced_inference
from helpers import train_args
from jax.sharding import SingleDeviceSharding

import gatework
import vmoe_jax
from gatework import targets
from gatework.planning import gpu_compiler, planner

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the extra 'gpu-compile'"
    ),
]

GPUS = ["t4", "a100", "h100"]


@pytest.fixture(autouse=True)
def no_cache():
    """JAX would warn that it cannot load a program without its devices."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.experimental.compilation_cache.compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    jax.experimental.compilation_cache.compilation_cache.reset_cache()


def shallow(name):
    """A bundled config with fewer layers, of which each kind remains; and its devices."""
    config = config_of(name)
    if config.task == "vmoe":
        gatework.config.override(config, {"model.depth": 3, "model.placement": "0,2"})
    elif config.task == "skim_qa":
        config.model.layers = 1
    elif "wmt" in name:
        shape = gatework.task.find(config)._configured_architecture(config.model)
        for side in ("encoder", "decoder"):
            config.model[side] = str([tuple(kind) for kind in dict.fromkeys(getattr(shape, side))])
    return config, 8 if "wmt" in name else 4 * config.mesh.expert if config.mesh.expert > 1 else 1


_COMPILED = {}


def compiled(traced, chip):
    """Configs that differ only in their data often come to the same program."""
    lowered = traced.lower()
    key = chip, hashlib.sha256(lowered.as_text().encode()).digest()
    if key not in _COMPILED:
        program = lowered.compile()
        _COMPILED[key] = "fmha" in program.as_text(), program.memory_analysis().temp_size_in_bytes
    return _COMPILED[key]


@pytest.mark.parametrize("name", gatework.config.bundled())
@pytest.mark.parametrize("chip", GPUS)
def test_every_config_trains_and_infers(chip, name):
    config, devices = shallow(name)
    target = targets.named(chip)
    sketch = planner.sketch(config, devices, target, compile=True)
    uses_cudnn, working = compiled(sketch.stepper.trace(sketch.batch), chip)
    assert uses_cudnn == (config.task == "vmoe" and chip != "t4")
    # Without the compiler, `plan` must err on the safe side.
    assert gatework.plan(config, devices, chip)["memory_per_device"]["working"] >= working

    if config.task == "convs2s":
        sketch = planner.sketch(config, 1, target, compile=True)
    assert compiled(traced_inference(sketch), chip)[0] == uses_cudnn


@pytest.mark.parametrize("name", gatework.config.bundled())
def test_every_config_lowers_for_a_tpu(name):
    config, devices = shallow(name)
    assert gatework.plan(config, devices, "v5p")["fits"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model.router": "expert_choice"},
        {"model.router": "soft", "model.pooling": "attention"},
        {"model.train_capacity_factor": None, "mesh.shard_params": True},
        {"compute.remat": True, "train.accumulate": 2},
    ],
    ids=str,
)
def test_the_options_that_no_bundled_config_has(fields):
    config = config_of("vmoe/b16_cifar10", {"model.depth": 2, "model.placement": "0"} | fields)
    assert gatework.plan(config, 8, "a100", compile=True)["fits"]


@pytest.mark.parametrize("name", ["skim/imdb", "skim/squad_attention", "convs2s/multi30k"])
def test_no_gpu_gathers_the_rows_of_the_others(name):
    _, _, stepper, batch = planner.sketch(shallow(name)[0], 8, targets.named("a100"), compile=True)
    assert "all-gather" not in stepper.trace(batch).lower().compile().as_text()


@pytest.mark.parametrize(("chip", "dtype"), [("h100", None), ("t4", None), ("t4", "bfloat16")])
def test_a_module_with_a_class_token_in_a_user_s_code(monkeypatch, chip, dtype):
    (device,) = jax.experimental.topologies.get_topology_desc(
        platform="cuda",
        target_config=gpu_compiler._description(targets.named(chip)),
        topology="1x1x1",
    ).devices
    pretend_to_be_on(monkeypatch, chip)
    model = vmoe_jax.VMoE(3, 4, depth=2, width=64, mlp_dim=64, num_heads=2, dtype=dtype)
    images = jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.float32, sharding=SingleDeviceSharding(device))
    variables = jax.eval_shape(model.init, jax.random.key(0), images)
    gradient = jax.jit(jax.grad(lambda v, images: model.apply(v, images).logits.sum()))
    assert ("fmha" in gradient.lower(variables, images).compile().as_text()) == (chip == "h100")


@pytest.mark.parametrize("chip", ["t4", "h100"])
@pytest.mark.parametrize("name", ["vmoe", "skim", "skim_qa", "convs2s"])
def test_what_check_times(name, chip, tmp_path):
    target = targets.named(chip)
    trial = gatework.task.installed()[name].load().trial(tmp_path, 1, target)
    choices = [{key: value} for key, values in trial.choices.items() for value in values]
    for fields in ({}, *choices):
        config = config_of(trial.config, {**trial.timed, **fields})
        plan = gatework.plan(config, 1, chip, compile=True)
        assert plan["compiled"] and plan["fits"], fields


@pytest.mark.parametrize("name", ["vmoe", "skim", "skim_qa", "convs2s"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_an_artifact_compiles_for_a_t4(name, dtype, command, images, tmp_path):
    run = tmp_path / "run"
    if name == "vmoe":
        arguments = train_args(run, {"data.path": images})
    elif name == "skim":
        table = skim_helpers.write_table(tmp_path / "reviews.csv", skim_helpers.reviews(50))
        arguments = skim_helpers.text_args(run, {"data.path": table})
    elif name == "skim_qa":
        file = question_helpers.write_squad(tmp_path / "qa.json", question_helpers.paragraphs(20))
        arguments = question_helpers.question_args(run, {"data.path": file})
    else:
        corpus = write_pairs(tmp_path / "corpus", "train", toy_pairs(50))
        arguments = train_args(run, {"data.path": corpus}, "convs2s/parallel", SMALL)
    command(*arguments, "--config.train.steps=1", "--config.data.val_fraction=0")
    gatework.export(run, tmp_path / "model.jax", overrides={"compute.dtype": dtype})

    artifact = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    (t4,) = gpu_compiler.devices(targets.named("t4"), 1)

    def on_the_t4(array):
        shape = [16 if jax.export.is_symbolic_dim(size) else size for size in array.shape]
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=SingleDeviceSharding(t4))

    inputs, _ = jax.tree.unflatten(artifact.in_tree, map(on_the_t4, artifact.in_avals))
    program = jax.jit(artifact.call).lower(*inputs).compile()
    assert ("bf16" in program.as_text()) == bool(dtype)


def test_the_command_needs_no_settings():
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    arguments = ["plan", "--config=convs2s/multi30k", "--devices=1", "--chip=a100", "--compile"]
    done = subprocess.run(
        [sys.executable, "-m", "gatework", *arguments], env=env, capture_output=True, text=True
    )
    assert '"compiled": true' in done.stdout and "Traceback" not in done.stderr, done.stderr


WITH_CUDNN_ON_TWO_GPUS = """
import gatework
from gatework import compilation

compilation.use_cache()
config = gatework.config.load("vmoe/images")
config.model.update(depth=1, placement="dense")
gatework.plan(config, 2, "a100", compile=True)
"""


def test_several_gpus_with_cudnn_have_the_same_cache_key_in_each_process(tmp_path):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", WITH_CUDNN_ON_TWO_GPUS], env=env, check=True)
    assert len(list(tmp_path.glob("jit__in_turn-*"))) == 1
