"""Turns a DICOM file into the picture that a viewer shows (PS3.3, C.11), and keeps none of its tags.

The lookup tables are applied here because pydicom's functions overflow on 8-bit tables, refuse 12-bit ones,
and do not say which of their outputs are black and white.
"""

import io
import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import apply_color_lut, pixel_array

from conceptry.shards.images.pixels import BadImage, Range, check_size

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_dicom(file: IO[bytes], pixel_range: Range | None) -> bytes:
    """As a .npy file of bytes. With a `pixel_range`, which takes the place of the file's window, a gray image
    of more than 8 bits is given as floats in the modality's units, and the caller applies the range."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of malformed tags, whose values they would quote
        dataset = _single_image(file)
        stored = pixel_array(dataset)
        is_gray = dataset.PhotometricInterpretation.startswith("MONOCHROME")
        shown = _gray(stored, dataset, pixel_range) if is_gray else _colour(stored, dataset)
    buffer = io.BytesIO()
    np.save(buffer, shown, allow_pickle=False)
    return buffer.getvalue()


def _single_image(file: IO[bytes]) -> Dataset:
    header = dcmread(file, force=True, stop_before_pixels=True)
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        raise BadImage(
            f"is a DICOM volume or film of {frames} frames, and a sample is one image. Save the frame that "
            "you mean"
        )
    check_size(header.get("Columns") or 0, header.get("Rows") or 0)
    file.seek(0)
    dataset = dcmread(file, force=True)
    if not any(tag in dataset for tag in _PIXEL_TAGS):
        raise BadImage("is a DICOM file without pixels: a report or the like, or one that is cut short")
    if "TransferSyntaxUID" not in dataset.file_meta:  # a file without a preamble has no such header
        implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def _colour(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.uint8]:
    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return _as_bytes(stored / (2**dataset.BitsStored - 1))
    colours = apply_color_lut(stored, dataset)[..., :3]
    return _as_bytes(colours / (255 if colours.max() <= 255 else 65535))  # 16 bits may hold 8


def _gray(stored: NDArray[Any], dataset: Dataset, pixel_range: Range | None) -> NDArray[Any]:
    inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    )
    modality = _module(dataset, "PixelValueTransformationSequence")
    values, deep = _in_units(stored, modality), dataset.get("BitsStored", 32) > 8
    if pixel_range and deep:
        return sum(pixel_range) - values if inverted else values
    voi = _module(dataset, "FrameVOILUTSequence")
    if tables := voi.get("VOILUTSequence"):
        brightness = _looked_up(values, tables[0]) / (2 ** tables[0].LUTDescriptor[2] - 1)
    elif window := _first_window(voi):
        brightness = _windowed(values, *window, str(voi.get("VOILUTFunction") or "LINEAR").upper())
    else:
        ends = _in_units(_ends(stored, dataset) if deep else _whole_range(dataset), modality)
        brightness = (values - ends.min()) / (np.ptp(ends) or 1)
    return _as_bytes(1 - brightness if inverted else brightness)


def _module(dataset: Dataset, name: str) -> Dataset:
    """An enhanced file keeps these tags in a functional group, and any other at its top."""
    for groups in "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence":
        if dataset.get(groups) and (items := dataset.get(groups)[0].get(name)):
            return items[0]
    return dataset


def _in_units(stored: NDArray[Any], modality: Dataset) -> NDArray[np.float32]:
    """Those of the modality, such as Hounsfield's."""
    if tables := modality.get("ModalityLUTSequence"):
        return _looked_up(stored, tables[0])
    slope, intercept = modality.get("RescaleSlope") or 1, modality.get("RescaleIntercept") or 0
    return stored.astype(np.float32) * float(slope) + float(intercept)


def _looked_up(values: NDArray[Any], table: Dataset) -> NDArray[np.float32]:
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):  # 8-bit entries may take one byte or two
        order = ">" if table.original_encoding[1] is False else "<"
        entries = np.frombuffer(entries, np.uint8 if len(entries) < 2 * (count or 65536) else f"{order}u2")
    entries = np.array(entries, np.float32, ndmin=1)[: count or 65536]
    return entries[(np.rint(values).astype(np.int64) - first).clip(0, len(entries) - 1)]


def _first_window(voi: Dataset) -> tuple[float, float] | None:
    """Its centre and width. Some scanners write a width of 0 for none."""
    tags = [voi.get(name) for name in ("WindowCenter", "WindowWidth")]
    if any(tag is None for tag in tags):
        return None
    centre, width = (float(np.ravel(tag)[0]) for tag in tags)
    return (centre, width) if width > 0 else None


def _windowed(values: NDArray[np.float32], centre: float, width: float, function: str) -> NDArray[Any]:
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function == "LINEAR_EXACT" or width < 1:
        return (values - centre) / width + 0.5
    return (values - centre + 0.5) / (width - 1) + 0.5 if width > 1 else 1.0 * (values > centre - 0.5)


def _ends(stored: NDArray[Any], dataset: Dataset) -> NDArray[Any]:
    """The values between which a viewer stretches an image that has no window: all but the padding."""
    if (padding := dataset.get("PixelPaddingValue")) is None:
        return stored
    low, high = sorted((padding, dataset.get("PixelPaddingRangeLimit", padding)))
    inside = stored[(stored < low) | (stored > high)]
    return inside if inside.size else stored


def _whole_range(dataset: Dataset) -> NDArray[np.int64]:
    count = 2**dataset.BitsStored
    return np.arange(count) - (count // 2 if dataset.PixelRepresentation else 0)


def _as_bytes(brightness: NDArray[Any]) -> NDArray[np.uint8]:
    if not np.isfinite(brightness).all():
        raise BadImage("has pixels that are not finite")
    return np.rint(brightness.clip(0, 1) * 255).astype(np.uint8)
