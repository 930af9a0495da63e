"""Images with more than 8 bits to a channel."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from conceptry.shards.images.depth import PixelScale, float_range, require_same_scale
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.utils.errors import UserError
from tests.shards.data import encoded, images_split

RAMP = np.arange(256).reshape(16, 16)


def colour_png(values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def gray(values, form, dtype=np.uint16, **options):
    return encoded(Image.fromarray(values.astype(dtype)), form, **options)


CASES = {
    "12 bits": (gray(RAMP * 4095 / 255, "PNG"), (0, 4095)),
    "8 bits": (gray(RAMP, "TIFF"), (0, 255)),
    "colour": (colour_png(RAMP * 4095 / 255), (0, 4095)),
    "floats": (gray(RAMP, "TIFF", np.float32), (0, 255)),
    "signed floats": (gray(RAMP * 8 - 1024, "TIFF", np.float32), (-1024, 1016)),
    "JPEG 2000": (gray(RAMP * 4095 / 255, "JPEG2000"), (0, 4095)),
    "signed": (gray(RAMP * 8 - 1024, "TIFF", np.int32), (-1024, 1016)),
}


@pytest.mark.parametrize("case", CASES)
def test_an_unclear_range_is_asked_for_and_then_holds_for_predictions_too(tmp_path, case):
    data, (black, white) = CASES[case]
    with pytest.raises(UserError, match=f"--pixel-range={black}:{white}"):
        images_split([data], tmp_path, skip_bad=True)
    split = images_split([data], tmp_path, pixel_range=(black, white))
    assert np.array_equal(np.asarray(split.image(0))[:, :, 0], RAMP)
    assert np.array_equal(
        prepare_image(data, Preprocessing(image_size=16), split.manifest.pixel_range)[0], RAMP
    )


@pytest.mark.parametrize("pixel_range", [None, (0, 65535)])
def test_white_is_zero(tmp_path, pixel_range):
    data = gray(RAMP * 257, "TIFF")
    data = data.replace(struct.pack("<HHII", 262, 3, 1, 1), struct.pack("<HHII", 262, 3, 1, 0))
    split = images_split([data], tmp_path, pixel_range=pixel_range)
    assert np.array_equal(np.asarray(split.image(0))[:, :, 0], 255 - RAMP)


UNIT, SCORES = np.float32(RAMP / 255), np.float32((RAMP - 128) / 74)
BYTES = gray(RAMP, "PNG", np.uint8)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([gray(RAMP * 257, "PNG"), gray(RAMP * 16, "PNG")], "1 of the 16-bit images use 14 bits or fewer"),
        ([BYTES, gray(RAMP * 16, "PNG")], "--pixel-range=0:4095"),
        ([np.float32(RAMP)], "--pixel-range=0:255"),
        ([np.float32(RAMP), UNIT], "stays within 0 to 1"),
        ([SCORES, UNIT], "stays within 0 to 1"),
        ([SCORES, BYTES], "Standardise all images or none"),
        ([UNIT / 255], "--pixel-range=0:0.0039"),
    ],
    ids=range(7),
)
def test_images_on_a_doubtful_scale_are_not_trained_on(tmp_path, images, message):
    with pytest.raises(UserError, match=message):
        images_split(images, tmp_path, skip_bad=True)


def test_a_range_leaves_the_8_bit_images_beside_deep_ones_as_they_are(tmp_path):
    split = images_split([BYTES, CASES["12 bits"][0]], tmp_path, pixel_range=(0, 4095))
    assert all(np.array_equal(np.asarray(split.image(at))[:, :, 0], RAMP) for at in (0, 1))


FORMS = {
    "bytes": BYTES,
    "8 of 16 bits": gray(RAMP, "PNG"),
    "12 bits": CASES["12 bits"][0],
    "12 bits in memory": np.uint16(RAMP * 4095 / 255),
    "12 bits in Pillow": Image.fromarray(np.uint16(RAMP * 4095 / 255)),
    "14 bits": gray(RAMP * 64, "PNG"),
    "16 bits": gray(RAMP * 257, "PNG"),
    "unit": gray(UNIT, "TIFF", np.float32),
    "divided twice": UNIT / 255,
    "floats to 255": CASES["floats"][0],
    "scores": SCORES,
}
ANSWERED = {
    PixelScale(None, False): ["bytes", "16 bits", "unit"],
    PixelScale((0, 255), False): ["bytes", "8 of 16 bits", "floats to 255"],
    PixelScale((0, 4095), False): ["bytes", "12 bits", "12 bits in memory", "12 bits in Pillow"],
    PixelScale(None, True, (0, 1)): ["bytes", "16 bits", "unit"],
    PixelScale(None, True, (-2, 2)): ["scores"],
    PixelScale(None, True, (0, 255)): ["floats to 255"],  # an earlier version trained on those as they are
    PixelScale(None, None): ["bytes", "16 bits", "unit", "scores"],
}


@pytest.mark.parametrize("scale", ANSWERED)
def test_a_model_sees_the_picture_that_it_would_have_trained_on_or_none(scale):
    seen = {}
    for name, image in FORMS.items():
        try:
            seen[name] = prepare_image(image, Preprocessing(image_size=16), *scale)[0].numpy()
        except UserError:
            continue
    assert list(seen) == ANSWERED[scale]
    for name, image in seen.items():
        floats = SCORES if name == "scores" else RAMP if name == "floats to 255" else UNIT
        assert np.array_equal(image, RAMP if image.dtype == np.uint8 else floats), name


def test_shards_on_another_scale_than_the_models_are_not_scored(tmp_path):
    kinds = {
        "bytes": ([BYTES], None),
        "unit": ([UNIT, BYTES], None),
        "scores": ([SCORES, np.zeros_like(SCORES)], None),
        "12 bits": ([CASES["12 bits"][0]], (0, 4095)),
        "window": ([CASES["12 bits"][0]], (0, 400)),
    }
    for name, (images, window) in kinds.items():
        images_split(images, tmp_path / name, pixel_range=window)
    shards, refused = {name: ShardSet(tmp_path / name) for name in kinds}, set()
    for trained, data in shards.items():
        scale = PixelScale(data.manifest.pixel_range, data.manifest.float_pixels, float_range(data))
        for scored in shards:
            try:
                require_same_scale(scale, shards[scored])
            except UserError:
                refused.add((trained, scored))
    pairs = [("12 bits", "window"), *(("scores", other) for other in kinds if other != "scores")]
    assert refused == {*pairs, *(pair[::-1] for pair in pairs)}
    assert float_range(shards["scores"]) == (SCORES.min(), SCORES.max())
