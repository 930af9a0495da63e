"""The `relabel` command."""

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
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out bad rows, and count them.")] = False,
) -> None:
    """Change concepts, labels or splits without decoding or embedding again.

    The column image names the samples. The other columns replace what is stored, and the rest stays.
    """
    from conceptry.shards.reader import ShardSet
    from conceptry.shards.sources.relabel import read_relabelled

    shards = ShardSet(location)
    output = ShardOutput(out, shards.manifest.seed, skip_bad=skip_bad)
    output.write(read_relabelled(shards, paths, replace(options, seed=output.seed)))
