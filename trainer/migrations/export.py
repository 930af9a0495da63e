"""Exports of the releases that listed no digests of their files, which a new export may replace."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Template

from conceptry.utils.outputs import digest_of

_DESCRIPTION_KEYS = {
    "format_version",
    "model",
    "classes",
    "concepts",
    "categorical",
    "preprocessing",
    "pixel_range",
    "torch",
}
# As those exports worded it, to the letter.
_INSTRUCTIONS = Template(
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

inputs = np.load("image.npy").astype(np.float32)  # with 1 for white
inputs = np.tile(np.atleast_3d(inputs), (1, 1, 1, 1 if inputs.shape[2:] == (3,) else 3))
{% else %}
from PIL import Image, ImageOps

image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
inputs = np.array(image)[None]  # uint8 of (batch, height, width, 3), in any size
{% endif %}
mask = np.zeros((len(inputs), {{ config.task.concepts | length }}), bool)  # the concepts to replace
values = np.zeros(mask.shape, np.float32)  # their values: 0 to 1, a grade or a measurement
{% if onnx %}
model = onnxruntime.InferenceSession("model.onnx")
class_probabilities, concepts = model.run(None, {"inputs": inputs, "mask": mask, "values": values})
{% else %}
inputs, mask, values = map(torch.from_numpy, (inputs, mask, values))
model = torch.export.load("model.pt2").module()
{% if not config.features %}
preprocess = torch.export.load("preprocess.pt2").module()
inputs = preprocess(inputs)  # images of different sizes can be joined after this
{% endif %}
class_probabilities, concepts = model(inputs, mask, values)
{% endif %}
```
{% if not config.features %}

The export crops, scales and normalises an image exactly as conceptry does, so do none of that yourself.
Put a transparent image on white first.
{% if config.pixel_range %}
{% set ends = "%g as black and %g as white" | format(*config.pixel_range) %}
Bring an image of more than 8 bits to 8, with {{ ends }}.
{% endif %}
{% if config.preprocessing.reduced_jpeg %}
This model was trained with `data.reduced_jpeg`. On a JPEG of at least twice its input's size, `conceptry
predict` sees slightly other pixels than a full decoder gives, and may answer otherwise.
{% endif %}
{% endif %}
{% if config.task.categorical %}

A concept under `categorical` in `export.json` has a column for each value. Set one of them to 1, and the
others become 0: its values always sum to 1.
{% endif %}
""",
    trim_blocks=True,
)


def recovered_digests(
    files: Mapping[str, bytes], description: Mapping[str, Any], model_record: Mapping[str, Any]
) -> dict[str, str]:
    """Of the files that are as the export wrote them. Its texts follow from the model's record as it is
    stored, and its programs name the code that made them."""
    blueprint = model_record["blueprint"]
    readmes = [_INSTRUCTIONS.render(config=blueprint, onnx=onnx).encode() for onnx in (False, True)]
    same_names = all(description[key] == blueprint["task"][key] for key in ("classes", "concepts"))
    unchanged = {
        "export.json": same_names and description.keys() <= _DESCRIPTION_KEYS,
        "model.safetensors": model_record["step"] is None,  # a run's model has one
        "README.md": files.get("README.md") in readmes,
    }
    return {
        name: digest_of(content)
        for name, content in files.items()
        if unchanged.get(name, b"trainer/inference/" in content)
    }
