"""Scores and audits as tables on standard output."""

from collections.abc import Sequence
from string import ascii_lowercase

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from conceptry.trainer.evaluation.corrections import CURVES
from conceptry.trainer.evaluation.results import (
    Audit,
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

ROWS_SHOWN, MOST_IN_MATRIX, LONGEST_HEADING = 20, 10, 6
_PER_SUBGROUP = {
    "task_auroc": "AUROC",
    "task_accuracy": "Accuracy",
    "balanced_accuracy": "Balanced\naccuracy",
    "sensitivity": "Sensi-\ntivity",
    "specificity": "Speci-\nficity",
    "task_kappa": "Kappa",
    "true_concepts": "True\nconcepts",
}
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
    table = figure_table(_heading(scores, split), "model", "trivial baseline", "samples")
    for name, metric in METRICS.items():
        if scores[name] is not None:
            table.add_row(metric.meaning, *_beside_baseline(scores, name), _count(scores.counts.get(name)))
    Console().print(table)
    _print_remarks(scores)
    print_verdict(scores.verdict)


def _heading(scores: Scores, split: str) -> str:
    groups = "" if scores.groups is None else f" in {scores.groups:,} groups"
    return f"{split}{', which chose the weights' * scores.chose_weights}, {scores.samples:,} samples{groups}"


def _beside_baseline(scores: Scores, name: str) -> tuple[str, str]:
    style, trivial = METRICS[name].format, scores.baseline(name)
    return figure(scores[name], style), "" if trivial is None else figure(trivial, style)


def _count(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _span(interval: Sequence[float], style: str = ".3f") -> str:
    return " to ".join(figure(end, style) for end in interval)


def print_audit(audit: RunAudit) -> None:
    for table in (
        _scores(audit, audit.split),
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
    for sentence in scores.remarks:
        print(sentence)
    if scores.labelled_by:
        print(f"The concepts are model-labelled, by {scores.labelled_by}: 'true' means that model's scores.")


def print_verdict(verdict: Verdict | None, subject: str = "Verdict") -> None:
    if verdict is not None:
        style = "red" if verdict.flagged else "yellow" if verdict.caveat else ""
        Console().print(Text.assemble((f"{subject}: ", "bold"), (verdict.sentence, style)))


def _scores(audit: Audit, split: str) -> Table:
    table = figure_table(_heading(audit, split), "model", "95% interval", "chance", "trivial", "samples")
    table.collapse_padding = True
    table.caption = "Trivial is the best that one answer for all these samples scores."
    if audit.groups is not None:
        table.caption += " The intervals count a group once."
    for name, metric in METRICS.items():
        if audit[name] is not None:
            achieved, trivial = _beside_baseline(audit, name)
            interval = _span(audit.intervals.get(name, ()), metric.format)
            chance = figure(audit.chance[name]) if name in audit.chance else ""
            title = metric.meaning.removeprefix("accuracy ")
            table.add_row(title, achieved, interval, chance, trivial, _count(audit.counts.get(name)))
    if classifier := audit.concept_classifier:
        table.add_row(classifier.title, figure(classifier.accuracy), "", "", "", _count(classifier.scored))
    return table


def _curves(curves: Curves, subject: str) -> Table:
    """Up to five points of each curve; `--json` has all."""
    table = figure_table(f"{subject} on {curves.samples:,} samples", *[""] * 5)
    if curves.cells is not None:
        table.caption = f"{curves.correctable:,} of their {curves.cells:,} concept cells can be corrected."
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
    table = figure_table("concept", "Positives\nof known", *map(_PER_CONCEPT.__getitem__, names))
    table.collapse_padding = True
    table.caption = f"Effects and gains are measured on {effect_samples:,} samples."
    if len(concepts) > ROWS_SHOWN:
        table.caption += f" These are the {ROWS_SHOWN} largest effects of {len(concepts):,}; --json has all."
        concepts = sorted(concepts, key=lambda concept: -(concept["causal_effect"] or 0))[:ROWS_SHOWN]
    for concept in concepts:
        counts = "/".join(f"{count:,}" for count in (concept.positives, concept.known) if count is not None)
        table.add_row(Text(concept.name), counts, *(figure(concept[name]) for name in names))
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
    """Long names would not fit, so their columns go by letter. Numbers could be taken for grades."""
    names = [scores.name for scores in classes]
    headings = titles = names
    if max(map(len, names)) > LONGEST_HEADING:
        headings = [f"({letter})" for letter in ascii_lowercase[: len(names)]]
        titles = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]
    table = figure_table("true class, predicted as", *map(escape, headings))
    table.collapse_padding = True
    for title, true in zip(titles, classes, strict=True):
        table.add_row(Text(title), *(str(true.predicted_as.get(name, 0)) for name in names))
    return table


def _subgroups(column: str, subgroups: Subgroups) -> Table:
    """The score that ranks them comes first, with its interval."""
    shown = [name for name in _PER_SUBGROUP if any(group[name] is not None for group in subgroups.groups)]
    first, others = subgroups.ranked_by, [name for name in shown if name != subgroups.ranked_by]
    if first == "task_auroc":
        others.remove("balanced_accuracy")  # the mean of sensitivity and specificity
    headings = (_PER_SUBGROUP[name] for name in others)
    table = figure_table(column, "Samples", _PER_SUBGROUP[first], "95% interval", *headings)
    table.collapse_padding, table.caption = True, Text(subgroups.sentence)
    for group in subgroups.groups:
        interval = _span(group.intervals.get(first, ())) if group.ranked else "not ranked"
        figures = (figure(group[name]) for name in others)
        table.add_row(Text(group.value), f"{group.samples:,}", figure(group[first]), interval, *figures)
    return table
