"""A folder with a model's weights, its names, and a program that runs with torch or onnxruntime alone."""

import io
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import Dim

from conceptry.trainer.backbones.backbone import TimmRecord
from conceptry.trainer.inference.export_card import card_of, card_text
from conceptry.trainer.inference.export_folder import (
    DESCRIPTION,
    FILES,
    INSTRUCTIONS,
    ONNX,
    PREPROCESSING,
    PROGRAM,
    README,
    WEIGHTS,
    description_of,
    vouched,
)
from conceptry.trainer.inference.resize import Resize
from conceptry.trainer.internals.torch import assert_in_graph
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import build_model
from conceptry.trainer.parts.contract import Intervention, ModelConfig
from conceptry.trainer.parts.ranges import ValueRange
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.migrations.books import refuse_individuals
from conceptry.trainer.runs.trained import remember_export
from conceptry.trainer.runs.weights import save_model
from conceptry.utils.errors import UserError
from conceptry.utils.files import json_text
from conceptry.utils.locations import last_name, without_folders
from conceptry.utils.outputs import Outputs, digest_of, sealed

OUT_OF_RANGE = "A value that is set lies outside its concept's range: 0 to 1, or its levels in export.json."


class _Program(nn.Module):
    """Gives the classes' probabilities and the concepts; and under a threshold, the predicted class."""

    zero_if_in_range: Tensor

    def __init__(self, network: Network, preprocess: nn.Module) -> None:
        super().__init__()
        self.network, self.preprocess = network, preprocess
        self.range = ValueRange(network.config.task.concepts)
        self.register_buffer("zero_if_in_range", torch.zeros(1))

    def forward(self, pixels: Tensor, mask: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        refused = (mask & ~self.range.allows(values)).any(1)
        assert_in_graph(~refused.any(), OUT_OF_RANGE)
        # ONNX drops assertions, but it refuses an index past a tensor's end.
        values = values + self.zero_if_in_range.index_select(0, refused.long())[:, None]
        encoding = self.network.encode(self.preprocess(pixels))
        output = self.network.predict(encoding, Intervention(mask, values))
        answers = output.label_logits.softmax(1), self.range.clamped(output.concepts)
        if self.network.config.threshold is None:
            return answers
        return *answers, self.network.decide(output.label_logits, mask)


def export(
    run: str | Path, out: Path, form: Literal["pt2", "onnx"] = "pt2", *, overwrite: bool = False
) -> None:
    if form == "onnx" and find_spec("onnxscript") is None:
        raise UserError("--format onnx needs onnxscript. Install it with: pip install 'conceptry[onnx]'")
    source = RunFolder(run)
    outputs = Outputs(
        out, FILES, overwrite=overwrite, inputs=[source.path, source.model_file], vouched=vouched(out)
    )
    network = load_whole_network(run)
    refuse_individuals(source, network)
    config = _without_places(network)
    card = card_of(source, config)
    with outputs.writing(obsolete=FILES):  # the other format's programs may hold another model
        digests = {}
        readme = INSTRUCTIONS.render(config=config, onnx=form == "onnx") + card_text(card, config)
        files = _programs(network, form) | {README: readme.encode()}
        for name, content in files.items():
            outputs.write(name, content)
            digests[name] = digest_of(content)
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        save_model(outputs.staged(WEIGHTS), config, weights, step=None)
        digests[WEIGHTS] = digest_of(outputs.staged(WEIGHTS))
        outputs.write(DESCRIPTION, sealed(json_text(description_of(config, card, digests)).encode()))
    if source.path.is_dir():
        remember_export(source, out)


def _without_places(network: Network) -> NetworkConfig:
    """With a name in place of each path. The export's weights and timm's record make the files needless."""
    config = network.config
    changes: dict[str, Any] = {
        "model": _options_without_places(network),
        "source": config.source and last_name(config.source),
        "task": config.task.model_copy(update={"labelled_by": without_folders(config.task.labelled_by)}),
    }
    if backbone := config.backbone:
        name, weights = without_folders(backbone.name), backbone.weights and last_name(backbone.weights)
        timm = config.timm or TimmRecord.of(backbone.name, config.preprocessing.image_size)
        changes["backbone"] = backbone.model_copy(update={"name": name, "weights": weights})
        changes["timm"] = timm.model_copy(update={"name": name, "arguments": without_folders(timm.arguments)})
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
        return {ONNX: _as_onnx(whole, config)}
    programs = {PROGRAM: traced(nn.Identity(), prepared, batch)}
    if not config.features:
        programs[PREPROCESSING] = torch.export.export(resize, (images,), dynamic_shapes=(any_size,))
    files = {name: io.BytesIO() for name in programs}
    for name, program in programs.items():
        torch.export.save(_without_sources(program), files[name])
    return {name: file.getvalue() for name, file in files.items()}


def _as_onnx(program: torch.export.ExportedProgram, config: NetworkConfig) -> bytes:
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
                output_names=["class_probabilities", "concepts"]
                + ["predicted_class"] * bool(config.threshold),
                custom_translation_table={torch.ops.aten.log_sigmoid.default: log_sigmoid},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"The model {config.model.name} has a step that ONNX lacks. Use --format pt2."
        ) from error
    assert converted is not None
    model = converted.model_proto
    _clear_notes(model)
    for node in model.graph.node:
        if node.op_type == "Gather" and node.input[0] == "zero_if_in_range":
            node.name = OUT_OF_RANGE  # which onnxruntime's error quotes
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
