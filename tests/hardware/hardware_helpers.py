"""What the tests of accelerators share."""

import collections
import math
import re
import types

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gatework
from convs2s import SearchOptions, search
from gatework import mesh as meshes
from gatework import task as tasks
from skim import classifier as text_classifier
from skim.qa import answerer

DEVICES = {
    "t4": ("gpu", "Tesla T4", "cuda 12090", "7.5"),
    "v100": ("gpu", "Tesla V100-SXM2-16GB", "cuda 12090", "7.0"),
    "l4": ("gpu", "NVIDIA L4", "cuda 12090", "8.9"),
    "h100": ("gpu", "NVIDIA H100 80GB HBM3", "cuda 12090", "9.0"),
    "b200": ("gpu", "NVIDIA B200", "cuda 13000", "10.0"),
    "mi300": ("gpu", "AMD Instinct MI300X", "rocm 6", "gfx942"),
    "v3": ("tpu", "TPU v3", "libtpu", None),
    "v5e": ("tpu", "TPU v5 lite", "libtpu", None),
    "cpu": ("cpu", "cpu", "cpu", None),
}


def pretend_to_be_on(monkeypatch, name):
    """Makes JAX's default device look like another. Returns that device."""
    platform, kind, version, capability = DEVICES[name]
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(platform=platform, device_kind=kind, client=client)
    if capability:
        device.compute_capability = capability
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    return device


def config_of(name, fields=()):
    """A bundled config. The one that leaves its architecture open takes that of B/16."""
    config = gatework.config.load(name)
    if name == "vmoe/finetune":
        tasks.find(config).inherit(config, gatework.config.load("vmoe/b16_imagenet21k"))
    gatework.config.override(config, dict(fields))
    return config


def traced_inference(sketch):
    """Traces the program that `eval` and `predict` would run on the devices of a sketch."""
    config, model, stepper, batch = sketch
    mesh, network, params = stepper.mesh, model.network, stepper.whole_params

    def by_row(tree):
        return jax.tree.map(lambda x: meshes.placed(x, meshes.batch_sharding(mesh)), tree)

    if config.task == "vmoe":
        return model._classifier().trace(network, params, by_row(batch))
    if config.task == "skim":
        memory = jax.eval_shape(network.blank, batch.lengths)
        tokens = jax.ShapeDtypeStruct((len(batch.lengths), text_classifier.PIECE), np.int32)
        return model._read_piece.trace((params, 0.5), by_row((memory, tokens, batch.lengths)))
    if config.task == "skim_qa":
        find = meshes.row_by_row(answerer._find, mesh, network, model.max_answer_words)
        return find.trace((params, 0.5), by_row(batch))
    # The search runs on each device by itself, so give it a sketch of one.
    source = jax.ShapeDtypeStruct((32, 64), np.int32, sharding=NamedSharding(mesh, P()))
    return jax.jit(lambda p, s: search(network, {"params": p}, s, SearchOptions())).trace(
        params, source
    )


def multiplied_in(lowered):
    """For a StableHLO program, the share of its matmuls' FLOPs that is multiplied in each way.

    The ways are "bfloat16", "float32", and "rounded": float32 operands at the default precision,
    which is TF32 on a recent GPU and bfloat16 on a TPU. Loops are counted once.
    """
    flops = collections.Counter()
    for line in lowered.as_text().splitlines():
        if "stablehlo.dot_general" not in line:
            continue
        left, right, result = (text.split("x") for text in re.findall(r"tensor<(\w+)>", line)[-3:])
        axes = re.findall(r"\d+", re.search(r"contracting_dims = \[(.*?)\]", line)[1])
        count = math.prod(int(left[int(axis)]) for axis in axes) * math.prod(map(int, result[:-1]))
        if left[-1] == right[-1] == "bf16" or "lhs_precision_type = bf16" in line:
            flops["bfloat16"] += count
        else:
            flops["float32" if "HIGHEST" in line else "rounded"] += count
    return {way: count / flops.total() for way, count in flops.items()}
