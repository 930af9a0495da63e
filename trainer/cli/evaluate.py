"""The `evaluate` and `report` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from conceptry.trainer.cli.options import Overwrite, TrustCode
from conceptry.utils.console import print_json
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch


def evaluate(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder.")],
    split: Annotated[str, Option(help="train, val or test.")] = "test",
    data: Annotated[
        str | None,
        Option(metavar="DIR", help="Other shards, whose concepts and classes are matched by name."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        Option(
            metavar="THEIRS=OURS",
            help="The model's name for a concept or class of --data, such as 'Pleural Effusion=Effusion'. "
            "May be repeated.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN", help="Results for each value of a kept column or a concept. May be repeated."
        ),
    ] = None,
    samples: Annotated[Path | None, Option(metavar="FILE.csv", help="Write a row for each sample.")] = None,
    corrupt: Annotated[
        list[float] | None,
        Option(
            metavar="LEVEL", help="Correction curves with this share of salt and pepper. May be repeated."
        ),
    ] = None,
    impurity: Annotated[
        bool, Option("--impurity", help="Also compute the slow leakage scores OIS and NIS.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Audit a run's model: its accuracy, and whether it uses its concepts.

    Example: conceptry evaluate runs/mine --by site --samples samples.csv
    """
    from conceptry.trainer.evaluation import evaluate as evaluation
    from conceptry.trainer.evaluation import terminal
    from conceptry.trainer.network.trust import trusting_code

    extras = evaluation.Extras(by or (), samples, corrupt or (), impurity, overwrite, _renames(rename or []))
    with trusting_code(trust_code):
        audit = evaluation.evaluate(run, split, data, extras=extras)
    if audit is None:
        return
    if as_json:
        print_json(audit.model_dump())
    else:
        terminal.print_audit(audit)


def _renames(texts: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for text in texts:
        theirs, _, ours = (part.strip() for part in text.rpartition("="))
        if not theirs:
            raise UserError(f"--rename takes THEIRS=OURS, such as 'Pleural Effusion=Effusion', not '{text}'.")
        if renames.setdefault(theirs, ours) != ours:
            raise UserError(f"--rename gives '{theirs}' two names. Keep one.")
    return renames


def report(
    paths: Annotated[
        list[Path], Argument(metavar="RUN_OR_SEARCH...", help="Runs, searches, or folders that hold them.")
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="By default `report`, inside the path if you give one, or else in the working folder.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
) -> None:
    """Write an offline page of verdicts, tables and figures, and a page of examples beside it.

    Example: conceptry report runs/first runs/second --out comparison
    """
    if Launch.from_environment().rank > 0:
        return
    from conceptry.trainer.evaluation.terminal import print_verdict
    from conceptry.trainer.network.trust import trusting_code
    from conceptry.trainer.report.page import write_report

    with trusting_code(trust_code):
        written = write_report(paths, out, overwrite=overwrite)
    for label, verdict in written.verdicts:
        print_verdict(verdict, label)
    print(f"Examples, which hold samples of the data: {written.examples}")
    print(f"Report: {written.page}")
