"""`conceptry explain`: for each image, a picture of where its concepts are seen."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from conceptry.shards.images.pixels import for_display
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.evaluation.saliency import Choice, concept_maps, likeliest
from conceptry.trainer.inference import inputs
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.ranges import ValueRange
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.outputs import Outputs
from conceptry.utils.spreadsheets import distinct_names

CONCEPTS_DRAWN, BATCH_SIZE, PANELS_IN_A_ROW = 12, 8, 4


def explain(
    run: Path, images: Sequence[Path], out: Path, concepts: Sequence[str], *, overwrite: bool = False
) -> tuple[int, list[Unreadable]]:
    """Returns the number of pictures, and the unreadable images."""
    network = load_whole_network(run).to(choose_device())
    choose = _by_name(network, concepts) if concepts else likeliest(network, CONCEPTS_DRAWN)
    files, faults = list(inputs.named(images, network.config)), []
    # The suffix keeps a picture from taking its own image's place.
    pictures = [f"{stem}-concepts.png" for stem in distinct_names(Path(name).stem for name, _ in files)]
    outputs = Outputs(out, pictures, overwrite=overwrite, inputs=[Path(name) for name, _ in files])
    unwritten = iter(pictures)
    with (
        outputs.writing(),
        torch_settings(network.device),
        progress_bar("Drawing", len(files), shown=len(files) > BATCH_SIZE) as advance,
    ):
        for batch in inputs.batches(files, BATCH_SIZE):
            results, array = inputs.read(batch, network.config)
            faults += [result for result in results if isinstance(result, Unreadable)]
            names = [
                name for result, name in zip(results, unwritten, strict=False) if isinstance(result, str)
            ]
            if names:
                pixels = torch.from_numpy(array)
                drawn = (part.cpu() for part in concept_maps(network, pixels.to(network.device), choose))
                for name, *parts in zip(names, pixels, *drawn, strict=True):
                    outputs.write(name, _sheet(network, *parts))
            advance(len(batch))
    return len(files) - len(faults), faults


def _by_name(network: Network, names: Sequence[str]) -> Choice:
    task = network.config.task
    known = {concept.name: [column] for column, concept in enumerate(task.concepts)}
    known |= {attribute.name: attribute.columns for attribute in task.attributes}
    for name in names:
        if name not in known:
            raise UserError(f"The model has no concept '{name}'. {suggestion(name, known)}")
    places = [torch.tensor(known[name], device=network.device) for name in names]
    return lambda values: torch.stack(
        [candidates[values[:, candidates].argmax(1)] for candidates in places], 1
    )


def _sheet(network: Network, pixels: Tensor, maps: Tensor, columns: Tensor, values: Tensor) -> bytes:
    """The model's input, and each map on it. Every map has its own scale, around 0."""
    array = pixels.permute(1, 2, 0).numpy()
    image = for_display(array) if pixels.is_floating_point() else array
    gray = np.array(image).mean(2)
    values = ValueRange(network.config.task.concepts).clamped(values)
    across = min(PANELS_IN_A_ROW, len(maps) + 1)
    rows = math.ceil((len(maps) + 1) / across)
    figure = Figure((2.6 * across, 2.9 * rows + 0.3), layout="constrained")
    first, *panels = figure.subplots(rows, across, squeeze=False).flat
    for panel in (first, *panels):
        panel.set_axis_off()
    first.imshow(image)
    first.set_title("the model's input", fontsize=9)
    for panel, cells, column in zip(panels, maps, columns.tolist(), strict=False):
        name = network.config.task.concepts[column].name.replace("::", ": ")
        limit = float(cells.abs().max()) or 1
        panel.imshow(gray, "gray", vmin=0, vmax=255, extent=(0, 1, 0, 1))
        panel.imshow(
            cells.numpy(),
            "RdBu_r",
            vmin=-limit,
            vmax=limit,
            alpha=0.55,
            interpolation="bilinear",
            extent=(0, 1, 0, 1),
        )
        panel.set_title(textwrap.fill(f"{name} {values[column]:.2f}", 34), fontsize=9, parse_math=False)
    grid = " × ".join(map(str, maps.shape[1:]))
    figure.supxlabel(f"Red speaks for a concept, blue against. {grid} cells.", fontsize=9)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return file.getvalue()
