"""The report's tables, from the audits."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from conceptry.trainer.evaluation.results import Audit, AuditedData, ClassScores, Scores, Subgroup, Verdict
from conceptry.trainer.metrics.table import (
    CONCEPT_LEAKAGE,
    CONDITIONS,
    LEAKAGE,
    METRICS,
    PER_CLASS,
    PER_CONCEPT,
)
from conceptry.trainer.report.settings import Setting, Study, grouped, over_runs
from conceptry.trainer.report.sources import Run
from conceptry.trainer.report.tables import COUNT, Badge, Cell, Number, Table, count
from conceptry.utils.locations import last_name

KINDS = {
    "uses": "uses concepts",
    "partly_bypasses": "partly bypasses",
    "bypasses": "bypasses",
    "hides": "hides the label",
    "chance": "at chance",
    "undecided": "undecided",
}
LEAKAGE_SHOWN = {name: title for name, title in LEAKAGE.items() if name != "largest_correlation"}
LEAST_RUNS_FOR_CORRELATION = 4


def audit_table(study: Study) -> Table:
    """The trivial baseline and the classifier on true concepts are rows. The latter is a column where
    settings differ in their concepts or folds."""
    classified = {run.value("concept_classifier.accuracy") for run in study.runs} - {None}
    rows: list[dict[str, Cell]] = []
    for setting in study.settings:
        rows.append(
            {
                "Model": setting.label,
                "Seeds": count(setting.seeds),
                "Folds": count(setting.folds) if setting.folds else None,
                "Runs": count(len(setting.runs)) if setting.folds else None,
                "Verdict": verdict_badge(next(iter(setting.verdicts()), None)),
                "Samples": setting.number("samples", COUNT),
                **metric_cells([run.scores for run in setting.runs]),
                "Chance": setting.number("chance.task_accuracy"),
                "Classifier on true concepts": setting.number("concept_classifier.accuracy")
                if len(classified) > 1
                else None,
            }
        )
    rows.append({"Model": "trivial baseline", **_baseline_cells(study)})
    if len(classified) == 1:
        title = next(filter(None, (run.value("concept_classifier.title") for run in study.runs)), None)
        rows.append({"Model": title or "classifier on true concepts", "Task accuracy": over_runs(classified)})
    return Table.of("audit", rows, references=len(rows) - len(study.settings), topics=metric_topics())


def _baseline_cells(study: Study) -> dict[str, Cell]:
    """Runs on the same samples have one baseline. Those on different concepts share only the label's."""
    same_concepts = len({json.dumps(run.config["data.concepts"]) for run in study.runs}) == 1
    cells: dict[str, Cell] = {}
    for name, metric in METRICS.items():
        if metric.in_report and (same_concepts or not _is_about_concepts(name)):
            values = {_baseline(run.scores, name) for run in study.runs if run.scores[name] is not None}
            cells[metric.title] = over_runs(values - {None}, metric.format)
    return cells


def _baseline(scores: Scores, metric: str) -> float | None:
    """One answer has a sensitivity of 1 and the other a specificity of 1, but a row would claim both."""
    return None if metric in ("sensitivity", "specificity") else scores.baseline(metric)


def verdict_badge(verdict: Verdict | None) -> Badge | None:
    return Badge(KINDS[verdict.kind], verdict.kind) if verdict else None


def other_data_table(study: Study) -> Table | None:
    rows: list[dict[str, Cell]] = []
    for setting in study.settings:
        every_audit = (audit for run in setting.runs for audit in run.other_data)
        for audits in grouped(every_audit, lambda audit: (audit.data.fingerprint, audit.split)):
            rows.append(
                {"Model": setting.label, "Data": other_data_name(audits[0].data), "Split": audits[0].split}
                | {"Runs": count(len(audits))}
                | {"Samples": over_runs((audit.samples for audit in audits), COUNT)}
                | {"Left out as trained on": over_runs((audit.left_out for audit in audits), COUNT)}
                | metric_cells(audits)
            )
    return Table.of("other-data", rows, keys=3, topics=metric_topics()) if rows else None


def remarks(study: Study) -> dict[str, list[str]]:
    """Each sentence that a reader must know, with the models and data of which it is true. It lists none if
    it is true of all the models on their own data."""
    notes: dict[str, dict[str, None]] = {}
    for setting in study.settings:
        for run in setting.runs:
            said = [(setting.label, sentence) for sentence in run.scores.remarks]
            for audit in run.other_data:
                subject = f"{setting.label} on {other_data_name(audit.data)}"
                said += [(subject, text) for text in (*audit.remarks, audit.data.lacking_sentence) if text]
            for subject, sentence in said:
                notes.setdefault(sentence, {})[subject] = None
    everyone = {setting.label for setting in study.settings}
    return {
        sentence: [] if subjects.keys() == everyone else list(subjects)
        for sentence, subjects in notes.items()
    }


