"""One picture, saved in the many ways that people have it, gives the same pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from vmoe_jax.data import randaugment
from vmoe_jax.data.photos import Encoded
from vmoe_jax.data.transforms import Augmentation, Framing

FRAMING = Framing(size=32, channels=3, crop_fraction=1.0)
RAMP = np.linspace(40, 215, 32)
PICTURE = np.stack([*np.meshgrid(RAMP, RAMP), np.full((32, 32), 90)], -1).astype(np.uint8)
RGB = Image.fromarray(PICTURE)
GREY = np.asarray(RGB.convert("L"))


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return Encoded(file.getvalue(), "photo.x")


def distance(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize(
    "photo",
    [
        *(saved(RGB, format) for format in ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "PPM", "GIF"]),
        saved(RGB.convert("CMYK"), "JPEG"),
        saved(RGB.convert("CMYK"), "TIFF"),
        saved(RGB.quantize(), "PNG"),
        saved(RGB.convert("RGBA"), "PNG"),
        saved(RGB.resize((2000, 2000)), "JPEG", progressive=True),
        saved(RGB, "MPO", save_all=True, append_images=[RGB.rotate(90)]),
        RGB,
        PICTURE / 255,
        PICTURE.astype(np.int64),
        PICTURE.astype(np.uint16) * 257,
    ],
    ids=lambda photo: type(photo).__name__,
)
def test_colour(photo):
    assert distance(FRAMING(photo), PICTURE) < 4


@pytest.mark.parametrize(
    "photo",
    [
        saved(RGB.convert("L"), "JPEG"),
        saved(RGB.convert("LA"), "PNG"),
        *(saved(Image.fromarray(GREY.astype("u2") * 257), f) for f in ["PNG", "TIFF", "PPM"]),
        saved(Image.fromarray((GREY.astype("u2") * 257).astype(">u2")), "TIFF"),
        saved(Image.fromarray(GREY.astype(np.int32)), "TIFF"),
        saved(Image.fromarray((GREY / 255).astype(np.float32)), "TIFF"),
        GREY[..., None],
    ],
    ids=lambda photo: type(photo).__name__,
)
def test_grey_and_deep(photo):
    assert distance(FRAMING(photo), GREY[..., None].repeat(3, -1)) < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = saved(Image.fromarray(np.rot90(PICTURE, turns)), format, exif=exif)
    assert distance(FRAMING(photo), PICTURE) < 4
    with Image.open(io.BytesIO(photo.contents)) as opened:
        assert distance(FRAMING(opened), PICTURE) < 4


def test_transparency_is_white_whatever_lies_under_it():
    palette = Image.new("P", (8, 8), 0)
    palette.putpalette([10, 20, 30])
    for photo in [saved(Image.new("RGBA", (8, 8)), "PNG"), saved(palette, "PNG", transparency=0)]:
        assert (FRAMING(photo) == 255).all()


def test_any_shape_gives_its_central_square():
    wide = np.pad(PICTURE, ((0, 0), (50, 50), (0, 0)))
    np.testing.assert_array_equal(FRAMING(wide), PICTURE)
    np.testing.assert_array_equal(Framing(16, 3, 0.5)(PICTURE), PICTURE[8:24, 8:24])
    assert Framing(8, 1, 1.0)(np.zeros((1, 5000, 3), np.uint8)).shape == (8, 8, 1)


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"<html>",
        saved(RGB, "JPEG").contents[:-100],
        saved(RGB, "PNG").contents[:70],
        saved(RGB, "EPS").contents,
    ],
    ids=["empty", "html", "cut jpeg", "cut png", "eps"],
)
def test_a_bad_file_is_named(contents):
    with pytest.raises(ValueError, match=r"Cannot decode the image bad\.jpg"):
        FRAMING(Encoded(contents, "bad.jpg"))


@pytest.mark.parametrize("pixels", [PICTURE / 127.5 - 1, PICTURE * 0.9, PICTURE * np.nan])
def test_an_unknown_scale_is_refused(pixels):
    with pytest.raises(ValueError, match="scale is unknown"):
        FRAMING(pixels)


def augmented(picture=PICTURE, framing=FRAMING, **changes):
    off = {"min_area": 1, "shift": 0, "flip": False, "randaugment_layers": 0}
    augment = Augmentation(framing, **{**off, "randaugment_magnitude": 10, **changes})
    return [augment(picture, np.random.default_rng(seed)) for seed in range(60)]


def test_flip_mirrors_about_half():
    results = augmented(flip=True)
    mirrored = sum((r == PICTURE[:, ::-1]).all() for r in results)
    assert 20 < mirrored < 40
    assert sum((r == PICTURE).all() for r in results) == 60 - mirrored


def test_shift_reaches_every_offset_and_no_more():
    padded = np.pad(PICTURE, ((1, 1), (1, 1), (0, 0)), "edge")
    want = {padded[i : i + 32, j : j + 32].tobytes() for i in range(3) for j in range(3)}
    assert {result.tobytes() for result in augmented(shift=1)} == want


def test_a_large_jpeg_is_decoded_no_finer_than_its_crop_needs(monkeypatch):
    boxes = []
    cut = Framing.cut
    monkeypatch.setattr(Framing, "cut", lambda *args: boxes.append(args[2]) or cut(*args))
    augmented(saved(RGB.resize((256, 256)), "JPEG"), min_area=0.05)
    sides = [((right - left) * (bottom - top)) ** 0.5 for left, top, right, bottom in boxes]
    assert min(sides) >= FRAMING.size
    assert max(sides) < 2.1 * FRAMING.size


def test_random_crops_cover_their_share():
    spans = [np.ptp(result[..., :2], (0, 1)) / 175 for result in augmented(min_area=0.3)]
    areas = np.prod(spans, 1)
    assert 0.27 < areas.min() < 0.4
    assert 0.85 < areas.max() <= 1


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (90, 41)])
@pytest.mark.parametrize("channels", [1, 3])
def test_everything_at_once_on_any_shape(shape, channels):
    picture = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    options = {"min_area": 0.05, "shift": 3, "flip": True, "randaugment_layers": 3}
    results = augmented(picture, Framing(16, channels, 0.9), randaugment_magnitude=30, **options)
    assert {(r.shape, r.dtype.name) for r in results} == {((16, 16, channels), "uint8")}
    assert len({r.tobytes() for r in results}) > 5


@pytest.mark.parametrize("name", sorted(randaugment.OPERATIONS.keys() - {"identity"}))
def test_each_randaugment_operation_acts_by_its_strength(name):
    noise = np.random.default_rng(0).integers(50, 200, (32, 32, 3), np.uint8)
    at_zero, at_full = (
        np.asarray(randaugment.OPERATIONS[name](Image.fromarray(noise), s)) for s in (0, 1)
    )
    assert distance(at_full, noise) > 1
    assert (at_zero == noise).all() == (name not in ("autocontrast", "equalize"))
