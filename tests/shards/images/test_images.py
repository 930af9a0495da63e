import io
import struct
import zlib
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from conceptry.shards.images.decoding import decode_box
from conceptry.shards.images.encoding import array_bytes, encode_image, stored_digest
from conceptry.shards.images.pixels import load_image
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.images.transform import Box
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.utils.errors import UserError
from tests.shards.data import encoded, images_split, joined, noise, number_of, smooth

PICTURE = smooth(0, 160, 200)
RGB = np.asarray(PICTURE)
GRAY = np.asarray(PICTURE.convert("L"))
ALPHA = np.broadcast_to(np.linspace(0, 255, 200).astype(np.uint8), GRAY.shape)
# How a camera stores the upright picture, for each EXIF orientation.
STORED = {
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


def turned(orientation, form):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(Image.fromarray(STORED[orientation]), form, exif=exif)


def over_white(pixels):
    return 255 + (np.atleast_3d(pixels) - 255.0) * ALPHA[:, :, None] / 255


def forms():
    """Each way to save the picture, and how it should look."""
    palette = PICTURE.quantize(256)
    deep = GRAY.astype(np.uint16) * 257
    return {
        "jpeg": (encoded(PICTURE, "JPEG"), RGB),
        "progressive": (encoded(PICTURE, "JPEG", progressive=True), RGB),
        "broken exif": (encoded(PICTURE, "JPEG", exif=b"Exif\0\0nonsense"), RGB),
        "gray": (encoded(PICTURE.convert("L"), "JPEG"), GRAY),
        "cmyk": (encoded(PICTURE.convert("CMYK"), "JPEG"), RGB),
        "palette": (encoded(palette, "PNG"), palette.convert("RGB")),
        "clear palette": (
            encoded(Image.new("P", PICTURE.size), "PNG", transparency=0),
            np.full_like(RGB, 255),
        ),
        "one bit": (encoded(Image.fromarray(GRAY > 128), "PNG"), (GRAY > 128) * 255),
        "alpha": (encoded(Image.fromarray(np.dstack([RGB, ALPHA])), "PNG"), over_white(RGB)),
        "gray alpha": (encoded(Image.fromarray(np.dstack([GRAY, ALPHA])), "PNG"), over_white(GRAY)),
        "16-bit png": (encoded(Image.fromarray(deep), "PNG"), GRAY),
        "16-bit tiff": (encoded(Image.fromarray(deep.astype(">u2")), "TIFF"), GRAY),
        **{f"jpeg turn {turn}": (turned(turn, "JPEG"), RGB) for turn in STORED},
        **{f"{form} turn": (turned(6, form), RGB) for form in ("PNG", "TIFF", "WEBP")},
    }


def error(image, expected, size):
    reference = np.broadcast_to(np.atleast_3d(expected), RGB.shape).astype(np.uint8)
    return np.abs(
        np.asarray(image, int) - Image.fromarray(reference).resize(size, Image.Resampling.BILINEAR)
    ).mean()


@pytest.mark.parametrize(("side", "max_side"), [(100, None), (40, None), (40, 100)])
def test_every_mode_arrives_looking_right(tmp_path, side, max_side):
    names, cases = zip(*forms().items(), strict=True)
    split = images_split([data for data, _ in cases], tmp_path, max_side=max_side)
    reading = LoaderOptions(Preprocessing(image_size=side, resize="squash"), 8)
    for at, inputs in enumerate(joined(evaluation_batches(split, reading)).inputs):
        number = number_of(split.names[at])
        expected = cases[number][1]
        assert error(split.image(at), expected, (100, 80) if max_side else (200, 160)) < 3, names[number]
        assert error(inputs.permute(1, 2, 0), expected, (side, side)) < 3, names[number]


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(image_size=100, crop_fraction=0.9),
        Preprocessing(image_size=16, resize="squash"),
        Preprocessing(image_size=180, resize="pad"),
    ],
    ids=lambda preprocessing: preprocessing.resize,
)
def test_one_image_is_prepared_exactly_as_in_evaluation(tmp_path, preprocessing):
    tiny = [
        encoded(Image.fromarray(noise(0, 40, 40)).convert(mode), form)
        for mode in ("L", "RGB")
        for form in ("JPEG", "PNG")
    ]
    for name, files in (("mixed", [data for data, _ in forms().values()]), ("tiny", tiny)):
        split = images_split(files, tmp_path / name)
        inputs = joined(evaluation_batches(split, LoaderOptions(preprocessing, 5))).inputs
        assert torch.equal(
            inputs,
            torch.stack([prepare_image(files[number_of(name)], preprocessing) for name in split.names]),
        )


