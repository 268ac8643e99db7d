"""Image classification around `VMoE`: the loss, evaluation and prediction.

Axes: B images, C classes.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast
from xml.etree.ElementTree import Element

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from PIL import Image

from gatework import classification, compilation, hosts
from gatework.prefetch import prefetch
from gatework.task import Assets, Encoded, Metrics, Params
from vmoe_jax import transfer
from vmoe_jax.data.batches import Batch, everything, framed_batches
from vmoe_jax.data.photos import Photo
from vmoe_jax.data.source import FOLDERS
from vmoe_jax.data.transforms import Framing
from vmoe_jax.experts.sharding import partition_specs
from vmoe_jax.flops import count_flops
from vmoe_jax.moe import Aux
from vmoe_jax.vit import Output, VMoE, expert_blocks

CLASSES = "classes.json"  # The one asset of a workdir: the name of each logit.
BatchFunction = Callable[[VMoE, Params, Batch], Any]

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
        sigmoid: each class has a sigmoid and a loss of its own, in place of one softmax.
        page: draws what `explain` shows.
    """

    network: VMoE
    mesh: Mesh
    classes: Sequence[str]
    framing: Framing
    mixup: float
    batch_size: int
    sigmoid: bool
    page: Callable[..., Iterator[Element]]

    reads_stdin: ClassVar[bool] = False
    most_explained: ClassVar[int] = 256

    def init(self, key: jax.Array) -> Params:
        images = jnp.zeros((1, self.framing.size, self.framing.size, self.framing.channels))
        return self.network.init(key, images)["params"]

    def partition_specs(self, params: Params) -> Any:
        return partition_specs(params)

    def adapt(self, params: Params, assets: Assets) -> Params:
        network = self.network
        params = transfer.resize_positions(params, self.framing.size // network.patch_size)
        blocks = expert_blocks(network.placement, network.depth)
        params = dict(transfer.upcycle(params, blocks, network.num_experts))
        # A head is of use only for the same classes, on the same features.
        head, earlier = params.pop("head", None), json.loads(assets[CLASSES])
        same_classes = sorted(earlier) == sorted(self.classes)
        if head and same_classes and ("pre_logits" in params) == bool(network.pre_logits):
            order = np.array(classification.match_classes(self.classes, earlier, "The data"))
            params["head"] = jax.tree.map(lambda weight: weight[..., order], head)
        return params

    def check_parts(self, rows: int, parts: int) -> None:
        group, devices = self.network.group_images, self.mesh.size
        if rows % (group * devices * parts):
            each = f" in each of train.accumulate={parts} parts" if parts > 1 else ""
            raise ValueError(
                f"train.batch_size is {rows}, but each of {devices} device(s) needs whole groups "
                f"of model.group_images={group}{each}; use a multiple of {group * devices * parts}."
            )

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        routing_key, dropout_key, mixup_key = jax.random.split(key, 3)
        images, targets = scaled(batch.images), jax.nn.one_hot(batch.labels, len(self.classes))
        if self.mixup:
            group = self.network.group_images
            images, targets = mix_within_groups(mixup_key, images, targets, self.mixup, group)
        rngs = {"routing": routing_key, "dropout": dropout_key}
        logits, _, aux = _apply(self.network, params, images, train=True, rngs=rngs)
        metrics = {"accuracy": (logits.argmax(-1) == batch.labels).mean()}
        if blocks := expert_blocks(self.network.placement, self.network.depth):
            metrics |= _routing_metrics(aux, blocks)
        return _cross_entropy(logits, targets, self.sigmoid).mean() + aux.loss, metrics

    def training_flops(self, batch: Batch) -> float:
        network = self.network.clone(capacity_factor=self.network.train_capacity_factor)
        # The backward pass has two matmuls for each one of the forward pass.
        return (
            3 * len(batch.labels) * count_flops(network, self.framing.size, self.framing.channels)
        )

    def evaluate(self, params: Params, batches: Iterable[Batch]) -> Metrics:
        classify = self._classifier()
        results = [(b.labels, b.mask, *classify(self.network, params, b)) for b in batches]
        columns = zip(*hosts.to_host(results), strict=True)
        labels, mask, predictions, _, losses, dropped = map(np.concatenate, columns)
        shape = self.framing.size, self.framing.channels
        return {
            "loss": float(losses[mask].mean(dtype=np.float64)),
            "flops": count_flops(self.network, *shape, dropped[mask].mean(0, np.float64).tolist()),
            **classification.metrics(labels[mask], predictions[mask], self.classes),
        }

    def score(self, metrics: Metrics) -> float:
        return metrics["accuracy"]

    def read_inputs(self, files: Sequence[str]) -> list[str]:
        if not files:
            raise ValueError("Name the image files or folders to classify.")
        return FOLDERS.find(files)

    def predict(self, params: Params, inputs: Iterable[Photo], **dial: Any) -> Iterator[Metrics]:
        for photos, found in self.run(self._classifier(), params, inputs, dial):
            for photo, index, probability in zip(photos, *found[:2], strict=False):
                file = {"file": os.fspath(photo)} if isinstance(photo, str | os.PathLike) else {}
                yield {**file, "label": self.classes[index], "probability": float(probability)}

    def encode(self, params: Params, inputs: Iterable[Photo], **dial: Any) -> Encoded:
        width = self.network.pre_logits or self.network.width
        parts = [(np.zeros((0, len(self.classes)), "f4"), np.zeros((0, width), "f4"))]
        encode = jitted(_encode, self.mesh)
        for photos, (logits, features) in self.run(encode, params, inputs, dial):
            parts.append((logits[: len(photos)], features[: len(photos)]))
        return Encoded(*map(np.concatenate, zip(*parts, strict=True)))

    def explain(self, params: Params, inputs: Sequence[Photo], **dial: Any) -> Iterator[Element]:
        return self.page(self, params, inputs, dial)

    def alone(self) -> "Classifier":
        """This model, with no image competing for another's expert slots."""
        return dataclasses.replace(self, network=self.network.clone(inference_group_images=1))

    def run(
        self, function: BatchFunction, params: Params, inputs: Any, dial: Mapping[str, Any]
    ) -> Iterator[tuple[list[Photo], Any]]:
        """Yields each batch of `inputs` and its result, in NumPy and with any rows of padding."""
        if unknown := sorted(dial.keys() - _DIAL):
            raise ValueError(f"V-MoE has no dial {unknown[0]!r}; use {', '.join(_DIAL)}.")
        if dial and self.network.router == "soft":
            raise ValueError(f"The soft router has no {min(dial)}; leave it out.")
        network, photos = self.network.clone(**dial), listed(inputs)
        if not photos:
            return
        examples = grain.MapDataset.source([(photo, 0) for photo in photos])
        group = network.inference_group_images or network.group_images
        share = everything(self.mesh.size)
        batches = framed_batches(examples, self.framing, self.batch_size, group, share)
        for i, batch in enumerate(prefetch(batches.__getitem__, range(len(batches)), self.mesh)):
            rows = len(batch.mask)
            yield (
                photos[i * rows : (i + 1) * rows],
                jax.device_get(function(network, params, batch)),
            )

    def _classifier(self) -> BatchFunction:
        if not self.classes:
            raise ValueError(
                "This model has no head, so it gives features and no classes. Fine-tune it with "
                "the config vmoe/finetune, or use `gatework fewshot`."
            )
        return jitted(_classify, self.mesh, self.sigmoid)


def listed(inputs: Any) -> list[Photo]:
    """The images in `inputs`, which may also be a single one."""
    # Three axes can be one colour image, or a stack of grey ones that are over 4 pixels wide.
    is_colour = isinstance(inputs, np.ndarray) and inputs.ndim == 3 and inputs.shape[-1] <= 4
    single = is_colour or isinstance(inputs, Image.Image | str | os.PathLike)
    return [inputs] if single else list(inputs)


def infer(network: VMoE, params: Params, batch: Batch, **options: Any) -> Output:
    """The network's output for a batch, outside training."""
    return _apply(network, params, scaled(batch.images), mask=batch.mask, **options)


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


def scaled(pixels: Any) -> jax.Array:
    """Bytes as the network takes them."""
    return pixels.astype(jnp.float32) / 127.5 - 1


def probabilities(logits: jax.Array, sigmoid: bool) -> jax.Array:
    """Of each class."""
    return jax.nn.sigmoid(logits) if sigmoid else jax.nn.softmax(logits)


def _cross_entropy(logits: jax.Array, targets: jax.Array, sigmoid: bool) -> jax.Array:
    if sigmoid:
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)
    return optax.softmax_cross_entropy(logits, targets)


