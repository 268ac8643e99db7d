"""Knows image files by their names, and decodes them."""

import contextlib
import io
from collections.abc import Iterator

from PIL import Image, ImageOps

# Pillow knows more formats, but hands some of them, such as EPS, to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# HEIC is listed so that a phone's photos get an error, and are not taken for stray files.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)


@contextlib.contextmanager
def decoded(contents: bytes, name: str, min_side: int | None) -> Iterator[Image.Image]:
    """Yields the upright image in a file's `contents`.

    A large JPEG is decoded at down to 1/8 of its size, which is faster, as long as both sides keep
    `min_side` pixels. None decodes it in full.

    Raises:
        ValueError: with the file's `name`, if decoding fails or the code in the block does.
    """
    try:
        image = Image.open(io.BytesIO(contents), formats=_FORMATS)
        image.draft(None, (min_side, min_side) if min_side else None)
        ImageOps.exif_transpose(image, in_place=True)  # This also loads the pixels.
        yield image
        return
    except Image.UnidentifiedImageError:
        cause = f"it is not one of {', '.join(_FORMATS)}"
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        cause = str(error).rstrip(".")
    raise ValueError(f"Cannot decode the image {name}: {cause}. Convert or remove it.")
