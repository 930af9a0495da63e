"""Predictions for many images as one CSV file. It leaves out the contributions, which cost far more."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.inference import inputs
from conceptry.trainer.inference.inputs import Named, Unreadable
from conceptry.trainer.inference.interventions import Interventions, Settings
from conceptry.trainer.inference.kept_batches import KeptBatches, Rows
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.parts.ranges import ValueRange
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError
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
) -> tuple[int, list[Unreadable]] | None:
    """Returns the number of rows, and the unreadable images, whose rows hold only their name.

    Under a launcher the ranks share the images, and all but rank 0 get None. A stopped job resumes.
    """
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UserError(f"--out takes the name of a .csv file to write, not {out}.")
    sources = [run, *images, *([corrections] if corrections else [])]
    outputs = Outputs(out.parent, [out.name], overwrite=overwrite, inputs=sources)
    with join_ranks() as ranks, ExitStack() as stack:
        network = load_whole_network(run).to(ranks.device)
        if network.backbone is not None:
            network.backbone.laid_out()
        # Rank 0 alone lists the folders and reads the corrections, so that all ranks have the same.
        files = ranks.broadcast(list(inputs.named(images, network.config)) if ranks.is_main else [])
        names = [name for name, _ in files]
        interventions = Interventions(network, intervene, corrections if ranks.is_main else None, names)
        interventions.by_image = ranks.broadcast(interventions.by_image)
        kept, batches = KeptBatches(out, network, interventions), list(inputs.batches(files))
        if ranks.is_main:
            stack.enter_context(kept.held())
        ranks.barrier()
        share = batches[ranks.rank :: ranks.world]
        keys = ranks.all_gather(_predict(share, network, interventions, kept, ranks))
        if not ranks.is_main:
            return None
        in_order = [keys[number % ranks.world][number // ranks.world] for number in range(len(batches))]
        return len(files), _write_table(outputs, out.name, network.config.task, map(kept.require, in_order))


def _predict(
    batches: list[list[Named]],
    network: Network,
    interventions: Interventions,
    kept: KeptBatches,
    ranks: Ranks,
) -> list[str]:
    """Adds to `kept` those that it lacks, and gives every batch's key."""

    def read(batch: list[Named]) -> tuple[str, tuple[list[str | Unreadable], np.ndarray] | None]:
        key = kept.key(batch)  # first, so that a file which changes meanwhile counts as changed
        return key, None if kept.get(key) else inputs.read(batch, network.config)

    keys, blank = [], [""] * (2 + len(network.config.task.attributes))
    label = "Predicting" if ranks.world == 1 else f"Predicting rank 0's share, of {ranks.world}"
    with (
        progress_bar(label, sum(map(len, batches)), shown=ranks.is_main) as advance,
        closing(ordered_map(read, lambda: batches, ranks.loader_workers(None, images=True))) as loaded,
    ):
        for batch, (key, missing) in zip(batches, loaded, strict=True):
            if missing:
                results, pixels = missing
                intervention = interventions.of([result for result in results if isinstance(result, str)])
                rows = iter(_rows(network, torch.from_numpy(pixels), intervention) if len(pixels) else [])
                text = csv_text(
                    [result, *next(rows)] if isinstance(result, str) else [result.image, *blank]
                    for result in results
                )
                kept.put(key, Rows(text, [result for result in results if isinstance(result, Unreadable)]))
            keys.append(key)
            advance(len(batch))
    return keys


def _write_table(outputs: Outputs, name: str, task: Task, batches: Iterable[Rows]) -> list[Unreadable]:
    headings = distinct_names(
        ["image", "label", "confidence", *(concept.name for concept in task.attributes)]
    )
    faults = []
    with (
        outputs.writing(),
        outputs.staged(name).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(csv_text([headings]))
        for rows in batches:
            file.write(rows.text)
            faults += rows.faults
    return faults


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
