"""Measures how often the hottest cell of `explain`'s map lies in a box that NIH's radiologists drew.

    python tests/tools/pointing_game.py RUN IMAGES BBox_List_2017.csv

Only the boxes of the run's test images count, each with the map of its own finding. A cell counts by its
centre. Against that stands always pointing at the image's centre. The run must see the whole image.
"""

import csv
import sys
from pathlib import Path

import torch

from conceptry.trainer.evaluation.evaluate import run_shards
from conceptry.trainer.evaluation.saliency import concept_maps
from conceptry.trainer.inference import inputs
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.trainer.runs.folder import RunFolder

SIDE = 1024  # of the images on which the boxes were drawn
FINDINGS = {"Infiltrate": "Infiltration"}  # as the two tables spell it


def hottest_point(network, image, finding):
    column = [concept.name for concept in network.config.task.concepts].index(finding)
    pixels = torch.from_numpy(inputs.read([(str(image), image)], network.config)[1])
    cells = concept_maps(network, pixels, lambda _: torch.tensor([[column]])).maps[0, 0]
    row, place = divmod(int(cells.argmax()), cells.shape[1])
    return (place + 0.5) / cells.shape[1] * SIDE, (row + 0.5) / cells.shape[0] * SIDE


def hits(run, images, table):
    network = load_whole_network(run)
    tested = {Path(name).name for name in run_shards(RunFolder(run)).split("test").names}
    for name, finding, *box in csv.reader(Path(table).read_text().splitlines()[1:]):
        if name in tested:
            left, top, width, height = map(float, box[:4])
            hottest = hottest_point(network, next(Path(images).rglob(name)), FINDINGS.get(finding, finding))
            yield [
                0 <= x - left <= width and 0 <= y - top <= height for x, y in (hottest, (SIDE / 2, SIDE / 2))
            ]


if __name__ == "__main__":
    found = torch.tensor(list(hits(*sys.argv[1:]))).float()
    print(
        f"{len(found)} boxes: the hottest cell {found[:, 0].mean():.3f}, the centre {found[:, 1].mean():.3f}"
    )
