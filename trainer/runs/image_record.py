"""The stored record of the images that a run or an export was trained on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.weights import read_tensors, write_tensors
from conceptry.utils.files import cache_folder
from conceptry.utils.outputs import digest_of

FILE_NAME, FORMAT_VERSION = "trained-images.safetensors", 1


class Images(NamedTuple):
    """Digests of images. Without `complete`, some image has none, or one that its copy would not match."""

    digests: NDArray[np.uint64]
    complete: bool = True

    def joined(self, other: "Images") -> "Images":
        return Images(np.union1d(self.digests, other.digests), self.complete and other.complete)


UNKNOWN = Images(np.zeros(0, np.uint64), complete=False)


def recorded_images(folder: RunFolder) -> Images | None:
    """None if there is no record."""
    if not (file := _file(folder)).exists():
        return None
    tensors, record = read_tensors(file, FORMAT_VERSION)
    return Images(tensors["digests"].numpy().view(np.uint64), record["complete"])


def record_trained(folder: RunFolder, images: Images) -> None:
    digests = torch.from_numpy(np.unique(images.digests).view(np.int64))
    write_tensors(_file(folder), {"digests": digests}, {"complete": images.complete}, FORMAT_VERSION)


def _file(folder: RunFolder) -> Path:
    if folder.record_file.exists() or not folder.model_file.exists():
        return folder.path / FILE_NAME
    # An export is passed on, and digests would tell who has an image whether it was in the training set.
    return cache_folder() / "trained" / f"{digest_of(folder.model_file)}.safetensors"