def curve_counts(study: Study) -> list[str]:
    """The samples and cells behind the intervention curves."""
    counted = [
        curves for setting in study.featured for run in setting.runs if (curves := run.value("curves"))
    ]
    return list(
        dict.fromkeys(
            f"{curves.samples:,} samples, in which {curves.correctable:,} of {curves.cells:,} concept values "
            "are annotated and so can be corrected"
            if curves.cells
            else f"{curves.samples:,} samples"
            for curves in counted
        )
    )


def other_data_name(data: AuditedData) -> str:
    return f"{last_name(data.location)} ({data.fingerprint[:6]})"


def leakage_table(study: Study) -> Table | None:
    rows = []
    for setting in study.settings:
        if any(run.value("leakage") for run in setting.runs):
            row: dict[str, Cell] = {"Model": setting.label, "Width": setting.number("side_width", COUNT)}
            for key, heading in LEAKAGE_SHOWN.items():
                row[heading] = setting.number(f"leakage.{key}")
                row[f"{heading}, shuffled"] = setting.number(f"leakage.shuffled.{key}")
            rows.append(row)
    return Table.of("leakage", rows) if rows else None


def concept_leakage_table(study: Study) -> Table | None:
    rows: list[dict[str, Cell]] = [
        {"Model": setting.label}
        | {title: setting.number(f"concept_leakage.{key}") for key, title in CONCEPT_LEAKAGE.items()}
        for setting in study.settings
        if any(run.value("concept_leakage") for run in setting.runs)
    ]
    return Table.of("concept-leakage", rows) if rows else None


def head_table(study: Study) -> Table | None:
    rows: list[dict[str, Cell]] = []
    for setting in study.settings:
        heads = [head for run in setting.runs if (head := run.value("concept_head"))]
        if not heads:
            continue
        beaten = [head.control.beaten for head in heads if head.control]
        outcome = "yes" if all(beaten) else "in some runs" if any(beaten) else "no"
        rows.append(
            {
                "Model": setting.label,
                "Effective concepts": setting.number("concept_head.effective_concepts", ",.1f"),
                "Head alone": setting.number("concept_head.accuracy"),
                "On random directions": setting.number("concept_head.control.accuracy"),
                "Better than random": outcome if beaten else None,
            }
        )
    return Table.of("head", rows) if rows else None


def weight_table(run: Run, name: str) -> Table | None:
    """Of a sparse head. A class whose answer rests on its bias alone has one row that says so."""
    if not run.value("concept_head.sparse"):
        return None
    rows: list[dict[str, Cell]] = []
    for label, weights in run.value("concept_head.weights").items():
        for concept, weight in weights.items():
            rows.append({"Class": label, "Concept": concept, "Weight": Number(weight, style="+.3f")})
        if not weights:
            rows.append({"Class": label, "Concept": "(none)"})
    return Table.of(name, rows, keys=2)


def class_table(setting: Setting, name: str) -> Table | None:
    every_class = (scores for run in setting.runs if run.audit for scores in run.audit.classes)
    rows: list[dict[str, Cell]] = [
        {
            "Class": runs[0].name,
            "Samples": over_runs((run.samples for run in runs), COUNT),
            **{title: over_runs(run[key] for run in runs) for key, title in PER_CLASS.items()},
            "Most often taken for": _commonest_mistake(runs),
        }
        for runs in grouped(every_class, lambda scores: scores.name)
    ]
    return Table.of(name, rows) if rows else None


def _commonest_mistake(runs: Sequence[ClassScores]) -> str | None:
    counts = sum((Counter(run.predicted_as) for run in runs), Counter[str]())
    return next((name for name, _ in counts.most_common() if name != runs[0].name), None)


def correlation_table(study: Study) -> Table | None:
    """The CRBM paper's Table 2, and the same for random concepts."""
    measured = sorted(
        (run for run in study.runs if run.value("leakage")), key=lambda run: run.value("side_width")
    )
    by_width = grouped(measured, lambda run: run.value("side_width"))
    groups = {str(runs[0].value("side_width")): runs for runs in by_width}
    if len(groups) > 1:
        groups["all"] = measured
    rows: list[dict[str, Cell]] = []
    for width, runs in groups.items():
        if len(runs) >= LEAST_RUNS_FOR_CORRELATION:
            rows.append({"Side channel width": width, "Runs": count(len(runs))})
            for condition in ("true_concepts", "random_concepts"):
                for key, heading in LEAKAGE_SHOWN.items():
                    name = f"{METRICS[condition].title} and {heading.removesuffix(' (nats)')}"
                    rows[-1][name] = _r_squared(runs, condition, f"leakage.{key}")
    return Table.of("correlation", rows) if rows else None


