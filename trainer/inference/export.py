"""A folder with a model's weights, its names, and a program that runs with torch or onnxruntime alone."""

import io
import json
import logging
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from jinja2 import Template
from torch import Tensor, nn
from torch.export import Dim

from conceptry_utils.errors import UserError
from conceptry_utils.files import json_text
from conceptry_utils.locations import last_name, without_folders
from conceptry_utils.outputs import BLANK_SEAL, Outputs, digest_of, is_unchanged, sealed
from trainer.inference.resize import Resize
from trainer.models.backbones import TimmRecord
from trainer.models.base import Intervention, ModelConfig
from trainer.models.network import Network, NetworkConfig
from trainer.models.registry import build_model, short_model_name
from trainer.runs.extractor import load_whole_network
from trainer.runs.folder import RunFolder
from trainer.runs.old_books import refuse_individuals
from trainer.runs.trained import remember_export
from trainer.runs.weights import MODEL_VERSION, read_tensors, save_model

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS, README = "export.json", "model.safetensors", "README.md"
PROGRAM, PREPROCESSING, ONNX = "model.pt2", "preprocess.pt2", "model.onnx"
_FILES = (DESCRIPTION, WEIGHTS, README, PROGRAM, PREPROCESSING, ONNX)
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


class _Program(nn.Module):
    def __init__(self, network: Network, preprocess: nn.Module) -> None:
        super().__init__()
        self.network, self.preprocess = network, preprocess

    def forward(self, pixels: Tensor, mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        encoding = self.network.encode(self.preprocess(pixels))
        output = self.network.predict(encoding, Intervention(mask, values))
        return output.label_logits.softmax(1), output.concepts


def export(
    run: str | Path, out: Path, form: Literal["pt2", "onnx"] = "pt2", *, overwrite: bool = False
) -> None:
    if form == "onnx" and find_spec("onnxscript") is None:
        raise UserError("--format onnx needs onnxscript. Install it with: pip install 'conceptry[onnx]'")
    source = RunFolder(run)
    outputs = Outputs(
        out, _FILES, overwrite=overwrite, inputs=[source.path, source.model_file], vouched=_vouched(out)
    )
    network = load_whole_network(run)
    refuse_individuals(source, network)
    config = _without_places(network)
    with outputs.writing(obsolete=_FILES):  # the other format's programs may hold another model
        digests = {}
        files = _programs(network, form) | {
            README: _INSTRUCTIONS.render(config=config, onnx=form == "onnx").encode()
        }
        for name, content in files.items():
            outputs.write(name, content)
            digests[name] = digest_of(content)
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        save_model(outputs.staged(WEIGHTS), config, weights, step=None)
        digests[WEIGHTS] = digest_of(outputs.staged(WEIGHTS))
        outputs.write(DESCRIPTION, sealed(json_text(_description(config, digests)).encode()))
    if source.path.is_dir():
        remember_export(source, out)


def _description(config: NetworkConfig, digests: dict[str, str]) -> dict[str, Any]:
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
        "preprocessing": config.preprocessing.model_dump(),
        "pixel_range": config.pixel_range,
        "torch": str(torch.__version__),
        "sha256": digests,
    }


def _without_places(network: Network) -> NetworkConfig:
    """With a name in place of each path. The export's weights and timm's record make the files needless."""
    config = network.config
    changes: dict[str, Any] = {
        "model": _options_without_places(network),
        "task": config.task.model_copy(update={"labelled_by": without_folders(config.task.labelled_by)}),
    }
    if backbone := config.backbone:
        name, weights = without_folders(backbone.name), backbone.weights and last_name(backbone.weights)
        timm = config.timm or TimmRecord.of(backbone.name, config.preprocessing.image_size)
        changes["backbone"] = backbone.model_copy(update={"name": name, "weights": weights})
        changes["timm"] = timm.model_copy(update={"name": name})
    if features := config.features:
        changes["features"] = features.model_copy(update={"source_path": ""})
    return config.model_copy(update=changes)


def _options_without_places(network: Network) -> ModelConfig:
    """A user's own model may have paths among its options. `save_model` shortens its name."""
    config = network.config
    options = config.model.model_dump(mode="json", exclude={"name"})
    public = without_folders(options)
    if not (paths := [key for key in options if public[key] != options[key]]):
        return config.model
    try:
        model = type(config.model).model_validate(public | {"name": config.model.name})
        with torch.random.fork_rng(devices=[]):
            build_model(model, config.task, len(network.standardizer.mean))
    except (OSError, ValueError) as error:
        raise UserError(
            f"An export holds no path, and with model.{paths[0]}={public[paths[0]]} the model cannot be "
            f"built: {error}. Export it, and later open it, in a working folder that holds that file."
        ) from error
    return model


