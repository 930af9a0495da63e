"""Scores and audits as tables on standard output."""

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conceptry.trainer.evaluation.corrections import CURVES
from conceptry.trainer.evaluation.results import (
    ClassScores,
    ConceptLeakage,
    ConceptScores,
    Curves,
    Leakage,
    RunAudit,
    Scores,
    Subgroups,
    Verdict,
)
from conceptry.trainer.metrics.table import CONCEPT_LEAKAGE, LEAKAGE, METRICS, PER_CLASS
from conceptry.utils.console import figure, figure_table

ROWS_SHOWN, MOST_IN_MATRIX = 20, 10
_PER_CONCEPT = {
    "accuracy": "Accuracy",
    "baseline_accuracy": "Trivial",
    "auroc": "AUROC",
    "f1": "F1",
    "rmse": "RMSE",
    "causal_effect": "Causal\neffect",
    "gain": "Gain if\ncorrected",
}


def print_scores(scores: Scores, split: str) -> None:
    table = figure_table(f"{split}, {scores.samples:,} samples", "model", "trivial baseline")
    for name, metric in METRICS.items():
        if scores[name] is not None:
            table.add_row(
                metric.meaning,
                *(figure(value, metric.format) for value in (scores[name], scores.baseline(name))),
            )
    Console().print(table)
    _print_remarks(scores)
    print_verdict(scores.verdict)


def print_audit(audit: RunAudit) -> None:
    for table in (
        _scores(audit),
        _curves(audit.curves, "accuracy"),
        *(_curves(curves, f"at noise {level},") for level, curves in audit.corrupted.items()),
        audit.leakage and _leakage(audit.leakage),
        audit.concept_leakage and _concept_leakage(audit.concept_leakage),
        _concepts(audit.concepts, audit.effect_samples),
        _classes(audit.classes),
        _confusion(audit.classes) if len(audit.classes) <= MOST_IN_MATRIX else None,
        *(_subgroups(name, groups) for name, groups in audit.subgroups.items()),
    ):
        if table is not None:
            Console().print(table)
    cost = audit.cost
    scope = "" if cost.includes_backbone else ", without the backbone"
    print(
        f"{cost.parameters:,} parameters; {cost.flops:,} FLOPs and {cost.latency_ms:.2f} ms "
        f"for one sample{scope}.\n"
    )
    _print_remarks(audit)
    if audit.data.lacking_sentence:
        print(audit.data.lacking_sentence)
    if head := audit.concept_head:
        Console().print(Text(head.sentence, "red" if head.control and not head.control.beaten else ""))
    print_verdict(audit.verdict)


def _print_remarks(scores: Scores) -> None:
    if scores.positive_class is not None:
        print(f"The positive class is '{scores.positive_class}'.")
    if scores.overlap_sentence:
        print(scores.overlap_sentence)
    if scores.labelled_by:
        print(f"The concepts are model-labelled, by {scores.labelled_by}: 'true' means that model's scores.")


def print_verdict(verdict: Verdict | None, subject: str = "Verdict") -> None:
    if verdict is not None:
        style = "red" if verdict.flagged else ""
        Console().print(Text.assemble((f"{subject}: ", "bold"), (verdict.sentence, style)))


def _scores(audit: RunAudit) -> Table:
    table = figure_table(
        f"{audit.split}, {audit.samples:,} samples", "model", "95% interval", "chance", "trivial"
    )
    for name, metric in METRICS.items():
        if audit[name] is not None:
            achieved, trivial = (
                figure(value, metric.format) for value in (audit[name], audit.baseline(name))
            )
            interval = " to ".join(map(figure, audit.intervals.get(name, ())))
            chance = figure(audit.chance[name]) if interval else ""
            table.add_row(metric.meaning.removeprefix("accuracy "), achieved, interval, chance, trivial)
    if classifier := audit.concept_classifier:
        table.add_row(classifier.title, figure(classifier.accuracy))
    return table


