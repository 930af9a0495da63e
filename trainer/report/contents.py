"""The report's tables, from the audits."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Sequence

from conceptry.trainer.evaluation.results import AuditedData, ClassScores, Verdict
from conceptry.trainer.metrics.table import (
    CONCEPT_LEAKAGE,
    CONDITIONS,
    LEAKAGE,
    METRICS,
    PER_CLASS,
    PER_CONCEPT,
    Figures,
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
                **metric_cells([run.scores.metrics for run in setting.runs]),
                "Chance": setting.number("chance.task_accuracy"),
                "Classifier on true concepts": setting.number("concept_classifier.accuracy")
                if len(classified) > 1
                else None,
            }
        )
    baselines = [run.scores.baselines for run in study.runs]
    if len({json.dumps(run.config["data.concepts"]) for run in study.runs}) > 1:
        baselines = [{"task_accuracy": figures["task_accuracy"]} for figures in baselines]
    baselines = [same[0] for same in grouped(baselines, json.dumps)]
    rows.append({"Model": "trivial baseline", **metric_cells(baselines)})
    if len(classified) == 1:
        title = next(filter(None, (run.value("concept_classifier.title") for run in study.runs)), None)
        rows.append({"Model": title or "classifier on true concepts", "Task accuracy": over_runs(classified)})
    return Table.of("audit", rows, references=len(rows) - len(study.settings), topics=metric_topics())


def verdict_badge(verdict: Verdict | None) -> Badge | None:
    return Badge(KINDS[verdict.kind], verdict.kind) if verdict else None


def other_data_table(study: Study) -> Table | None:
    rows: list[dict[str, Cell]] = []
    for setting in study.settings:
        every_audit = (audit for run in setting.runs for audit in run.other_data)
        for audits in grouped(every_audit, lambda audit: (audit.data.fingerprint, audit.split)):
            rows.append(
                {"Model": setting.label, "Data": _data_name(audits[0].data), "Split": audits[0].split}
                | {"Runs": count(len(audits))}
                | {"Left out as trained on": over_runs((audit.left_out for audit in audits), COUNT)}
                | metric_cells([audit.metrics for audit in audits])
            )
    return Table.of("other-data", rows, keys=3, topics=metric_topics()) if rows else None


def overlap_notes(study: Study) -> dict[str, list[str]]:
    """Each sentence about images that were trained on, with the models and data of which it is true."""
    notes: dict[str, dict[str, None]] = {}
    for setting in study.settings:
        for run in setting.runs:
            scored = [(setting.label, run.scores)]
            scored += [(f"{setting.label} on {_data_name(audit.data)}", audit) for audit in run.other_data]
            for subject, scores in scored:
                if sentence := scores.overlap_sentence:
                    notes.setdefault(sentence, {})[subject] = None
    return {sentence: list(subjects) for sentence, subjects in notes.items()}


def _data_name(data: AuditedData) -> str:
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
        {"Class": runs[0].name, "Samples": over_runs((run.samples for run in runs), COUNT)}
        | {title: over_runs(run[key] for run in runs) for key, title in PER_CLASS.items()}
        | {"Most often taken for": _commonest_mistake(runs)}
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
    if run.audit is None:
        return None
    rows: list[dict[str, Cell]] = [
        {
            "Condition": METRICS[key].title,
            "Accuracy": Number(run.audit[key] or 0, interval=interval),
            "Chance": Number(run.audit.chance[key]),
        }
        for key, interval in run.audit.intervals.items()
    ]
    return Table.of(name, rows)


def concept_table(setting: Setting, name: str) -> Table | None:
    every_concept = (concept for run in setting.runs if run.audit for concept in run.audit.concepts)
    concepts = grouped(every_concept, lambda concept: concept.name)
    has_groups = any(first.group != first.name for first, *_ in concepts)
    rows: list[dict[str, Cell]] = [
        {"Concept": runs[0].name, "Group": runs[0].group if has_groups else None}
        | {"Known": over_runs((run.known for run in runs), COUNT)}
        | {title: over_runs(run[key] for run in runs) for key, title in PER_CONCEPT.items()}
        for runs in concepts
    ]
    effects = [PER_CONCEPT[key] for key in ("causal_effect", "changes_label", "gain")]
    topics = {"How well is it predicted?": [], "What does it do to the label?": effects}
    return Table.of(name, rows, topics=topics) if rows else None


def metric_cells(runs: Sequence[Figures]) -> dict[str, Cell]:
    shown = [METRICS[name] for name in dict.fromkeys([*CONDITIONS, *METRICS]) if METRICS[name].in_report]
    return {
        metric.title: over_runs((run.get(metric.name) for run in runs), metric.format) for metric in shown
    }


def metric_topics() -> dict[str, list[str]]:
    """The task accuracy stands under two of them, since every intervention is compared with it."""
    following = [name for name in METRICS if name.startswith((*CONDITIONS, "correction_gain"))]
    concepts = [
        name for name in METRICS if re.search("concept|attribute|book", name) and name not in following
    ]
    references = ["Verdict", "Chance", "Classifier on true concepts"]
    return {
        "How good is the label?": [METRICS["task_accuracy"].title],
        "Does the label follow the concepts?": [*(METRICS[name].title for name in following), *references],
        "How good are the concepts?": [METRICS[name].title for name in concepts],
    }
