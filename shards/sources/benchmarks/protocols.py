"""The choices that shape a benchmark's labels and splits.

Each field with an `Option` is a flag of its command, so this module imports nothing that slows `--help`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from conceptry.shards.tables.options import Meaning

CubLabelling = Literal["vote", "class", "image", "soft"]
ValFraction = Annotated[float, Option(min=0, max=1, help="Share to hold out for validation.")]
TestFraction = Annotated[float, Option(min=0, max=1, help="Share to hold out for testing.")]


@dataclass(frozen=True)
class CubProtocol:
    """Where CUB's concept labels come from, and which images validate."""

    concepts: Annotated[
        CubLabelling,
        Option(
            help="vote: each class's majority answer. class: the class-level file, cut at 50. "
            "image: each image's own answers. soft: those, weighted by certainty."
        ),
    ] = "vote"
    val_fraction: ValFraction = 0.2
    split_from: Annotated[
        Path | None,
        Option(help="The CBM paper's split: a list of validation ids, or the folder of its pickles."),
    ] = None
    seed: int = 0


@dataclass(frozen=True)
class ChexpertProtocol:
    """What CheXpert's uncertain and empty cells become, and which images are read."""

    uncertain: Annotated[Meaning, Option(help="What -1 becomes.")] = "absent"
    blank: Annotated[Literal["absent", "unknown"], Option(help="What an empty cell becomes.")] = "absent"
    frontal_only: Annotated[bool, Option("--frontal-only", help="Leave out the lateral views.")] = False
    train_table: Annotated[str, Option(help="The file name of the training table.")] = "train.csv"
    val_fraction: ValFraction = 0.1
    seed: int = 0


@dataclass(frozen=True)
class CelebaProtocol:
    """CelebA's task, its split, and how many of its images are drawn. The defaults are CEM's."""

    target: Annotated[str | None, Option(help="Predict this attribute from the 39 others instead.")] = None
    split: Annotated[
        Literal["random", "official"] | None, Option(help="By default random, or official with --target.")
    ] = None
    one_in: Annotated[
        int | None,
        Option(min=1, help="Draw one image in this many; 12 for the default task and split, else 1."),
    ] = None
    seed: int = 0
