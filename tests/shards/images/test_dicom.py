"""A DICOM file is the picture that a viewer shows, and nothing more."""

import io
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, uid

from conceptry.shards.images.pixels import load_image
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.utils.errors import UserError
from tests.shards.data import encoded, images_split, noise
from tests.shards.images.dicom_files import PATIENT, compressed, dicom_bytes, item, lookup_table
from tests.shards.sources.trees import put
from tests.trainer.cli.commands import run_in_process

STORED = np.random.default_rng(0).integers(100, 4000, (32, 40)).astype(np.uint16)
X = STORED.astype(float)
WINDOW = {"WindowCenter": 2000, "WindowWidth": 1001}
WINDOWED = (X - 1499.5) / 1000
CT = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
CURVE = np.rint(np.linspace(0, 1, 3000) ** 2 * 255)
PADDED = np.where(STORED < 500, 0, STORED)


def stretched(values, ends):
    return (values - ends.min()) / np.ptp(ends)


CASES = {
    "a window": (WINDOW, WINDOWED),
    "the first of two": ({"WindowCenter": [2000, 9], "WindowWidth": [1001, 9]}, WINDOWED),
    "MONOCHROME1": (WINDOW | {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, 1 - WINDOWED),
    "a TIFF's header": (WINDOW | {"preamble": encoded(Image.new("L", (1, 1)), "TIFF").ljust(128)}, WINDOWED),
    "Hounsfield units": (CT | {"WindowCenter": 40, "WindowWidth": 401}, (X / 2 - 1024 + 160.5) / 400),
    "signed": ({"array": STORED.astype(np.int16) - 2000, "WindowCenter": 0, "WindowWidth": 1001}, WINDOWED),
    "sigmoid": (WINDOW | {"VOILUTFunction": "SIGMOID"}, 1 / (1 + np.exp(-4 * (X - 2000) / 1001))),
    "exact": ({"WindowCenter": 2000, "WindowWidth": 4, "VOILUTFunction": "LINEAR_EXACT"}, (X - 1998) / 4),
    "a VOI table": (
        WINDOW | {"VOILUTSequence": lookup_table(CURVE, 500, 8)},
        CURVE[np.clip(X - 500, 0, 2999).astype(int)] / 255,
    ),
    "a modality table": (
        WINDOW | {"ModalityLUTSequence": lookup_table(np.arange(4096)[::-1], 0, 12)},
        (4095 - X - 1499.5) / 1000,
    ),
    "functional groups": (
        {"SharedFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**WINDOW))},
        WINDOWED,
    ),
    "no window": (CT | {"WindowCenter": 0, "WindowWidth": 0}, stretched(X, X)),
    "padding": ({"array": PADDED, "PixelPaddingValue": 0}, stretched(PADDED * 1.0, X[X >= 500])),
    "8 bits": ({"array": (STORED // 32).astype(np.uint8), "bits": 8}, X // 32 / 255),
    "colour": ({"array": noise(0), "photometric": "RGB", "bits": 8}, noise(0) / 255),
}


def assert_shows(image, brightness):
    assert np.abs(np.asarray(image) - 255 * brightness.clip(0, 1)).max() <= 0.501


@pytest.mark.parametrize("case", CASES)
def test_what_is_shown(case):
    tags, brightness = CASES[case]
    assert_shows(load_image(dicom_bytes(**{"array": STORED} | tags)), brightness)


def test_pixels_that_spell_its_mark_do_not_make_a_dicom_file():
    gray, file = np.full((8, 8), 70, np.uint8), io.BytesIO()
    gray[0, :4] = list(b"DICM")
    np.save(file, gray)
    assert file.getvalue()[128:132] == b"DICM"
    assert np.array_equal(load_image(file.getvalue()), gray)


@pytest.mark.parametrize(
    "syntax", [uid.JPEG2000Lossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless]
)
def test_compression(tmp_path, syntax):
    data = compressed(dicom_bytes(STORED, **WINDOW), syntax, tmp_path)
    assert dcmread(io.BytesIO(data)).file_meta.TransferSyntaxUID == syntax
    assert_shows(load_image(data), WINDOWED)


def test_a_file_without_its_preamble_and_a_large_one(tmp_path, monkeypatch):
    data = dicom_bytes(STORED, **WINDOW)
    assert_shows(load_image(data[data.index(b"\x08\x00\x16\x00") :]), WINDOWED)
    monkeypatch.setattr("conceptry.shards.images.pixels._LARGE_FILE", 100)
    assert_shows(load_image(put(tmp_path / "large", data)), WINDOWED)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_a_pixel_range_takes_the_place_of_the_window_in_shards_and_in_predictions(tmp_path, photometric):
    data, window = dicom_bytes(STORED[:, :32], photometric, **CT, **WINDOW), (-500, 700)
    brightness = (X[:, :32] / 2 - 1024 + 500) / 1200
    brightness = 1 - brightness if photometric == "MONOCHROME1" else brightness
    assert_shows(images_split([data], tmp_path, pixel_range=window).image(0).convert("L"), brightness)
    assert_shows(prepare_image(data, Preprocessing(image_size=32), window)[0], brightness)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dicom_bytes(np.stack([STORED] * 3)), "is a DICOM volume or film of 3 frames"),
        (dicom_bytes(STORED)[:-2572], "without pixels"),
        (dicom_bytes(STORED)[:-100], "cannot be read"),
        (dicom_bytes(STORED, Rows=60000, Columns=60000), "past the limit"),
    ],
    ids=["volume", "report", "cut", "huge"],
)
def test_what_is_refused(tmp_path, data, message):
    with pytest.raises(UserError, match=f"scan.dcm .*{message}"):
        load_image(put(tmp_path / "scan.dcm", data))


def test_the_missing_extra_is_named(monkeypatch):
    data = dicom_bytes(STORED)
    monkeypatch.delitem(sys.modules, "conceptry.shards.images.dicom", raising=False)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"pip install 'conceptry\[dicom\]'"):
        load_image(data)


def test_an_archive_of_files_without_extensions_leaves_no_tag_in_the_shards(tmp_path):
    for at in range(8):
        put(tmp_path / f"scans/{'ab'[at % 2]}/IM{at}", dicom_bytes(np.roll(STORED, at), **WINDOW))
    put(tmp_path / "scans/DICOMDIR", dicom_bytes(STORED)[:-2572])
    archive = shutil.make_archive(tmp_path / "scans", "zip", tmp_path / "scans")
    run_in_process(["shard", "folders", archive, "--split", "test", "--out", tmp_path / "out"])
    split = ShardSet(tmp_path / "out").split("test")
    assert len(split) == 8
    for at, name in enumerate(split.names):
        assert_shows(split.image(at).convert("L"), np.roll(WINDOWED, int(name[-1])))
        assert Image.open(io.BytesIO(split.payloads(np.array([at]))[0])).info == {}
    assert not any(PATIENT.encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())
