"""The scores of subgroups, and which of them may be passed on."""

import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from conceptry.trainer.evaluation.results import Subgroup
from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.report.contents import metric_cells
from conceptry.trainer.report.settings import Setting, Study, grouped, over_runs
from conceptry.trainer.report.tables import COUNT, Badge, Cell, Table, count
from conceptry.utils.locations import without_folders

LEAST_INDIVIDUALS, MOST_UNCOUNTED_SUBGROUPS = 5, 20
_IDENTIFIER = re.compile(
    r"(?i)group|(.*[\W_])?(patient|subject|participant|person|lesion|case|id)([\W_]?id)?"
)
_PERSON = re.compile(r"(?i)mrn|(patient|subject|participant|person)[\W_]?(id|name|number|no)?")


class Row(NamedTuple):
    """One value of a column, in those of a setting's runs that were evaluated by the column."""

    column: str
    value: str
    runs: Sequence[Subgroup]
    private: bool
    ranked: bool
    worst_by: str | None  # the metric, if it is its column's worst


def subgroup_rows(setting: Setting) -> Iterator[Row]:
    by_column = (pair for run in setting.runs if run.audit for pair in run.audit.subgroups.items())
    for pairs in grouped(by_column, lambda pair: pair[0]):
        column, metric = pairs[0][0], pairs[0][1].ranked_by
        values = grouped((group for _, table in pairs for group in table.groups), lambda group: group.value)
        means = {
            runs[0].value: statistics.fmean(run[metric] or 0 for run in runs)
            for runs in values
            if all(run.ranked for run in runs)
        }
        worst = min(means, key=means.__getitem__) if len(means) > 1 else None
        for runs in values:
            value, private = (
                runs[0].value,
                any(_exposes_individuals(column, run, len(values)) for run in runs),
            )
            yield Row(column, value, runs, private, value in means, metric if value == worst else None)


def subgroup_table(study: Study, *, private: bool = False) -> Table | None:
    """The subgroups that may be passed on, or else the `private` rest."""
    rows: list[dict[str, Cell]] = [
        {"Model": setting.label, "Column": row.column, "Value": row.value, "Rank": _rank(row)}
        | {"Runs": count(len(row.runs)) if len(study.runs) > len(study.settings) else None}
        | {"Samples": over_runs((run.samples for run in row.runs), COUNT)}
        | metric_cells(row.runs)
        for setting in study.settings
        for row in subgroup_rows(setting)
        if row.private == private
    ]
    of_concepts = [METRICS[name].title for name in ("true_concepts", "concept_accuracy", "attribute_f1")]
    topics = {"How good is the label?": [], "How good are the concepts?": of_concepts}
    return Table.of("subgroups", rows, keys=3, topics=topics) if rows else None


def worst_is_private(study: Study) -> bool:
    return any(row.private and row.worst_by for setting in study.settings for row in subgroup_rows(setting))


def _rank(row: Row) -> Badge | None:
    if row.worst_by:
        return Badge(f"worst {METRICS[row.worst_by].meaning.removeprefix('task ')}", "worst")
    return None if row.ranked else Badge("not ranked", "plain")


def _exposes_individuals(column: str, subgroup: Subgroup, subgroups: int) -> bool:
    """Where the shards have no `group` to count people by, the column itself may be their ids. So may one
    that is named for people, since a `group` can be less than a person, such as a lesion or a visit."""
    if without_folders(subgroup.value) != subgroup.value or _PERSON.fullmatch(column):
        return True
    if subgroup.individuals is not None:
        return subgroup.individuals < LEAST_INDIVIDUALS
    may_be_ids = column != "label" and (subgroups > MOST_UNCOUNTED_SUBGROUPS or _IDENTIFIER.fullmatch(column))
    return subgroup.samples < LEAST_INDIVIDUALS or bool(may_be_ids)
