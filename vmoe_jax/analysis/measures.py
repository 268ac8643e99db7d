"""Collects the routing of a set of images, and sums it up.

Axes: L blocks with experts, N images, T tokens, E experts, P patches along a side.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gatework.prediction import Predictor
from gatework.task import Params
from vmoe_jax.classifier import Classifier, infer, jitted
from vmoe_jax.data.batches import Batch
from vmoe_jax.data.photos import Photo
from vmoe_jax.moe import Aux
from vmoe_jax.vit import VMoE, expert_blocks


class Routing(NamedTuple):
    """Where the tokens of some images went. But for `blocks`, these are the fields of `Aux`.

    Attributes:
        blocks: the number of each of the L blocks.
        gates: `[L, N, T, E]` the weight of each expert in each token's output.
        load: `[L, E]` each expert's share of the choices.
        dropped: `[L]` the share that was dropped.
    """

    blocks: tuple[int, ...]
    gates: np.ndarray
    load: np.ndarray
    dropped: np.ndarray

    @property
    def patch_gates(self) -> np.ndarray:
        """`[L, N, P, P, E]` the gates without those of a class token."""
        layers, images, tokens, experts = self.gates.shape
        side = math.isqrt(tokens)
        return np.asarray(self.gates)[:, :, -(side**2) :].reshape(
            layers, images, side, side, experts
        )


def survey(predictor: Predictor, images: Iterable[Photo], **dial: Any) -> Routing:
    """Routes `images` as `predictor.predict(images, **dial)` does."""
    return route(classifier_of(predictor), predictor.params, images, dial)


def route(
    model: Classifier, params: Params, images: Iterable[Photo], dial: Mapping[str, Any]
) -> Routing:
    """`survey`, for a model and its parameters."""
    batches = list(model.run(jitted(_route, model.mesh), params, images, dial))
    if not batches:
        raise ValueError("There are no images to route; pass at least one.")
    sizes = [len(photos) for photos, _ in batches]
    return Routing(
        expert_blocks(model.network.placement, model.network.depth),
        np.concatenate([aux.gates[:, : len(photos)] for photos, aux in batches], axis=1),
        np.average([aux.load for _, aux in batches], axis=0, weights=sizes),
        np.average([aux.dropped for _, aux in batches], axis=0, weights=sizes),
    )


def expert_by_class(routing: Routing, labels: Sequence[Hashable]) -> dict[Any, np.ndarray]:
    """For each label, in sorted order, the mean gate `[L, E]` over the tokens of its images."""
    by_image = np.asarray(routing.gates).mean(2)  # [L, N, E]
    if len(labels) != by_image.shape[1]:
        raise ValueError(f"There are {len(labels)} labels for {by_image.shape[1]} images.")
    names, index = np.unique(np.asarray(labels), return_inverse=True)
    return {name: by_image[:, index == i].mean(1) for i, name in enumerate(names.tolist())}


def expert_by_position(routing: Routing) -> np.ndarray:
    """`[L, E, P, P]` each expert's mean gate at each patch position."""
    return np.moveaxis(routing.patch_gates.mean(1), -1, 1)


def surviving_patches(routing: Routing) -> np.ndarray:
    """`[L, N, P, P]` True for a patch that reached at least one expert."""
    return routing.patch_gates.sum(-1) > 0


def classifier_of(predictor: Predictor) -> Classifier:
    """The model of `predictor`. Raises ValueError unless it has routers."""
    model = predictor.model
    if not (isinstance(model, Classifier) and model.network.placement != "dense"):
        raise ValueError("This workdir's model has no experts, so it has no routing to analyse.")
    return model


def _route(network: VMoE, params: Params, batch: Batch) -> Aux:
    return infer(network, params, batch, return_gates=True).aux