def _curves(curves: Curves, subject: str) -> Table:
    """Up to five points of each curve; `--json` has all."""
    table = figure_table(f"{subject} on {curves.samples:,} samples", *[""] * 5)
    for name, curve in (("concepts", curves.singly), ("groups", curves.by_group)):
        if curve is None:
            continue
        distances = np.abs(np.subtract.outer(curve["shares"], np.linspace(0, 1, 5)))
        points = np.unique(distances.argmin(0)).tolist()
        table.add_row(
            f"share of {name} corrected", *(f"{curve['shares'][point]:.0%}" for point in points), style="bold"
        )
        for policy in (name for name in CURVES if name in curve):
            table.add_row(f"  {CURVES[policy]}", *(figure(curve[policy][point]) for point in points))
    return table


def _leakage(leakage: Leakage) -> Table:
    table = figure_table(f"concepts in the side channel, {leakage.samples:,} samples", "model", "shuffled")
    for name, title in LEAKAGE.items():
        if leakage[name] is not None:
            table.add_row(title, figure(leakage[name]), figure(leakage.shuffled[name]))
    return table


def _concept_leakage(leakage: ConceptLeakage) -> Table:
    table = figure_table(f"leakage into the predicted concepts, {leakage.samples:,} samples", "model")
    for name, title in CONCEPT_LEAKAGE.items():
        if leakage[name] is not None:
            table.add_row(title, figure(leakage[name]))
    return table


def _concepts(concepts: list[ConceptScores], effect_samples: int | None) -> Table:
    names = [name for name in _PER_CONCEPT if any(concept[name] is not None for concept in concepts)]
    table = figure_table("concept", *map(_PER_CONCEPT.__getitem__, names))
    table.caption = f"Effects and gains are measured on {effect_samples:,} samples."
    if len(concepts) > ROWS_SHOWN:
        table.caption += f" These are the {ROWS_SHOWN} largest effects of {len(concepts):,}; --json has all."
        concepts = sorted(concepts, key=lambda concept: -(concept["causal_effect"] or 0))[:ROWS_SHOWN]
    for concept in concepts:
        table.add_row(Text(concept.name), *(figure(concept[name]) for name in names))
    return table


def _classes(classes: list[ClassScores]) -> Table:
    table = figure_table("class", "Samples", *PER_CLASS.values())
    if len(classes) > ROWS_SHOWN:
        table.caption = f"The {ROWS_SHOWN // 2} lowest recalls of {len(classes):,}; --json has all."
        present = [scores for scores in classes if scores.samples]
        classes = sorted(present, key=lambda scores: scores["recall"] or 0)[: ROWS_SHOWN // 2]
    for scores in classes:
        table.add_row(Text(scores.name), f"{scores.samples:,}", *(figure(scores[name]) for name in PER_CLASS))
    return table


def _confusion(classes: list[ClassScores]) -> Table:
    """Columns go by number, since names would not fit."""
    table = figure_table(
        "true class, predicted as", *(f"({number})" for number in range(1, len(classes) + 1))
    )
    table.collapse_padding = True
    for number, true in enumerate(classes, start=1):
        table.add_row(
            Text(f"({number}) {true.name}"),
            *(str(true.predicted_as.get(predicted.name, 0)) for predicted in classes),
        )
    return table


def _subgroups(column: str, subgroups: Subgroups) -> Table:
    names = ("balanced_accuracy", "true_concepts", "concept_accuracy")
    headings = (METRICS[name].title.replace(" ", "\n") for name in names)
    table = figure_table(column, "Samples", "Accuracy", "95% interval", *headings)
    for group in subgroups.groups:
        accuracy, interval = figure(group["task_accuracy"]), " to ".join(map(figure, group.interval))
        others = (figure(group[name]) for name in names)
        table.add_row(Text(group.value), f"{group.samples:,}", accuracy, interval, *others)
        if group.value == subgroups.worst:
            table.caption = Text(f"The worst group is {group.value}, with an accuracy of {accuracy}.")
    return table
