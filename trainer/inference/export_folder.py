"""An export's files: their names, the two that describe it, and how an earlier export is known."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import Template

from conceptry.trainer.migrations.export import recovered_digests
from conceptry.trainer.network.network import NetworkConfig
from conceptry.trainer.network.registry import short_model_name
from conceptry.trainer.runs.weights import MODEL_VERSION, read_tensors
from conceptry.utils.errors import UserError
from conceptry.utils.outputs import BLANK_SEAL, digest_of, is_unchanged

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS, README = "export.json", "model.safetensors", "README.md"
PROGRAM, PREPROCESSING, ONNX = "model.pt2", "preprocess.pt2", "model.onnx"
FILES = (DESCRIPTION, WEIGHTS, README, PROGRAM, PREPROCESSING, ONNX)
INSTRUCTIONS = Template(
    """\
# An exported concept model

`export.json` has the names of the classes and concepts, in the order of the outputs. `model.safetensors`
holds the same weights for `conceptry predict`.

```python
import numpy as np
import {{ "onnxruntime" if onnx else "torch" }}
{% if config.features %}

inputs = np.load("embedding.npy").astype(np.float32).reshape(-1, {{ config.features.width }})
{% elif config.float_pixels %}

{% set scale = config.float_range and "on the scale of training, %g to %g" | format(*config.float_range) %}
inputs = np.load("image.npy").astype(np.float32)  # {{ scale or "with 1 for white" }}
inputs = np.tile(np.atleast_3d(inputs), (1, 1, 1, 1 if inputs.shape[2:] == (3,) else 3))
{% else %}
from PIL import Image, ImageOps

image = ImageOps.exif_transpose(Image.open("image.jpg"))
assert not image.mode.startswith(("I", "F")), "Bring this image to 8 bits first."
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
inputs = np.array(image)[None]  # uint8 of (batch, height, width, 3), in any size
{% endif %}
mask = np.zeros((len(inputs), {{ config.task.concepts | length }}), bool)  # the concepts to replace
values = np.zeros(mask.shape, np.float32)  # their values: 0 to 1, a grade or a measurement
{% set outputs = "class_probabilities, concepts" ~ (", predicted_class" if config.threshold else "") %}
{% if onnx %}
model = onnxruntime.InferenceSession("model.onnx")
{{ outputs }} = model.run(None, {"inputs": inputs, "mask": mask, "values": values})
{% else %}
inputs, mask, values = map(torch.from_numpy, (inputs, mask, values))
model = torch.export.load("model.pt2").module()
{% if not config.features %}
preprocess = torch.export.load("preprocess.pt2").module()
inputs = preprocess(inputs)  # images of different sizes can be joined after this
{% endif %}
{{ outputs }} = model(inputs, mask, values)
{% endif %}
{% if not config.threshold %}
predicted_class = class_probabilities.argmax(1)
{% endif %}
```
{% if config.threshold %}

Take the class from `predicted_class`, and not from the larger probability. It is the positive class,
{{ config.task.positive }}, where that has a probability above {{ "%.4g" | format(config.threshold) }}.
{% if config.corrected_threshold %}
As concepts are set, that threshold moves towards {{ "%.4g" | format(config.corrected_threshold) }}.
{% endif %}
{% endif %}

A value that is set outside its concept's range stops the program with an error.
{% if not config.features %}

The export crops, scales and normalises an image exactly as conceptry does, so do none of that yourself.
{% if config.pixel_range %}
{% set ends = "%g as black and %g as white" | format(*config.pixel_range) %}
Bring an image of more than 8 bits to 8, with {{ ends }}.
{% endif %}
{% if config.preprocessing.reduced_jpeg %}
This model was trained with `data.reduced_jpeg`. On a JPEG of at least twice its input's size, `conceptry
predict` sees slightly other pixels than a full decoder gives, and may answer otherwise.
{% endif %}
{% if config.float_pixels %}

Bring a DICOM file's values to the scale of training, as the training images were.
{% else %}

A DICOM file must first become the picture that a viewer shows. Put this in place of `Image.open`:

```py
import pydicom  # a compressed file also needs a decoder, such as python-gdcm

file = pydicom.dcmread("image.dcm")
pixels = pydicom.pixels.apply_modality_lut(file.pixel_array, file).astype(float)
{% if config.pixel_range %}
black, white = {{ config.pixel_range | join(", ") }}  # in place of the file's window, above 8 bits
shown = np.clip((pixels - black) / (white - black), 0, 1)
{% else %}
centre, width = (float(np.ravel(tag)[0]) for tag in (file.WindowCenter, file.WindowWidth))
shown = np.clip((pixels - centre + 0.5) / (width - 1) + 0.5, 0, 1)
{% endif %}
if file.PhotometricInterpretation == "MONOCHROME1":
    shown = 1 - shown
image = Image.fromarray(np.rint(255 * shown).astype(np.uint8))
```
{% if not config.pixel_range %}

If the file has a VOI lookup table or a sigmoid window, apply that in place of this window. If it has no
window and more than 8 bits, its least and greatest values are black and white.
{% endif %}
{% endif %}
{% endif %}
{% if config.task.categorical %}

A concept under `categorical` in `export.json` has a column for each value. Set one of them to 1, and the
others become 0: its values always sum to 1.
{% endif %}
""",
    trim_blocks=True,
)


def description_of(config: NetworkConfig, card: dict[str, Any], digests: dict[str, str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "seal": BLANK_SEAL,
        "model": short_model_name(config.model.name),
        "classes": config.task.classes,
        "concepts": [concept.model_dump() for concept in config.task.concepts],
        "categorical": {
            concept.name: dict(zip(concept.values, concept.columns, strict=True))
            for concept in config.task.attributes
            if concept.values
        },
        **card,
        "preprocessing": config.preprocessing.model_dump(),
        "pixel_range": config.pixel_range,
        "float_range": config.float_range,
        "torch": str(torch.__version__),
        "sha256": digests,
    }


def vouched(folder: Path) -> dict[str, str]:
    """The files of an earlier export, which may have been moved here."""
    with suppress(OSError, ValueError, LookupError, TypeError, UserError):
        text = (folder / DESCRIPTION).read_bytes()
        description = json.loads(text)
        if "sha256" in description:
            listed = {name: digest for name, digest in dict(description["sha256"]).items() if name in FILES}
            return listed | ({DESCRIPTION: digest_of(text)} if is_unchanged(text) else {})
        files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}
        return recovered_digests(files, description, read_tensors(folder / WEIGHTS, MODEL_VERSION)[1])
    return {}
