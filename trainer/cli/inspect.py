"""The `inspect` command."""

from typing import Annotated

from typer import Argument, Option

from conceptry.utils.console import print_json


def inspect(
    location: Annotated[str, Argument(metavar="DIR", help="A folder of shards, or its URL.")],
    verify: Annotated[bool, Option("--verify", help="Read every byte and test the checksums.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the splits, the class balance, and each concept's positive and unknown rates.

    Example: conceptry inspect data/mine --verify
    """
    from conceptry.shards.reader import ShardSet
    from conceptry.shards.summary import print_summary, summarise

    shards = ShardSet(location)
    shards.verify() if verify else shards.check()
    summary = summarise(shards) | {"verified": verify}
    print_json(summary) if as_json else print_summary(summary)
