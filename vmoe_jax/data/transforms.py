"""Crops and augments one image into the square of pixels that the model sees."""

import dataclasses
import math

import numpy as np
from PIL import Image

from vmoe_jax.data import photos
from vmoe_jax.data.randaugment import randaugment

RESIZING = ("crop", "shorter_side", "stretch")
RESAMPLING = tuple(method.name.lower() for method in Image.Resampling)
_MAX_STRETCH = 4 / 3

Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclasses.dataclass(frozen=True)
class Framing:
    """How evaluation and prediction see an image: a square from its centre, resized.

    Attributes:
        size: side of the result, in pixels.
        channels: 1 or 3.
        crop_fraction: side of the square, relative to the image's shorter side.
        resize: "crop" decodes a large JPEG at a reduced size, which is faster. The other two give
            the pixels that resizing the whole image and then cropping it would: "shorter_side"
            keeps its shape, and "stretch" makes it square.
        resample: one of `RESAMPLING`.
    """

    size: int
    channels: int
    crop_fraction: float
    resize: str = "crop"
    resample: str = "bilinear"

    def __call__(self, photo: photos.Photo) -> np.ndarray:
        """uint8 pixels `[size, size, channels]`."""
        return _pixels(self.frame(photo))

    def frame(self, photo: photos.Photo) -> Image.Image:
        """The same pixels as a Pillow image."""
        if self.resize == "crop":
            image = photos.decode(photo, self.channels, math.ceil(self.size / self.crop_fraction))
            side = min(image.size) * self.crop_fraction
            left, top = (image.width - side) / 2, (image.height - side) / 2
            return self.cut(image, (left, top, left + side, top + side))

        image = photos.decode(photo, self.channels, None)
        shorter = round(self.size / self.crop_fraction)

        def span(extent: int) -> tuple[float, float]:
            resized = shorter if self.resize == "stretch" else shorter * extent // min(image.size)
            start = (resized - self.size) // 2
            return start * extent / resized, (start + self.size) * extent / resized

        (left, right), (top, bottom) = map(span, image.size)
        return self.cut(image, (left, top, right, bottom))

    def cut(self, image: Image.Image, box: Box) -> Image.Image:
        """A part of `image`, resized."""
        return image.resize((self.size, self.size), Image.Resampling[self.resample.upper()], box)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """How training sees an image.

    Attributes:
        framing: the result's shape, and its crop if there is no random one.
        min_area: a random crop covers at least this share of the image; 1 turns it off.
        shift: pixels by which the result may move along each axis, with its edge repeated.
        flip: mirror half of the images.
        randaugment_layers: RandAugment operations per image.
        randaugment_magnitude: their strength.
    """

    framing: Framing
    min_area: float
    shift: int
    flip: bool
    randaugment_layers: int
    randaugment_magnitude: float

    def __call__(self, photo: photos.Photo, rng: np.random.Generator) -> np.ndarray:
        """uint8 pixels `[size, size, channels]`."""
        size = self.framing.size
        if self.min_area < 1:
            # The crop's area is drawn first: the larger it is, the fewer pixels need decoding.
            share = rng.uniform(self.min_area, 1)
            image = photos.decode(photo, self.framing.channels, math.ceil(size / share**0.5))
            image = self.framing.cut(image, _random_box(image, share, rng))
        else:
            image = self.framing.frame(photo)
        image = randaugment(image, rng, self.randaugment_layers, self.randaugment_magnitude)
        offsets = rng.integers(-self.shift, self.shift + 1, 2).tolist() if self.shift else []
        if self.flip and rng.random() < 0.5:
            # Pillow mirrors several times faster than NumPy. The shift is mirrored with it.
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            offsets[1:] = [-offset for offset in offsets[1:]]
        pixels = _pixels(image)
        for axis, offset in enumerate(offsets):
            pixels = pixels.take(np.arange(offset, offset + size), axis, mode="clip")
        return pixels


def _random_box(image: Image.Image, share: float, rng: np.random.Generator) -> Box:
    """Inception's crop of this `share` of the area; one that would not fit is shrunk."""
    area = share * image.width * image.height
    stretch = _MAX_STRETCH ** rng.uniform(-1, 1)
    width, height = math.sqrt(area * stretch), math.sqrt(area / stretch)
    shrink = min(1, image.width / width, image.height / height)
    width, height = min(width * shrink, image.width), min(height * shrink, image.height)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    return left, top, min(left + width, image.width), min(top + height, image.height)


def _pixels(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))
