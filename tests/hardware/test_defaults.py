"""What each device gets by default, as far as lowering shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hardware_helpers import DEVICES, config_of, multiplied_in, pretend_to_be_on, traced_inference
from helpers import TINY, assert_trees_close

import convs2s
import skim
import vmoe_jax
from gatework import mesh as meshes
from gatework import targets
from gatework.planning import planner
from gatework.training.state import Stepper
from vmoe_jax import task

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", DEVICES)
def test_a_lone_module_sees_its_device_as_the_trainer_does(monkeypatch, name):
    target = targets.of_device(pretend_to_be_on(monkeypatch, name))
    assert ("bfloat16" in target.fast_dtypes) == (name not in ("cpu", "t4", "v100"))
    assert target.has_cudnn == (name in ("l4", "h100", "b200"))
    for family in (vmoe_jax, skim, convs2s):
        own = family.hardware.local_target()._asdict()
        wanted = {field: getattr(target, field) for field in own}
        assert own == wanted | ({"platform": "gpu"} if name == "mi300" else {})


@pytest.mark.parametrize(
    ("name", "dtype", "head_width", "kernel"),
    [
        ("h100", jnp.bfloat16, 64, "cudnn"),
        ("h100", jnp.float32, 64, "xla"),
        ("h100", jnp.bfloat16, 20, "xla"),
        ("t4", jnp.float32, 64, "xla"),
        ("t4", jnp.bfloat16, 64, "cpu"),
        ("mi300", jnp.bfloat16, 64, "xla"),
        ("v5e", jnp.bfloat16, 64, "xla"),
    ],
)
def test_the_attention_and_layout_of_accelerators(monkeypatch, name, dtype, head_width, kernel):
    pretend_to_be_on(monkeypatch, name)
    hardware = vmoe_jax.hardware
    assert hardware.attention_kernel(None, dtype, head_width, hardware.local_target()) == kernel
    assert hardware.expert_layout(None, hardware.local_target(), buffers_fill=False) == "buffers"


def lowered_gradient(family, dtype, platform):
    """Of a module as a user's own code would call it, with no target."""
    if family == "vmoe":
        sizes = {"depth": 2, "width": 64, "mlp_dim": 256, "num_heads": 2, "pre_logits": 8}
        module = vmoe_jax.VMoE(3, 4, **sizes, attention="xla", dtype=dtype)
        inputs = (np.zeros((8, 16, 16, 3), "f4"),)
    elif family == "skim":
        module = skim.SkimLSTM(128, 4, dtype=dtype)
        inputs = (np.zeros((8, 6, 128), "f4"),)
    else:
        shape = convs2s.Architecture("[(64, 3)]", "[(64, 3)]", True, 64, 64)
        module = convs2s.ConvS2S(50, 50, shape, dtype=dtype)
        inputs = (np.full((8, 6), 5),) * 2
    variables = jax.eval_shape(module.init, KEY, *inputs)

    def loss(variables):
        outputs = module.apply(variables, *inputs, train=True, rngs={"routing": KEY, "skim": KEY})
        return jnp.sin(jax.tree.leaves(outputs)[0]).sum()

    return jax.jit(jax.grad(loss)).trace(variables).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("family", ["vmoe", "skim", "convs2s"])
@pytest.mark.parametrize(
    ("name", "platform", "dtype"),
    [("v5e", "tpu", "float32"), ("h100", "cuda", "float32"), ("t4", "cuda", None)],
)
def test_float32_means_float32(monkeypatch, family, name, platform, dtype):
    pretend_to_be_on(monkeypatch, name)
    assert multiplied_in(lowered_gradient(family, dtype, platform)) == {"float32": 1}


@pytest.mark.parametrize("family", ["vmoe", "skim", "convs2s"])
def test_a_gpu_multiplies_in_bfloat16_in_both_passes(monkeypatch, family):
    pretend_to_be_on(monkeypatch, "h100")
    shares = multiplied_in(lowered_gradient(family, None, "cuda"))
    assert shares["bfloat16"] > 0.95 and "rounded" not in shares


