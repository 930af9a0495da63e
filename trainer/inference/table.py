"""Predictions for many images as one CSV file. It leaves out the contributions, which cost far more."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.inference import inputs
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.inference.interventions import Interventions, Settings
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.parts.ranges import ValueRange
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch
from conceptry.utils.outputs import Outputs
from conceptry.utils.spreadsheets import csv_text, distinct_names
from conceptry.utils.workers import ordered_map


def write_predictions(
    run: Path,
    images: Sequence[Path],
    out: Path,
    intervene: Settings,
    *,
    corrections: Path | None = None,
    overwrite: bool = False,
) -> tuple[int, list[Unreadable]]:
    """Returns the number of rows, and the unreadable images, whose rows hold only their name."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"--out takes the name of a .csv file to write, not {out}.")
    sources = [run, *images, *([corrections] if corrections else [])]
    outputs = Outputs(out.parent, [out.name], overwrite=overwrite, inputs=sources)
    device, faults = choose_device(), []
    network = load_whole_network(run).to(device)
    if network.backbone is not None:
        network.backbone.laid_out()
    config = network.config
    files = list(inputs.named(images, config))
    interventions = Interventions(network, intervene, corrections, (name for name, _ in files))
    headings = distinct_names(
        ["image", "label", "confidence", *(concept.name for concept in config.task.attributes)]
    )
    workers = Ranks(device, Launch.from_environment()).loader_workers(None, images=True)
    with (
        outputs.writing(),
        outputs.staged(out.name).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        torch_settings(device),
        progress_bar("Predicting", len(files), shown=True) as advance,
        closing(
            ordered_map(partial(inputs.read, config=config), lambda: inputs.batches(files), workers)
        ) as read,
    ):
        file.write(csv_text([headings]))
        for results, pixels in read:
            intervention = interventions.of([result for result in results if isinstance(result, str)])
            rows = iter(_rows(network, torch.from_numpy(pixels), intervention) if len(pixels) else [])
            blank = [""] * (len(headings) - 1)
            file.write(
                csv_text(
                    [result, *next(rows)] if isinstance(result, str) else [result.image, *blank]
                    for result in results
                )
            )
            faults += [result for result in results if isinstance(result, Unreadable)]
            advance(len(results))
    return len(files), faults


@torch.inference_mode()
def _rows(network: Network, pixels: Tensor, intervention: Intervention | None) -> list[tuple[object, ...]]:
    task = network.config.task
    output = network.predict(network.encode(pixels.to(network.device)), intervention)
    logits, concepts = output.label_logits.cpu(), ValueRange(task.concepts).clamped(output.concepts.cpu())
    labels = network.decide(output.label_logits, intervention.mask if intervention else None).cpu()
    confidence = logits.softmax(1).gather(1, labels[:, None])[:, 0]
    columns: list[list[object]] = [[task.classes[label] for label in labels.tolist()], _brief(confidence)]
    for concept in task.attributes:
        values = concepts[:, concept.columns]
        if concept.values:
            columns.append([concept.values[place] for place in values.argmax(1).tolist()])
        else:
            columns.append(_brief(values[:, 0]))
    return list(zip(*columns, strict=True))


def _brief(values: Tensor) -> list[object]:
    return [float(f"{value:.6g}") for value in values.tolist()]
