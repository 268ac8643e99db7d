"""RandAugment (Cubuk et al. 2019): a few operations drawn at random, all at one strength."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

# The magnitude at which operations reach the strengths written below.
_FULL_MAGNITUDE = 10
# Rotations, shears and translations take the nearest pixel. Interpolating is ten times slower.
_RESAMPLE = Image.Resampling.NEAREST


def _grey(image: Image.Image) -> tuple[int, ...]:
    return (128,) * len(image.getbands())


def _warp(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(
        image.size, Image.Transform.AFFINE, matrix, _RESAMPLE, fillcolor=_grey(image)
    )


def _enhance(kind: type) -> Callable[[Image.Image, float], Image.Image]:
    return lambda image, s: kind(image).enhance(max(1 + 0.9 * s, 0.1))


# Each takes an image and a signed strength `s`; a strength of 0 changes nothing, except in the
# two operations that have none.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, s: image,
    "autocontrast": lambda image, s: ImageOps.autocontrast(image),
    "equalize": lambda image, s: ImageOps.equalize(image),
    "solarize": lambda image, s: ImageOps.solarize(image, max(round(256 - 128 * abs(s)), 0)),
    "posterize": lambda image, s: ImageOps.posterize(image, max(round(8 - 4 * abs(s)), 1)),
    "color": _enhance(ImageEnhance.Color),
    "contrast": _enhance(ImageEnhance.Contrast),
    "brightness": _enhance(ImageEnhance.Brightness),
    "sharpness": _enhance(ImageEnhance.Sharpness),
    "rotate": lambda image, s: image.rotate(30 * s, _RESAMPLE, fillcolor=_grey(image)),
    "shear_x": lambda image, s: _warp(image, 1, 0.3 * s, -0.15 * s * image.height, 0, 1, 0),
    "shear_y": lambda image, s: _warp(image, 1, 0, 0, 0.3 * s, 1, -0.15 * s * image.width),
    "translate_x": lambda image, s: _warp(image, 1, 0, 0.3 * s * image.width, 0, 1, 0),
    "translate_y": lambda image, s: _warp(image, 1, 0, 0, 0, 1, 0.3 * s * image.height),
}


def randaugment(
    image: Image.Image, rng: np.random.Generator, layers: int, magnitude: float
) -> Image.Image:
    """Applies `layers` random operations, each in a random direction."""
    operations = list(OPERATIONS.values())
    for _ in range(layers):
        strength = magnitude / _FULL_MAGNITUDE * (1 if rng.random() < 0.5 else -1)
        image = operations[rng.integers(len(operations))](image, strength)
    return image
