"""Samples as `assets/cases.js` shows them, in the gallery and in a review: their pictures, the model's
answers, and what a browser needs to correct them as the model would."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.images.transform import Box, centre_box
from conceptry.trainer.evaluation.saliency import Choice, by_attention, concept_maps
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding
from conceptry.trainer.report.replay import NotReplayable, packed, replay_of

LOSSLESS_BYTES = 64 << 10  # a picture that takes more as a PNG becomes a JPEG


def described(
    network: Network, encoding: Encoding, names: Sequence[str], annotations: Annotations
) -> dict[str, Any]:
    """Without pictures, which `picture` and `add_maps` give to each of its `examples`."""
    config, task = network.config, network.config.task
    output, truth = network.predict(encoding), annotations.concepts.masked_fill(~annotations.known, torch.nan)
    try:
        replay, obstacle = replay_of(network, encoding), None
    except NotReplayable as error:
        replay, obstacle = None, str(error)
    return {
        "classes": task.classes,
        "threshold": config.threshold,
        "positive": task.positive,
        "concepts": [
            attribute._asdict() | {"levels": task.concepts[attribute.columns[0]].levels}
            for attribute in task.attributes
        ],
        "examples": [
            {
                "name": name,
                "image": None,
                "label": None if label == UNLABELLED else label,
                "answer": int(network.decide(output.label_logits[row])),
                "probabilities": packed(output.label_logits[row].softmax(0)),
                "values": packed(output.concepts[row]),
                "truth": packed(truth[row]),
            }
            for row, (name, label) in enumerate(zip(names, annotations.label.tolist(), strict=True))
        ],
        "replay": replay,
        "obstacle": obstacle,
    }


def picture(image: Image.Image, side: int, preprocessing: Preprocessing) -> dict[str, Any]:
    """The whole image, with at most `side` pixels each way. `box` is the part that the model sees."""
    (width, height), seen = image.size, preprocessing.image_size
    box = centre_box(height, width, preprocessing)
    if preprocessing.resize == "pad":
        box = Box((height - seen) // 2, (width - seen) // 2, seen, seen)
    colours = np.asarray(image)
    # From the pixels alone: Pillow would save a file's comment too, which may name a patient.
    image = Image.fromarray(colours[:, :, 0] if (colours == colours[:, :, :1]).all() else colours)
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    kind, data = "png", b""
    if image.width * image.height <= 4 * LOSSLESS_BYTES:
        data = _encoded(image, kind)
    if not 0 < len(data) <= LOSSLESS_BYTES:
        kind, data = "jpeg", _encoded(image, "jpeg")
    return {
        "image": f"data:image/{kind};base64,{base64.b64encode(data).decode()}",
        "size": image.size,
        "box": [box.top / height, box.left / width, box.height / height, box.width / width],
    }


def _encoded(image: Image.Image, kind: str) -> bytes:
    data = io.BytesIO()
    image.save(data, kind, quality=90, subsampling=0)
    return data.getvalue()


def add_maps(examples: Sequence[dict[str, Any]], network: Network, pixels: Tensor, choose: Choice) -> None:
    """By column, and each scaled to -100 .. 100."""
    maps, columns, _ = concept_maps(network, pixels.to(network.device), choose)
    scaled = (100 * maps / maps.abs().amax((2, 3), keepdim=True)).nan_to_num().round().int().tolist()
    for example, grids, places in zip(examples, scaled, columns.tolist(), strict=True):
        example["maps"] = dict(zip(map(str, places), grids, strict=True))
        example["signed_maps"] = not by_attention(network)
