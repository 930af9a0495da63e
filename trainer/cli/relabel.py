"""The `relabel` command."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from conceptry.shards.tables.options import TableOptions
from conceptry.trainer.cli.option_groups import with_option_groups
from conceptry.trainer.cli.shard import Tables
from conceptry.trainer.cli.shard_output import ShardOutput


@with_option_groups
def relabel(
    location: Annotated[str, Argument(metavar="SHARDS", help="Shards of images or features, or their URL.")],
    paths: Tables,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the new shards to.")],
    options: TableOptions,
    images: Annotated[
        Path | None,
        Option(help="A folder or archive with corrected images that the shards lack. They join training."),
    ] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out bad rows, and count them.")] = False,
) -> None:
    """Change concepts, labels or splits without decoding or embedding again.

    The column image names the samples. The other columns replace what is stored, and the rest stays.
    A file of corrections, with the columns image, concept and value, changes those cells and no others.

    Example: conceptry relabel data/knees corrections.csv --images new-knees --out data/knees-2
    """
    from conceptry.shards.reader import ShardSet
    from conceptry.shards.sources.relabel import read_relabelled

    shards = ShardSet(location)
    output = ShardOutput(out, shards.manifest.seed, skip_bad=skip_bad)
    with output.unpacked(images) if images else nullcontext() as folder:
        output.write(read_relabelled(shards, paths, replace(options, seed=output.seed), folder))
