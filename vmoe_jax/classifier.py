"""Image classification around `VMoE`: the loss, evaluation and prediction.

Axes: B images, C classes.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from PIL import Image

from gatework import classification
from gatework.prefetch import prefetch
from gatework.task import Metrics, Params
from vmoe_jax.data.batches import Batch, framed_batches
from vmoe_jax.data.photos import FOLDERS, Photo
from vmoe_jax.data.transforms import Framing
from vmoe_jax.experts.sharding import partition_specs
from vmoe_jax.vit import Output, VMoE

_DIAL = ("capacity_factor", "k", "batch_priority")


@dataclasses.dataclass(frozen=True)
class Classifier:
    """The `gatework.task.Model` of image classification.

    Attributes:
        network: the model, with its mesh.
        mesh: the devices.
        classes: the name of each logit.
        framing: how an image becomes pixels.
        mixup: concentration of mixup's Beta distribution; 0 turns it off.
        batch_size: images per batch in prediction.
    """

    network: VMoE
    mesh: Mesh
    classes: Sequence[str]
    framing: Framing
    mixup: float
    batch_size: int

    def init(self, key: jax.Array) -> Params:
        images = jnp.zeros((1, self.framing.size, self.framing.size, self.framing.channels))
        return self.network.init(key, images)["params"]

    def partition_specs(self, params: Params) -> Any:
        return partition_specs(params)

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        group, devices = self.network.group_images, self.mesh.size
        if len(batch.labels) % (group * devices):
            raise ValueError(
                f"train.batch_size is {len(batch.labels)}, but each of {devices} device(s) needs "
                f"whole groups of model.group_images={group}; use a multiple of {group * devices}."
            )
        routing_key, dropout_key, mixup_key = jax.random.split(key, 3)
        images, targets = _scaled(batch.images), jax.nn.one_hot(batch.labels, len(self.classes))
        if self.mixup:
            images, targets = mix_within_groups(mixup_key, images, targets, self.mixup, group)
        rngs = {"routing": routing_key, "dropout": dropout_key}
        logits, _, aux = _apply(self.network, params, images, train=True, rngs=rngs)
        metrics = {"accuracy": (logits.argmax(-1) == batch.labels).mean()}
        if len(aux.dropped):
            metrics |= {"balance_loss": aux.loss, "dropped": aux.dropped.mean()}
        return optax.softmax_cross_entropy(logits, targets).mean() + aux.loss, metrics

    def evaluate(self, params: Params, batches: Iterable[Batch]) -> Metrics:
        results = [(b.labels, b.mask, *_classify(self.network, params, b)) for b in batches]
        labels, mask, predictions, _, losses = map(np.concatenate, zip(*results, strict=True))
        return {
            "loss": float(losses[mask].mean(dtype=np.float64)),
            **classification.metrics(labels[mask], predictions[mask], self.classes),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["accuracy"]

    def read_inputs(self, files: Sequence[str]) -> list[str]:
        if not files:
            raise ValueError("Name the image files or folders to classify.")
        return FOLDERS.find(files)

    def predict(self, params: Params, inputs: Iterable[Photo], **dial: Any) -> Iterator[Metrics]:
        if unknown := sorted(dial.keys() - _DIAL):
            raise ValueError(f"V-MoE has no dial {unknown[0]!r}; use {', '.join(_DIAL)}.")
        if isinstance(inputs, np.ndarray) and inputs.ndim == 3 and inputs.shape[-1] <= 4:
            inputs = [inputs]  # One colour image, not a stack of grey ones a few pixels wide.
        photos = [inputs] if isinstance(inputs, Image.Image) else list(inputs)
        if not photos:
            return
        network = self.network.clone(**dial)
        examples = grain.MapDataset.source([(photo, 0) for photo in photos])
        batches = framed_batches(
            examples, self.framing, self.batch_size, network.group_images, self.mesh.size
        )
        remaining = iter(photos)
        for batch in prefetch(batches.__getitem__, range(len(batches)), self.mesh):
            predictions, probabilities, _ = jax.device_get(_classify(network, params, batch))
            # `remaining` comes last: `zip` must not draw from it once the batch has run out.
            for index, probability, photo in zip(
                predictions, probabilities, remaining, strict=False
            ):
                file = {"file": os.fspath(photo)} if isinstance(photo, str | os.PathLike) else {}
                yield {**file, "label": self.classes[index], "probability": float(probability)}


def mix_within_groups(
    key: jax.Array, images: jax.Array, targets: jax.Array, concentration: float, group: int
) -> tuple[jax.Array, jax.Array]:
    """Mixup (Zhang et al. 2017) of each image with the one before it in its group.

    A group never spans devices, so this needs no traffic and is the same on any number of them.
    """
    share = jax.random.beta(key, concentration, concentration, (len(images) // group, group, 1))
    share = jnp.maximum(share, 1 - share)  # An image stays mostly itself.

    def mix(rows: jax.Array) -> jax.Array:
        grouped = rows.reshape(*share.shape[:2], -1)
        return (share * grouped + (1 - share) * jnp.roll(grouped, 1, axis=1)).reshape(rows.shape)

    return mix(images), mix(targets)


def _apply(network: VMoE, params: Params, images: jax.Array, **options: Any) -> Output:
    return cast(Output, network.apply({"params": params}, images, **options))


def _scaled(pixels: Any) -> jax.Array:
    return pixels.astype(jnp.float32) / 127.5 - 1


@functools.partial(jax.jit, static_argnums=0)
def _classify(network: VMoE, params: Params, batch: Batch) -> tuple[jax.Array, ...]:
    """Each image's most likely class, the probability of that, and the loss on its label."""
    logits = _apply(network, params, _scaled(batch.images), mask=batch.mask).logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return logits.argmax(-1), jax.nn.softmax(logits).max(-1), losses