def _routing_metrics(aux: Aux, blocks: Sequence[int]) -> Metrics:
    load = aux.load * aux.load.shape[-1]  # In even shares.
    by_block = {"dropped": aux.dropped, "max_load": load.max(-1), "min_load": load.min(-1)}
    return {
        "balance_loss": aux.loss,
        "dropped": aux.dropped.mean(),
        "max_load": load.max(),
        "min_load": load.min(),
        **{
            f"{name}/block_{block}": values[i]
            for name, values in by_block.items()
            for i, block in enumerate(blocks)
        },
    }


@functools.lru_cache(maxsize=32)
def jitted(function: Callable[..., Any], mesh: Mesh, *fixed: Any) -> BatchFunction:
    """Compiles `function(*fixed, network, params, batch)` for inference, once for each network."""
    bound = functools.partial(function, *fixed)
    return compilation.jit(bound, mesh, is_inference=True, static_argnums=0)


def _classify(sigmoid: bool, network: VMoE, params: Params, batch: Batch) -> tuple[jax.Array, ...]:
    """Each image's likeliest class, its probability and the loss; and the batch's drop rates."""
    logits, _, aux = infer(network, params, batch)
    losses = _cross_entropy(logits, jax.nn.one_hot(batch.labels, logits.shape[-1]), sigmoid)
    # Asking where nothing can be dropped would have the last block route every token.
    dropped = jnp.zeros_like(aux.dropped) if network.capacity_factor is None else aux.dropped
    by_image = jnp.broadcast_to(dropped, (len(logits), len(dropped)))
    return logits.argmax(-1), probabilities(logits, sigmoid).max(-1), losses, by_image


def _encode(network: VMoE, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    return infer(network, params, batch)[:2]
