"""`gatework plan`, and the split of parameters that it advises."""

import types

import jax
import numpy as np
import pytest
from helpers import TINY
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gatework
from gatework import jaxprs, targets
from gatework import mesh as meshes
from gatework.planning import gpu_compiler


def config_of(name, **fields):
    config = gatework.config.load(name)
    gatework.config.override(config, {key.replace("__", "."): x for key, x in fields.items()})
    return config


def test_the_command_counts_a_trained_runs_parameters(command, trained, images):
    flags = [f"--config.{key}={value}" for key, value in (TINY | {"data.path": images}).items()]
    (plan,) = command("plan", "--config=vmoe/images", "--devices=8", *flags)
    count = sum(leaf.size for leaf in jax.tree.leaves(gatework.load(trained).params))
    assert plan["parameters"] == count
    assert plan["memory_per_device"]["parameters"] == 4 * count
    assert plan["fits"] and not plan["advice"] and plan["all_to_all_bytes_per_device"] == 0


@pytest.mark.parametrize(("devices", "chip"), [(8, "v4"), (256, "h100")])
def test_the_exchange_is_that_of_the_buffers_on_any_number_of_devices(devices, chip):
    fields = {"model__depth": 2, "model__placement": "0", "train__batch_size": 16 * devices}
    plan = gatework.plan(config_of("vmoe/s32_imagenet", **fields), devices, chip)
    slots = 2 * 108  # For two groups of 8 images of 50 tokens: 400 * 2 * 1.05 / 8, padded to 4.
    # Rows of bfloat16 go there and back in each pass; the forward pass adds their dropout seeds.
    assert plan["all_to_all_bytes_per_device"] == 8 * slots * (4 * 512 * 2 + 8)


def test_a_config_that_does_not_fit_gets_advice_that_works():
    fields = {"model__depth": 2, "model__width": 8192, "model__mlp_dim": 32768, "mesh__expert": 1}
    plan = gatework.plan(config_of("vmoe/images", train__batch_size=512, **fields), 64, "v4")
    assert not plan["fits"]
    assert plan["advice"][0].startswith("Raise mesh.expert to 8")
    fields |= {"mesh__expert": 8, "mesh__shard_params": True}
    better = gatework.plan(config_of("vmoe/images", train__batch_size=512, **fields), 64, "v4")
    assert better["fits"]
    assert better["memory_per_device"]["parameters"] == pytest.approx(plan["parameters"] / 16, 0.01)


@pytest.mark.parametrize(
    ("name", "chip"),
    [("skim/sst2", "v6e"), ("skim/squad_bidaf", "v5e"), ("convs2s/multi30k", "h100")],
)
def test_the_other_families_split_their_work_evenly(name, chip):
    one, many = (gatework.plan(config_of(name), devices, chip) for devices in (1, 2))
    assert many["flops_per_device"] == pytest.approx(one["flops_per_device"] / 2, rel=0.1)
    assert many["memory_per_device"]["working"] < one["memory_per_device"]["working"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=vmoe/15b", "--devices=8"], "mesh.expert is 32, which does not divide the 8"),
        (["--config=vmoe/images", "--devices=0"], "devices is 0"),
        (["--config=vmoe/images", "--devices=256"], "batch of 64 cannot be split over 256"),
        (["--config=vmoe/images", "--devices=1", "--chip=v9"], "chip is 'v9'; use one of v4"),
        (["--config=vmoe/images", "--compile"], "needs a GPU as --chip: t4, a100, h100"),
        (["--config=vmoe/finetune", "--devices=1"], "Or set init.from_workdir"),
    ],
    ids=str,
)
def test_mistakes(command, arguments, message):
    assert message in command("plan", *arguments, status=2)


def test_a_jax_that_needs_a_driver_for_cudnn_is_named():
    def refuse():
        raise jax.errors.JaxRuntimeError("deviceless cuDNN compilation is not enabled")

    with pytest.raises(ValueError, match="Install the extra 'gpu-compile'"):
        gpu_compiler.compiled(types.SimpleNamespace(compile=refuse))


def test_compiling_without_the_extra_names_it(command, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    arguments = "--config=vmoe/images", "--chip=t4", "--compile"
    assert "the extra 'gpu-compile'" in command("plan", *arguments, status=2)


@pytest.mark.parametrize(("dtype", "peak"), [(None, 312e12), ("float32", 19.5e12)])
def test_the_hours_and_the_input_rate_follow_from_the_dtype_s_peak(dtype, peak):
    fields = {"model__depth": 2, "model__placement": "dense", "compute__dtype": dtype}
    config = config_of("vmoe/b16_cifar10", mesh__expert=1, **fields)
    plan = gatework.plan(config, 1, "a100")
    seconds = plan["flops_per_device"] / (0.4 * peak)
    assert plan["hours"] == pytest.approx(1000 * seconds / 3600, rel=0.01)
    assert plan["examples_per_second"] == pytest.approx(1024 / seconds, rel=0.01)
    assert not plan["compiled"] and plan["memory_per_device"]["usable"] == 31_724_126_208


def test_flops_count_loops_and_devices():
    def program(x, w):
        local = jax.shard_map(
            jax.numpy.dot, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")
        )
        return jax.lax.scan(lambda x, _: (local(x, w), None), x, length=5)[0] @ w

    mesh = meshes.abstract(4, 1, targets.CPU)
    jaxpr = jax.make_jaxpr(program)(np.ones((8, 3), "f4"), np.ones((3, 3), "f4")).jaxpr
    assert jaxprs.matmul_flops(jaxpr) == 6 * 2 * 8 * 3 * 3


@pytest.mark.parametrize(
    ("shape", "spec", "shard"),
    [
        ((1408, 16, 88), P(), (44, 16, 11)),
        ((32, 1408, 6400), P("expert"), (1, 1408, 800)),
        ((7, 24), P(), (7, 3)),
        ((1024,), P(), (1024,)),
    ],
)
def test_a_parameter_is_split_as_far_as_its_shape_allows(shape, spec, shard):
    param = jax.ShapeDtypeStruct(
        shape, "f4", sharding=NamedSharding(meshes.abstract(256, 32, targets.CPU), spec)
    )
    assert meshes.spread(param).sharding.shard_shape(shape) == shard