def _r_squared(runs: Sequence[Run], x_key: str, y_key: str) -> Number | None:
    pairs = [pair for run in runs if None not in (pair := (run.value(x_key), run.value(y_key)))]
    if len(pairs) < LEAST_RUNS_FOR_CORRELATION:
        return None
    xs, ys = zip(*pairs, strict=True)
    if min(len(set(xs)), len(set(ys))) < 2:
        return None
    return Number(statistics.correlation(xs, ys) ** 2)


def cost_table(study: Study) -> Table | None:
    rows: list[dict[str, Cell]] = [
        {
            "Model": setting.label,
            "Parameters": setting.number("cost.parameters", COUNT),
            "Parameters after the backbone": setting.number("cost.model_parameters", COUNT),
            "FLOPs": setting.number("cost.flops", COUNT),
            "Latency (ms)": setting.number("cost.latency_ms", ".2f"),
            "Hardware": ", ".join(sorted({cost.hardware for cost in costs})),
        }
        for setting in study.settings
        if (costs := [run.audit.cost for run in setting.runs if run.audit])
    ]
    return Table.of("cost", rows) if rows else None


def intervals_table(run: Run, name: str) -> Table | None:
    if (audit := run.audit) is None:
        return None
    rows: list[dict[str, Cell]] = [
        {
            "Score": metric.title,
            "Value": Number(audit[key] or 0, style=metric.format, interval=audit.intervals[key]),
            "Trivial baseline": over_runs([_baseline(audit, key)], metric.format),
            "Chance": over_runs([audit.chance.get(key)]),
            "Samples": over_runs([audit.counts.get(key)], COUNT),
        }
        for key, metric in METRICS.items()
        if metric.in_report and key in audit.intervals
    ]
    return Table.of(name, rows)


def concept_table(setting: Setting, name: str) -> Table | None:
    every_concept = (concept for run in setting.runs if run.audit for concept in run.audit.concepts)
    concepts = grouped(every_concept, lambda concept: concept.name)
    has_groups = any(first.group != first.name for first, *_ in concepts)
    rows: list[dict[str, Cell]] = [
        {
            "Concept": runs[0].name,
            "Group": runs[0].group if has_groups else None,
            "Known": over_runs((run.known for run in runs), COUNT),
            "Positives": over_runs((run.positives for run in runs), COUNT),
            **{title: over_runs(run[key] for run in runs) for key, title in PER_CONCEPT.items()},
        }
        for runs in concepts
    ]
    effects = [PER_CONCEPT[key] for key in ("causal_effect", "changes_label", "gain")]
    topics = {"How well is it predicted?": [], "What does it do to the label?": effects}
    return Table.of(name, rows, topics=topics) if rows else None


def metric_cells(runs: Sequence[Scores | Subgroup]) -> dict[str, Cell]:
    names = [name for name in dict.fromkeys([*CONDITIONS[:2], *METRICS]) if METRICS[name].in_report]
    return {METRICS[name].title: metric_number(runs, name) for name in names}


def metric_number(runs: Sequence[Scores | Subgroup], name: str) -> Number | None:
    """With its count where that is not all the samples. An interval is one run's, so a mean has none."""
    if (number := over_runs((run[name] for run in runs), METRICS[name].format)) is None:
        return None
    counted = [
        run for run in runs if isinstance(run, Scores) and name in run.counts and METRICS[name].direction
    ]
    if any(run.counts[name] != run.samples for run in counted):
        number = replace(number, samples=statistics.fmean(run.counts[name] for run in counted))
    if len(runs) == 1 and isinstance(runs[0], Audit | Subgroup):
        number = replace(number, interval=runs[0].intervals.get(name))
    return number


def clinical_scores(setting: Setting) -> dict[str, Number]:
    """What a verdict's card adds for two classes, or for ordered ones."""
    scores = [run.scores for run in setting.runs]
    names = (
        ("task_auroc", "sensitivity", "specificity")
        if scores[0].positive_class
        else ("task_kappa", "task_mae")
    )
    return {name: number for name in names if (number := metric_number(scores, name))}


def _is_about_concepts(metric: str) -> bool:
    return bool(re.search("concept|attribute|book", metric))


def metric_topics() -> dict[str, list[str]]:
    """The task accuracy stands under two of them, since every intervention is compared with it."""
    following = [name for name in METRICS if name.startswith((*CONDITIONS, "correction_gain"))]
    concepts = [name for name in METRICS if _is_about_concepts(name) and name not in following]
    references = ["Verdict", "Chance", "Classifier on true concepts"]
    return {
        "How good is the label?": [METRICS["task_accuracy"].title],
        "Does the label follow the concepts?": [*(METRICS[name].title for name in following), *references],
        "How good are the concepts?": [METRICS[name].title for name in concepts],
    }
