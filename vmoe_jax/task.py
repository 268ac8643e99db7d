"""The task "vmoe": reads a config into image batches and a classifier.

`configs/vmoe/images.py` explains each field.
"""

import json
import re

from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework.classification import held_out_shares
from gatework.config import COUNT, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, TEXT, between, one_of
from gatework.task import Assets, DataRecord
from vmoe_jax.classifier import Classifier
from vmoe_jax.data.batches import ImageBatches
from vmoe_jax.data.dataset import Known, open_dataset
from vmoe_jax.data.transforms import Augmentation, Framing
from vmoe_jax.vit import SIZES, VMoE

_CLASSES = "classes.json"

rules = {
    "data.image_size": COUNT,
    "data.channels": one_of(1, 3),
    "data.crop_fraction": between(0.01, 1),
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
    "model.num_experts": COUNT,
    "model.k": COUNT,
    "model.capacity_factor": POSITIVE.or_none(),
    "model.train_capacity_factor": POSITIVE.or_none(),
    "model.batch_priority": FLAG.or_none(),
    "model.group_images": COUNT,
    "model.noise_std": NON_NEGATIVE,
    "model.importance_weight": NON_NEGATIVE,
    "model.load_weight": NON_NEGATIVE,
    "model.gshard_weight": NON_NEGATIVE,
    "model.dropout_rate": FRACTION,
    "model.expert_dropout_rate": FRACTION.or_none(),
    "compute.dtype": one_of("float32", "bfloat16").or_none(),
    "compute.attention": TEXT.or_none(),
    "compute.layout": TEXT.or_none(),
    "compute.remat": FLAG,
}


def open_data(config: ConfigDict, trained_on: DataRecord | None) -> ImageBatches:
    """See `gatework.task.Task`."""
    held_out = held_out_shares(config.data)
    known = trained_on and Known(json.loads(trained_on.assets[_CLASSES]), trained_on.fingerprint)
    dataset = open_dataset(config.data.path, config.data.tfds_dir, held_out, known)
    augment = config.augment.to_dict()
    del augment["mixup"]  # It happens on the devices.
    return ImageBatches(
        dataset.splits,
        DataRecord({_CLASSES: json.dumps(dataset.classes).encode()}, dataset.fingerprint),
        Augmentation(_framing(config), **augment),
        seed=config.seed,
        batch_size=config.train.batch_size,
        eval_batch_size=config.train.eval_batch_size,
        group_images=config.model.group_images,
    )


def build_model(config: ConfigDict, assets: Assets, mesh: Mesh) -> Classifier:
    """See `gatework.task.Task`."""
    classes = json.loads(assets[_CLASSES])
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
    network = VMoE(num_classes=len(classes), mesh=mesh, **fields, **config.compute.to_dict())
    return Classifier(
        network, mesh, classes, _framing(config), config.augment.mixup, config.train.eval_batch_size
    )


def _framing(config: ConfigDict) -> Framing:
    return Framing(config.data.image_size, config.data.channels, config.data.crop_fraction)
