"""Animals with Attributes 2 (Xian et al. 2018). Concepts are per class; the images have no official split."""

from pathlib import Path

import numpy as np

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.sources.benchmarks.text_files import read_matrix, read_names
from conceptry.shards.sources.files.layout import find, list_images, require
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits, drawn_splits


def read_awa2(
    root: Path,
    *,
    continuous: bool = False,
    val_fraction: float = 0.1,
    test_fraction: float = 0.2,
    seed: int = 0,
) -> Source:
    listing = require(root, "classes.txt", of="Animals with Attributes 2")
    classes, predicates = read_names(listing), read_names(listing.with_name("predicates.txt"))
    path = listing.with_name(f"predicate-matrix-{'continuous' if continuous else 'binary'}.txt")
    matrix = read_matrix(path, len(predicates)).astype(np.float32)
    if len(matrix) != len(classes):
        raise UserError(
            f"{path} has {len(matrix)} rows for {len(classes)} classes. Restore the original file."
        )
    if continuous:
        matrix[matrix == -1] = np.nan
    elif not np.isin(matrix, (0, 1)).all():
        raise UserError(f"{path} should hold only 0 and 1. Restore the original file.")
    folder = find(root, "JPEGImages")
    if folder is None:
        raise UserError(f"Found no JPEGImages under {root}. AwA2-base.zip has none; give AwA2-data.zip.")

    # Labels follow classes.txt, which is not in alphabetical order.
    label_of = {name.replace(" ", "+").casefold(): label for label, name in enumerate(classes)}
    found = list_images(folder)
    images, labels, problems = [], [], found.problems
    for image in found.images:
        name, *below = image.relative_to(folder).parts
        if not below:
            problems.append(f"{image} is in no class's folder")
        elif (label := label_of.get(name.replace(" ", "+").casefold())) is None:
            problems.append(f"{image}: class '{name}' is not in {listing}")
        else:
            images.append(image)
            labels.append(label)
    problems += [
        f"{listing}: class '{classes[label]}' has no images in {folder}"
        for label in sorted(set(range(len(classes))) - set(labels))
    ]
    splits = draw_splits(labels, val=val_fraction, test=test_fraction, seed=seed)
    return Source(
        name="awa2",
        concepts=[
            Concept(name=name, group=name, kind="continuous" if continuous else "binary")
            for name in predicates
        ],
        classes=classes,
        samples=[
            Sample(image.relative_to(folder).as_posix(), image, label, matrix[label], split)
            for image, label, split in zip(images, labels, splits, strict=True)
        ],
        protocol={
            "concepts": "continuous" if continuous else "binary",
            "val_fraction": val_fraction,
            "test_fraction": test_fraction,
            "seed": seed,
        },
        problems=problems,
        drawn_splits=drawn_splits(val_fraction, test_fraction),
    )
