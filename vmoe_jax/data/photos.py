"""Turns an image, however it was saved, into upright 8-bit pixels."""

import os
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from gatework import storage
from gatework.data import images


class Encoded(NamedTuple):
    """The bytes of an image file, and what to call it in a message."""

    contents: bytes
    name: str


Photo = str | os.PathLike[str] | Encoded | np.ndarray | Image.Image


def read(path: str | os.PathLike[str]) -> Encoded:
    """The bytes of an image file."""
    name = os.fspath(path)
    try:
        return Encoded(storage.read_file(name), name)
    except FileNotFoundError as error:  # A bucket's message is only the name again.
        raise ValueError(f"Cannot read the image {path}: it does not exist.") from error
    except OSError as error:
        raise ValueError(f"Cannot read the image {path}: {error.strerror or error}.") from error


def is_remote(photo: Photo) -> bool:
    """Whether `photo` is a file that has to be downloaded."""
    return isinstance(photo, str | os.PathLike) and storage.is_remote(photo)


def decode(photo: Photo, channels: int, min_side: int | None) -> Image.Image:
    """`photo` as a grey or RGB image, on white where it was transparent.

    A large JPEG is reduced as long as both sides keep `min_side` pixels. None decodes it in full.
    """
    if isinstance(photo, str | os.PathLike):
        photo = read(photo)
    if isinstance(photo, Image.Image):
        return _plain(ImageOps.exif_transpose(photo), channels)
    if not isinstance(photo, Encoded):
        return _plain(_from_array(np.asarray(photo)), channels)
    with images.decoded(photo.contents, photo.name, min_side) as image:
        return _plain(image, channels)


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scales uint16 and floats in [0, 1] to bytes, and accepts whole numbers from 0 to 255."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"Pixels must be numbers, but these are {pixels.dtype}.")
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        return np.rint(pixels / np.float32(257)).astype(np.uint8)
    if pixels.dtype.kind in "bf" and low >= 0 and high <= 1:
        return np.rint(pixels * np.float32(255)).astype(np.uint8)
    if low >= 0 and high <= 255 and (pixels == (whole := pixels.astype(np.uint8))).all():
        return whole
    raise ValueError(
        f"Pixels are {pixels.dtype} from {low:g} to {high:g}, so their scale is unknown; use "
        "uint8, uint16, or floats from 0 to 1."
    )


def _from_array(pixels: np.ndarray) -> Image.Image:
    if not (pixels.size and (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4))):
        raise ValueError(
            f"An image has shape {pixels.shape}; pass a list of paths, Pillow images, or arrays of "
            "[height, width] or [height, width, 1 to 4 channels]."
        )
    return Image.fromarray(to_uint8(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _plain(image: Image.Image, channels: int) -> Image.Image:
    # Pillow's own conversion of deep pixels clips at 255, which turns most of them white.
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        # Mode I has 32 bits, but is how Pillow opens a 16-bit PGM.
        is_16_bit = image.mode == "I" and pixels.min() >= 0 and 255 < pixels.max() < 2**16
        image = Image.fromarray(to_uint8(pixels.astype(np.uint16) if is_16_bit else pixels))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert("RGB").convert(mode)
