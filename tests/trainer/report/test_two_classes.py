"""What a clinician reads of a two-class model: scores with their intervals and counts, and ROC curves."""

from dataclasses import replace

import pytest

from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.evaluation.evaluate import Extras, evaluate
from conceptry.trainer.report import drawing, roc, settings, sources
from conceptry.trainer.report.page import write_report
from tests.trainer.report.making import page_text, read_table, short_run, undrawn


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Every patient has one image. The tiny site has three."""
    source, root, samples = read_digits(), tmp_path_factory.mktemp("two"), []
    for place, sample in enumerate(sorted(source.samples[::2], key=lambda sample: sample.split != "test")):
        site = "tiny" if place < 3 else ("north", "south")[place % 2]
        columns = {"group": f"patient{place}", "site": site, "patient_id": f"P{place % 2}"}
        samples.append(replace(sample, label=int(sample.label > 4), columns=columns))
    write_shards(
        replace(source, classes=["no", "yes"], samples=samples), root / "data", workers=1, progress=False
    )
    return short_run("digits-cbm", root / "data", root / "run", {"train.epochs": 2}).path


@pytest.fixture(scope="module")
def audit(run):
    return evaluate(run, extras=Extras(by=["site", "patient_id"]))


@undrawn()
def test_scores_have_their_intervals_and_counts_and_the_worst_group_its_score(run, audit):
    report = write_report([run])
    row, text = read_table(report, "audit")[0], page_text(report.page)
    low, high = audit.intervals["sensitivity"]
    assert (float(row["Sensitivity, from"]), float(row["Sensitivity, to"])) == (low, high)
    assert int(row["Sensitivity (samples)"]) == audit.classes[1].samples < int(row["Samples"])
    assert f"Sensitivity {audit['sensitivity']:.3f} ({low:.3f} to {high:.3f})" in text
    assert f"“yes” , the positive class, above a probability of {audit['threshold']:#.3g}" in text
    concepts = read_table(report, "concepts-1-cbm")
    assert [int(concept["Positives"]) for concept in concepts] == [
        scores.positives for scores in audit.concepts
    ]
    ranks = {group["Value"]: group["Rank"] for group in read_table(report, "subgroups")}
    assert ranks == {"north": "", "south": "", audit.subgroups["site"].worst: "worst AUROC"}
    assert {"roc.pdf", "roc-by-1.pdf"} <= {path.name for path in report.page.parent.glob("figures/*")}


def test_roc_curves_mark_the_threshold_and_leave_out_individuals(run, audit, monkeypatch):
    monkeypatch.setattr(drawing, "finished", lambda name, figure, plots: plots)
    (study,) = settings.studies(sources.gather([run]))
    (plot,) = roc.roc_curves(study)
    curve, threshold, _ = (line.get_xydata().tolist() for line in plot.lines)
    assert curve == list(map(list, audit.roc))
    assert threshold == [[1 - audit["specificity"], audit["sensitivity"]]]
    assert all(group.ranked for group in audit.subgroups["patient_id"].groups)
    ((column, (plot,)),) = roc.subgroup_curves(study).items()
    assert (column, plot.get_legend_handles_labels()[1]) == ("site", ["north", "south", "guessing"])
