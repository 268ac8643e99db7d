"""The task "vmoe": reads a config into image batches and a classifier.

`configs/vmoe/images.py` explains each field.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast
from xml.etree.ElementTree import Element

from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework import config as configs
from gatework import targets
from gatework.config import COUNT, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, TEXT, between, one_of
from gatework.data.splitting import held_out_shares
from gatework.task import Assets, DataRecord, Labelled
from vmoe_jax import dial, exported
from vmoe_jax.classifier import CLASSES, Classifier
from vmoe_jax.data.batches import Batch, ImageBatches, shapes
from vmoe_jax.data.dataset import Known, open_dataset
from vmoe_jax.data.transforms import RESAMPLING, RESIZING, Augmentation, Framing
from vmoe_jax.hardware import Target
from vmoe_jax.layers import ACTIVATIONS
from vmoe_jax.moe import ROUTERS
from vmoe_jax.trial import trial as trial
from vmoe_jax.vit import SIZES, VMoE

rules = {
    "data.image_size": COUNT,
    "data.channels": one_of(1, 3),
    "data.crop_fraction": between(0.01, 1),
    "data.resize": one_of(*RESIZING),
    "data.resample": one_of(*RESAMPLING),
    "data.planned_classes": COUNT,
    "data.val_fraction": FRACTION,
    "data.test_fraction": FRACTION,
    "augment.min_area": between(0.01, 1),
    "augment.shift": NON_NEGATIVE,
    "augment.flip": FLAG,
    "augment.randaugment_layers": NON_NEGATIVE,
    "augment.randaugment_magnitude": between(0, 30),
    "augment.mixup": NON_NEGATIVE,
    "model.size": one_of(*SIZES),
    **{f"model.{field}": COUNT.or_none() for field in SIZES["S"]},
    "model.patch_size": COUNT,
    "model.placement": TEXT,
    "model.pooling": TEXT,
    "model.pre_logits": COUNT.or_none(),
    "model.activation": one_of(*ACTIVATIONS),
    "model.epsilon": POSITIVE,
    "model.router": one_of(*ROUTERS),
    "model.renormalise": FLAG,
    "model.slots_per_expert": COUNT,
    "model.num_experts": COUNT,
    "model.k": COUNT,
    "model.capacity_factor": POSITIVE.or_none(),
    "model.train_capacity_factor": POSITIVE.or_none(),
    "model.batch_priority": FLAG.or_none(),
    "model.group_images": COUNT,
    "model.inference_group_images": COUNT.or_none(),
    "model.noise_std": NON_NEGATIVE,
    "model.importance_weight": NON_NEGATIVE,
    "model.load_weight": NON_NEGATIVE,
    "model.gshard_weight": NON_NEGATIVE,
    "model.dropout_rate": FRACTION,
    "model.expert_dropout_rate": FRACTION.or_none(),
    "loss.name": one_of("softmax", "sigmoid"),
    "compute.dtype": one_of("float32", "bfloat16").or_none(),
    "compute.attention": TEXT.or_none(),
    "compute.layout": TEXT.or_none(),
    "compute.remat": FLAG,
}

later_fields = {
    "data.resize": "crop",
    "data.resample": "bilinear",
    "data.planned_classes": 10,
    "model.activation": "gelu_tanh",
    "model.epsilon": 1e-6,
    "model.router": "top_k",
    "model.renormalise": False,
    "model.slots_per_expert": 4,
    "model.inference_group_images": None,
    "loss.name": "softmax",
}

sweep, export_fields, program = dial.sweep, exported.export_fields, exported.program


def guess_assets(config: ConfigDict) -> Assets:
    """See `gatework.task.Plannable`."""
    return {CLASSES: json.dumps(list(map(str, range(config.data.planned_classes)))).encode()}


def batch_shapes(config: ConfigDict, devices: int) -> Batch:
    """See `gatework.task.Plannable`."""
    return shapes(config.train.batch_size, _framing(config))


def inherit(config: ConfigDict, earlier: ConfigDict) -> None:
    """See `gatework.task.Inheriting`. A field is open if it is None and may not stay so."""
    ours, theirs = configs.flatten(config), configs.flatten(earlier)
    if theirs.get("model.placement") == "dense":
        theirs["model.renormalise"] = True  # Any experts will be copies of its MLPs.
        if ours.get("model.num_experts") or ours.get("model.router"):
            theirs["model.placement"] = "every-2"
    unset = [key for key in rules if key in ours and ours[key] is None and key in theirs]
    sized = [f"model.{field}" for field in SIZES["S"]] if "model.size" in unset else []
    open_keys = [key for key in unset if key in sized or not rules[key].accepts(None)]
    configs.override(config, {key: theirs[key] for key in open_keys})


def labelled_examples(config: ConfigDict) -> tuple[Mapping[str, Labelled], Sequence[str]]:
    """See `gatework.task.Probeable`."""
    data = open_dataset(config.data.path, config.data.tfds_dir, held_out_shares(config.data), None)
    return cast(Mapping[str, Labelled], data.splits), data.classes


def open_data(config: ConfigDict, trained_on: DataRecord | None) -> ImageBatches:
    """See `gatework.task.Task`."""
    held_out = held_out_shares(config.data)
    known = None
    if trained_on:
        classes = json.loads(trained_on.assets[CLASSES])
        known = Known(classes, trained_on.fingerprint, trained_on.data_index)
    dataset = open_dataset(config.data.path, config.data.tfds_dir, held_out, known)
    assets = {CLASSES: json.dumps(dataset.classes).encode()}
    augment = config.augment.to_dict()
    del augment["mixup"]  # It happens on the devices.
    return ImageBatches(
        dataset.splits,
        DataRecord(assets, dataset.fingerprint, dataset.data_index),
        Augmentation(_framing(config), **augment),
        seed=config.seed,
        batch_size=config.train.batch_size,
        eval_batch_size=config.train.eval_batch_size,
        eval_group=config.model.inference_group_images or config.model.group_images,
        remote=dataset.remote,
    )


def reopen_data(config: ConfigDict, saved: DataRecord) -> ImageBatches:
    """See `gatework.task.Resumable`. Files that have not changed are not read again."""
    return open_data(config, saved)


def build_model(config: ConfigDict, assets: Assets, mesh: Mesh) -> Classifier:
    """See `gatework.task.Task`."""
    classes = json.loads(assets[CLASSES])
    fields = config.model.to_dict()
    for field, value in SIZES[fields.pop("size")].items():
        fields[field] = fields[field] or value
    if re.fullmatch(r"[\d,() ]+", fields["placement"]):
        fields["placement"] = tuple(map(int, re.findall(r"\d+", fields["placement"])))
    if config.data.image_size % config.model.patch_size:
        raise ValueError(
            f"data.image_size is {config.data.image_size}, so patches would not cover it; use a "
            f"multiple of model.patch_size, which is {config.model.patch_size}."
        )
    fields["activation"] = ACTIVATIONS[fields["activation"]]
    if sigmoid := config.loss.name == "sigmoid":
        fields["head_bias"] = -math.log(len(classes) or 1)  # Each class starts at about its prior.
    chip = targets.of_mesh(mesh)
    fields["target"] = Target(chip.platform, chip.fast_dtypes, chip.has_cudnn)
    network = VMoE(num_classes=len(classes), mesh=mesh, **fields, **config.compute.to_dict())
    mixup, batch_size = config.augment.mixup, config.train.eval_batch_size
    return Classifier(network, mesh, classes, _framing(config), mixup, batch_size, sigmoid, _page)


def _page(*arguments: Any) -> Iterator[Element]:
    from vmoe_jax.analysis import page  # It loads matplotlib, which other commands do without.

    return page.contents(*arguments)


def _framing(config: ConfigDict) -> Framing:
    data = config.data
    return Framing(data.image_size, data.channels, data.crop_fraction, data.resize, data.resample)
