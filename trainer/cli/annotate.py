"""The `annotate` command."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from conceptry.trainer.cli.options import Nproc
from conceptry.trainer.cli.train import share_among_ranks
from conceptry.utils.process import keep_freed_memory

DEFAULT_MODEL = "timm/vit_base_patch32_clip_224.openai"
DROPPED_SHOWN = 100


def annotate(
    data: Annotated[str, Argument(metavar="SHARDS", help="Shards of images, or of features made from them.")],
    concepts: Annotated[Path, Option(metavar="FILE", help="A phrase on each line, or NAME = PHRASE.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the new shards to.")],
    model: Annotated[
        str, Option(metavar="NAME", help="open_clip's repository on the hub, ARCHITECTURE/TAG, or a folder.")
    ] = DEFAULT_MODEL,
    features: Annotated[
        bool, Option("--features", help="Store the model's embeddings as cached features, and no images.")
    ] = False,
    labels: Annotated[
        Path | None, Option(metavar="TABLE", help="Your own labels of some images, to calibrate phrases.")
    ] = None,
    binary: Annotated[bool, Option("--binary", help="Store 0 or 1, and not scores.")] = False,
    similarity: Annotated[
        float,
        Option(
            min=0,
            max=1,
            help="Drop a phrase that is this similar to a class's name or another phrase; 1 is off.",
        ),
    ] = 0.9,
    least_score: Annotated[
        float | None,
        Option(min=-1, max=1, help="The cosine that a phrase's five best images must exceed; -1 is off."),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="The encoding of the phrases and labels, such as cp1252, if not UTF-8."),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Images in one pass of a rank.")] = 64,
    precision: Annotated[Literal["auto", "fp32", "bf16"], Option(help="As train.precision.")] = "auto",
    nproc: Nproc = 1,
) -> None:
    """Score phrases on each image with CLIP or SigLIP, as concepts. The same command again resumes.

    Example: conceptry annotate data/photos --concepts phrases.txt --out data/phrases --features
    """
    share_among_ranks(nproc, "The same command keeps the images that are embedded already.")
    from conceptry.shards.summary import print_annotation
    from conceptry.trainer.annotation import annotate as annotation
    from conceptry.trainer.annotation.phrases import Cutoffs

    keep_freed_memory()
    cutoffs = Cutoffs(similarity, least_score)
    options = annotation.Options(
        model, labels, binary, features, cutoffs, batch_size, precision, encoding=encoding
    )
    if (manifest := annotation.annotate(data, concepts, out, options)) and manifest.annotator:
        print_annotation(manifest.annotator, DROPPED_SHOWN)
        images = sum(split.count for split in manifest.splits.values())
        print(
            f"{out} holds {len(manifest.concepts):,} concepts for {images:,} images. They are "
            f"model-labelled, by {manifest.annotator.model}."
        )
        if manifest.features:
            print(f"Next: conceptry train phrases-cbm {shlex.quote(f'data.path={out}')}")
        else:
            print(f"Next: conceptry embed {shlex.quote(str(out))} --out DIR")