def test_crop_takes_the_centre_and_pad_does_not_scale():
    pixels = noise(0, 10, 20)
    data = encoded(Image.fromarray(pixels), "PNG")
    cropped = prepare_image(data, Preprocessing(image_size=8, crop_fraction=0.8))
    assert np.array_equal(cropped.permute(1, 2, 0), pixels[1:9, 6:14])
    padded = prepare_image(data, Preprocessing(image_size=14, resize="pad"))
    assert np.array_equal(padded.permute(1, 2, 0), np.pad(pixels[:, 3:17], ((2, 2), (0, 0), (0, 0))))


@pytest.mark.parametrize(("side", "factor"), [(101, 1), (100, 2), (50, 4), (20, 8)])
@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}]
)
def test_a_jpeg_is_decoded_only_as_far_as_the_crop_needs_with_the_same_pixels(side, factor, options):
    # A thumbnail has a frame header of its own, inside an earlier segment.
    data = encoded(Image.fromarray(noise(0, 483, 331)), "JPEG", comment=encoded(PICTURE, "JPEG"), **options)
    whole = Image.open(io.BytesIO(data))
    whole.draft(None, (331 // factor, 483 // factor))
    image, box = decode_box(data, Box(40, 80, 200, 240), side, plain_jpeg=True)
    assert box == Box(40 // factor, 80 // factor, 200 // factor, 240 // factor)
    assert image.shape[1] < 300 // factor
    assert np.array_equal(image.permute(1, 2, 0)[: 240 // factor], np.asarray(whole)[: 240 // factor])


@pytest.mark.parametrize("standardised", [False, True])
def test_float_pixels_are_kept_without_loss(tmp_path, standardised):
    random = np.random.default_rng(0)
    scores = np.float32(random.normal(size=(8, 8)) if standardised else random.random((8, 8)))
    archive = io.BytesIO()
    np.savez(archive, np.stack([scores] * 3))
    files = [
        scores,
        array_bytes(scores),
        archive.getvalue(),
        encoded(Image.fromarray(scores), "TIFF"),
        scores if standardised else noise(0),
    ]
    split = images_split(files, tmp_path)
    preprocessing = Preprocessing(image_size=8)
    inputs = joined(evaluation_batches(split, LoaderOptions(preprocessing, 1, workers=1))).inputs
    for name, image in zip(split.names, inputs, strict=True):
        ordinary = number_of(name) == 4 and not standardised
        expected = noise(0) / np.float32(255) if ordinary else np.dstack([scores] * 3)
        assert np.array_equal(image.permute(1, 2, 0), expected)
    assert np.array_equal(prepare_image(files[2], preprocessing)[1], scores)
    shown = split.image([number_of(name) for name in split.names].index(0)).getextrema()[0]
    assert shown == ((0, 255) if standardised else (round(scores.min() * 255), round(scores.max() * 255)))


def announcing(side):
    """A PNG's header, with next to no pixels behind it."""
    data = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def pickled_array():
    buffer = io.BytesIO()
    np.save(buffer, np.array([[{}]], object))
    return buffer.getvalue()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (announcing(9000), "past the limit of 80,000,000"),
        (announcing(10_000), "past the limit"),
        (announcing(60_000), "past the limit"),
        (announcing(9000) + bytes(5 << 20), "past the limit"),
        (
            array_bytes(np.zeros((10, 10))).replace(b"(10, 10), }      ", b"(99999, 99999), }"),
            "past the limit",
        ),
        (pickled_array(), "cannot be read"),
        (array_bytes(np.zeros(5)), "shape"),
        (encoded(PICTURE, "PNG")[:2000], "truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
    ],
    ids=range(9),
)
def test_unusable_files_are_named(tmp_path, data, message):
    (tmp_path / "bird.png").write_bytes(data)
    for read in (load_image, lambda path: prepare_image(path, Preprocessing())):
        with pytest.raises(UserError, match=rf"bird.png .*{message}"):
            read(tmp_path / "bird.png")


SMALL = smooth(0, 16, 16)


def assert_read_as(data, expected):
    """By the shards, which Pillow must read as it stands, and by a prediction."""
    payload, _ = encode_image(data, None)
    assert np.array_equal(load_image(payload.data), expected)
    Image.open(io.BytesIO(payload.data)).load()
    assert np.array_equal(prepare_image(data, Preprocessing(image_size=16)).permute(1, 2, 0), expected)
    assert stored_digest(payload.data) == payload.digest
    return payload


@pytest.mark.parametrize("form", ["AVIF", "JPEG2000", "TGA", "PCX", "SGI", "QOI", "ICO"])
def test_any_format_of_pillows_is_read_and_stored_as_one_that_all_readers_know(form):
    data = encoded(SMALL, form)
    assert assert_read_as(data, Image.open(io.BytesIO(data)).convert("RGB")).extension == "png"


def with_chunk(png, kind, content, before=b"IDAT", checksum=None):
    at = png.index(before) - 4
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return png[:at] + len(content).to_bytes(4) + kind + content + checksum.to_bytes(4) + png[at:]


def with_segment(jpeg, marker, content):
    return jpeg[:2] + bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content + jpeg[2:]


def test_no_metadata_hides_an_image_or_its_orientation():
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 3
    notes.add_itxt("XML:com.adobe.xmp", " " * 2_000_000, zip=True)
    png, jpeg = (encoded(SMALL, form, exif=exif) for form in ("PNG", "JPEG"))
    huge = b"name\0\0" + zlib.compress(bytes(2_000_000))
    for data in (
        encoded(SMALL, "PNG", exif=exif, pnginfo=notes),
        with_chunk(png, b"iCCP", huge),
        with_chunk(png, b"zTXt", huge, before=b"IEND"),
        with_chunk(png, b"tEXt", b"a\0b", checksum=0),
        with_chunk(png, b"pHYs", b"?"),
    ):
        assert_read_as(data, np.asarray(SMALL)[::-1, ::-1])
    for marker, content in [(0xE2, b"ICC_PROFILE\0"), (0xE0, b"JFIF"), (0xED, b"Photoshop 3.0\x008BIM\4\4")]:
        assert_read_as(with_segment(jpeg, marker, content), load_image(jpeg))
    for form, broken in product(["PNG", "WEBP", "AVIF", "TIFF"], ["exif", "xmp", "icc_profile"]):
        if (form, broken) not in (("AVIF", "exif"), ("TIFF", "exif")):  # Pillow will not write those
            data = encoded(SMALL, form, **{broken: b"\xff nonsense"})
            assert_read_as(data, load_image(encoded(SMALL, form)))


@pytest.mark.parametrize("form", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_stack_or_an_animation_is_not_taken_for_its_first_frame(form):
    data = encoded(SMALL, form, save_all=True, append_images=[smooth(1, 16, 16)])
    for read in (lambda: encode_image(data, None), lambda: prepare_image(data, Preprocessing())):
        with pytest.raises(UserError, match="several frames"):
            read()
    assert load_image(data).size == (16, 16)  # shards that hold one already stay readable


@pytest.mark.parametrize(
    ("form", "second"), [("TIFF", SMALL.resize((4, 4))), ("TIFF", SMALL), ("MPO", smooth(1, 16, 16))]
)
def test_a_thumbnail_a_repeat_or_a_cameras_second_view_is_no_frame(form, second):
    data = encoded(SMALL, form, save_all=True, append_images=[second])
    assert_read_as(data, Image.open(io.BytesIO(data)))


def test_an_odd_exif_tag_does_not_hide_the_orientation():
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # dpi as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert (
        load_image(encoded(Image.fromarray(STORED[6]), "JPEG", exif=exif, dpi=(72, 72))).size == PICTURE.size
    )