def _vouched(folder: Path) -> dict[str, str]:
    """The files of an earlier export, which may have been moved here."""
    with suppress(OSError, ValueError, LookupError, TypeError, UserError):
        text = (folder / DESCRIPTION).read_bytes()
        description = json.loads(text)
        if "sha256" in description:
            listed = {name: digest for name, digest in dict(description["sha256"]).items() if name in _FILES}
            return listed | ({DESCRIPTION: digest_of(text)} if is_unchanged(text) else {})
        return _vouched_without_digests(folder, description)
    return {}


def _vouched_without_digests(folder: Path, description: dict[str, Any]) -> dict[str, str]:
    """The first exports listed none. Their texts follow from the weights' record, and their programs name
    the code that made them."""
    _, record = read_tensors(folder / WEIGHTS, MODEL_VERSION)
    blueprint, task = record["blueprint"], record["blueprint"]["task"]
    readmes = [_INSTRUCTIONS.render(config=blueprint, onnx=onnx).encode() for onnx in (False, True)]
    fields = {
        "format_version",
        "model",
        "classes",
        "concepts",
        "categorical",
        "preprocessing",
        "pixel_range",
        "torch",
    }
    same_names = all(description[key] == task[key] for key in ("classes", "concepts"))
    files = {name: (folder / name).read_bytes() for name in _FILES if (folder / name).is_file()}
    known = {
        DESCRIPTION: same_names and description.keys() <= fields,
        WEIGHTS: record["step"] is None,  # a run's own has one
        README: files.get(README) in readmes,
    }
    return {
        name: digest_of(content)
        for name, content in files.items()
        if known.get(name, b"trainer/inference/" in content)
    }


def _programs(network: Network, form: str) -> dict[str, bytes]:
    """By file name. `model.pt2` takes pixels that are already scaled, as programs that call it expect."""
    config, batch = network.config, {0: Dim("batch")}
    size, count = config.preprocessing.image_size, len(config.task.concepts)
    # No size is 1, which torch.export would take for a constant.
    prepared = torch.zeros(2, config.features.width) if config.features else torch.zeros(2, 3, size, size)
    images = torch.zeros(2, 7, 9, 3, dtype=torch.float32 if config.float_pixels else torch.uint8)
    any_size, resize = batch | {1: Dim("height"), 2: Dim("width")}, Resize(config.preprocessing)
    corrections = torch.zeros(2, count, dtype=torch.bool), torch.zeros(2, count)
    if network.backbone is not None:
        network.backbone.precision = "fp32"  # the program is for any CPU
        network.backbone.laid_out(torch.contiguous_format)  # all that a .pt2 stores

    def traced(preprocess: nn.Module, example: Tensor, sizes: object) -> torch.export.ExportedProgram:
        module = _Program(network, preprocess).eval().requires_grad_(False)
        return torch.export.export(module, (example, *corrections), dynamic_shapes=(sizes, batch, batch))

    if form == "onnx":
        whole = (
            traced(nn.Identity(), prepared, batch) if config.features else traced(resize, images, any_size)
        )
        return {ONNX: _as_onnx(whole, config.model.name)}
    programs = {PROGRAM: traced(nn.Identity(), prepared, batch)}
    if not config.features:
        programs[PREPROCESSING] = torch.export.export(resize, (images,), dynamic_shapes=(any_size,))
    files = {name: io.BytesIO() for name in programs}
    for name, program in programs.items():
        torch.export.save(_without_sources(program), files[name])
    return {name: file.getvalue() for name, file in files.items()}


def _as_onnx(program: torch.export.ExportedProgram, model_name: str) -> bytes:
    from onnxscript import opset18

    def log_sigmoid(values: Any) -> Any:
        """torch's own translation takes the logarithm of a sigmoid that has rounded to 0."""
        return opset18.Neg(opset18.Softplus(opset18.Neg(values)))

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            converted = torch.onnx.export(
                program,
                input_names=["inputs", "mask", "values"],
                output_names=["class_probabilities", "concepts"],
                custom_translation_table={torch.ops.aten.log_sigmoid.default: log_sigmoid},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"The model {model_name} has a step that ONNX lacks. Use --format pt2.") from error
    assert converted is not None
    model = converted.model_proto
    _clear_notes(model)
    return model.SerializeToString()


def _without_sources(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Each node would name the files and quote the lines that made it."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def _clear_notes(message: Any) -> None:
    """The exporter's notes, on any part of an ONNX model, hold stack traces."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                _clear_notes(part)