SMALL = {"model.layers": 1, "data.max_train_tokens": 32}


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("vmoe/s32_imagenet", {"model.depth": 2, "model.placement": "0", "mesh.expert": 1}),
        ("vmoe/images", {"model.depth": 2, "model.router": "soft", "model.pooling": "attention"}),
        ("vmoe/images", {"model.depth": 2, "compute.layout": "tiles", "compute.attention": "cpu"}),
        ("skim/text", {"model.small_features": (10, 0), "loss.gamma": (0.1, 0.1)}),
        ("skim/text", {"jump.enabled": True}),
        ("skim/squad_bidaf", SMALL),
        ("convs2s/multi30k", {}),
    ],
    ids=str,
)
def test_no_task_lets_a_gpu_round_its_float32(name, fields, dtype):
    config = config_of(name, fields | {"compute.dtype": dtype})
    sketch = planner.sketch(config, 1, targets.named("a100"))
    for traced in (sketch.stepper.trace(sketch.batch), traced_inference(sketch)):
        shares = multiplied_in(traced.lower(lowering_platforms=("cuda",)))
        assert "rounded" not in shares
        assert ("bfloat16" in shares) == (dtype is None)


def test_the_one_program_of_an_accelerator_equals_the_two_of_a_cpu(images, monkeypatch):
    config = config_of("vmoe/images", TINY | {"data.path": images, "mesh.expert": 4})
    data, mesh = task.open_data(config, None), meshes.for_training(4)
    model = task.build_model(config, data.record.assets, mesh)

    def three_steps():
        stepper = Stepper(config, model, mesh)
        state = stepper.initial_state("", {})
        for index in range(3):
            batch = jax.device_put(data.train_batch(index), meshes.batch_sharding(mesh))
            state, metrics = stepper.step(state, batch, np.int32(index))
        return jax.device_get((state, metrics)), stepper._whole_step._cache_size()

    in_two, whole_programs = three_steps()
    assert whole_programs == 0
    monkeypatch.setattr(targets, "of_mesh", lambda mesh: targets.CHIPS["v5e"])
    in_one, whole_programs = three_steps()
    assert whole_programs == 1
    assert_trees_close(in_one, in_two, 1e-5)


@pytest.mark.parametrize("tokens", [5, 6])
def test_padding_for_cudnn_changes_nothing(monkeypatch, tokens):
    """XLA's attention stands in for cuDNN's, with the same arguments."""
    attention = jax.nn.dot_product_attention

    def stand_in(query, key, value, implementation, **options):
        assert implementation == "cudnn" and query.shape[1] == key.shape[1] == 6
        return attention(query, key, value, **options)

    def gradient(function):
        arrays = jax.random.normal(KEY, (3, 2, tokens, 2, 8))
        return jax.value_and_grad(lambda arrays: jnp.sin(function(*arrays)).sum())(arrays)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    with jax.numpy_rank_promotion("allow"):
        padded = gradient(vmoe_jax.attention._attend_with_cudnn)
    assert_trees_close(padded, gradient(attention), 1e-5)


def test_in_bfloat16_an_answer_hardly_depends_on_its_batch(optimised):
    fields = {"compute.dtype": "bfloat16", "compute.attention": "xla", "compute.layout": "buffers"}
    config = config_of("vmoe/mnist5k", fields | {"model.depth": 2})
    mesh = meshes.for_training(1, jax.devices()[:1])
    model = task.build_model(config, task.guess_assets(config), mesh)
    params = jax.jit(model.init)(KEY)
    images = list(np.random.default_rng(0).integers(0, 256, (128, 28, 28), np.uint8))
    alone = np.concatenate([model.encode(params, [image]).features for image in images[:16]])
    same = np.isclose(alone, model.encode(params, images).features[:16], atol=1e-5).all(1)
    assert same.mean() > 0.5
