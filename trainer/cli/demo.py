"""The `demo` command: five models on the handwritten digits, with no download."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Option

from conceptry.trainer.cli.options import Overwrite
from conceptry.utils.console import figure, figure_table

log = logging.getLogger(__name__)

# Folder, label, preset and overrides.
RUNS: tuple[tuple[str, str, str, dict[str, str]], ...] = (
    ("cbm", "CBM", "digits-cbm", {}),
    ("crbm-none", "CRBM", "digits-crbm", {"model.disentangler.name": "none"}),
    ("crbm-hsic", "CRBM + HSIC", "digits-crbm", {"model.disentangler.name": "hsic"}),
    ("eecbm", "EE-CBM", "digits-eecbm", {}),
    ("codebook", "Codebook", "digits-codebook", {}),
)
COLUMNS = ("task_accuracy", "concept_accuracy", "true_concepts", "wrong_concepts", "random_residual")


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put shards, runs and the report.")] = Path(
        "demo"
    ),
    overwrite: Overwrite = False,
) -> None:
    """Train five models on handwritten digits, offline, and write a report of their audits.

    Example: conceptry demo --out demo
    """
    from conceptry.shards.sources.benchmarks.digits import STROKES, read_digits
    from conceptry.shards.writing.writer import write_shards
    from conceptry.trainer.config.loading import load_config
    from conceptry.trainer.report.folder import ReportFolder
    from conceptry.trainer.report.page import write_report
    from conceptry.trainer.training.run import train

    ReportFolder(out / "report", overwrite)  # refuses now what it would refuse after the training
    log.info("Sharding scikit-learn's 1,797 handwritten digits. The concepts are %s.", ", ".join(STROKES))
    log.info("This project defined them, and left them incomplete on purpose: 0, 6 and 8 have the same ones.")
    write_shards(read_digits(), out / "shards", progress=False)
    scores = {}
    for name, label, preset, overrides in RUNS:
        log.info("\n%s", label)
        places = {"data.path": str(out / "shards"), "run.dir": str(out / "runs" / name)}
        scores[label] = train(load_config(preset, overrides | places)).metrics()["test"]
    log.info("")
    report = write_report(
        [out / "runs" / name for name, *_ in RUNS],
        out / "report",
        title="Handwritten digits",
        overwrite=overwrite,
    )
    _print_audit(scores)
    runs = shlex.quote(str(out / "runs"))
    print(f"\nReport: {report.page}")
    print(f"Examples to correct: {report.examples}")
    print("Next:")
    print(f"  tensorboard --logdir {runs}")
    print(f"  conceptry evaluate {runs}/codebook")
    print("  conceptry train digits-crbm model.disentangler.name=club")


def _print_audit(stored: dict[str, dict[str, Any]]) -> None:
    from conceptry.trainer.evaluation.results import Scores
    from conceptry.trainer.evaluation.terminal import print_verdict
    from conceptry.trainer.metrics.table import METRICS

    scores = {label: Scores.model_validate(metrics) for label, metrics in stored.items()}
    table = figure_table("model", *("\n".join(METRICS[name].title.rsplit(" ", 1)) for name in COLUMNS))
    table.title = "Test accuracy, and what interventions do to it"
    for label, model_scores in scores.items():
        table.add_row(label, *(figure(model_scores[name]) for name in COLUMNS))
    table.add_row("trivial baseline", *(figure(model_scores.baseline(name)) for name in COLUMNS), style="dim")
    Console().print("", table)
    print("A model that uses its concepts fails when it is given wrong ones.")
    print("One that stays accurate gets round them through its side channel.\n")
    for label, model_scores in scores.items():
        print_verdict(model_scores.verdict, label)
