"""The `review` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from conceptry.trainer.cli.options import Overwrite, TrustCode
from conceptry.trainer.cli.predict import Out, Run, end_on
from conceptry.utils.launch import Launch


def review(
    run: Run,
    out: Out,
    images: Annotated[
        list[Path] | None,
        Argument(metavar="[IMAGE...]", help="New image files, or folders of them, to choose from."),
    ] = None,
    data: Annotated[
        str | None, Option(metavar="SHARDS", help="Shards to choose from. By default, the run's own.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="Choose from val or test, and not from the training split.")
    ] = None,
    count: Annotated[int, Option(metavar="N", help="How many cases.")] = 50,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a page on which an expert corrects the cases whose answer a correction is likeliest to change.

    The page works offline, and saves a corrections.csv for `relabel` and `predict --corrections`.

    Example: conceptry review runs/knees --count 50 --out review
    """
    if Launch.from_environment().rank > 0:
        return
    from conceptry.trainer.network.trust import trusting_code
    from conceptry.trainer.review.page import write_review

    with trusting_code(trust_code):
        written = write_review(
            run, out, images=images or (), data=data, split=split, count=count, overwrite=overwrite
        )
    print(f"Wrote {written.cases:,} of {written.offered:,} cases to {written.page}.")
    print("The page holds their images and names. Its button saves the expert's corrections.csv.")
    end_on(written.faults)
