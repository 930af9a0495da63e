"""The scores of subgroups, and which of them may be passed on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from conceptry.trainer.evaluation.results import Subgroup, Subgroups
from conceptry.trainer.report.contents import metric_cells
from conceptry.trainer.report.settings import Setting, Study, grouped, over_runs
from conceptry.trainer.report.tables import COUNT, Badge, Cell, Number, Table, count
from conceptry.utils.locations import without_folders

LEAST_INDIVIDUALS, MOST_UNCOUNTED_SUBGROUPS = 5, 20
_IDENTIFIER = re.compile(
    r"(?i)group|(.*[\W_])?(patient|subject|participant|person|lesion|case|id)([\W_]?id)?"
)
_PERSON = re.compile(r"(?i)mrn|(patient|subject|participant|person)[\W_]?(id|name|number|no)?")


def subgroup_table(study: Study, *, private: bool = False) -> Table | None:
    """The subgroups that may be passed on, or else the `private` rest."""
    rows: list[dict[str, Cell]] = []
    for setting in study.settings:
        for column, measured in _by_column(setting):
            values = grouped(
                (group for table in measured for group in table.groups), lambda group: group.value
            )
            for runs in values:
                if private == any(_exposes_individuals(column, run, len(values)) for run in runs):
                    rows.append(
                        {"Model": setting.label, "Column": column, "Value": runs[0].value}
                        | {"Worst": _worst(runs[0].value, measured)}
                        | {"Runs": count(len(runs)) if len(study.runs) > len(study.settings) else None}
                        | _figures(runs)
                    )
    return Table.of("subgroups", rows, keys=3) if rows else None


def _by_column(setting: Setting) -> Iterator[tuple[str, list[Subgroups]]]:
    """Each column, with its subgroups in every run that was evaluated by it."""
    audits = [run.audit for run in setting.runs if run.audit]
    for column in dict.fromkeys(column for audit in audits for column in audit.subgroups):
        yield column, [audit.subgroups[column] for audit in audits if column in audit.subgroups]


def _worst(value: str, measured: Sequence[Subgroups]) -> Badge | None:
    if not (times := sum(table.worst == value for table in measured)):
        return None
    return Badge("worst" if times == len(measured) else f"worst in {times} of {len(measured)} runs", "worst")


def _figures(runs: Sequence[Subgroup]) -> dict[str, Cell]:
    """An interval is one run's, so it is shown only where there is no other."""
    cells = metric_cells([run.metrics for run in runs])
    if len(runs) == 1 and isinstance(accuracy := cells["Task accuracy"], Number):
        cells["Task accuracy"] = replace(accuracy, interval=runs[0].interval)
    return {"Samples": over_runs((run.samples for run in runs), COUNT), **cells}


def _exposes_individuals(column: str, subgroup: Subgroup, subgroups: int) -> bool:
    """Where the shards have no `group` to count people by, the column itself may be their ids. So may one
    that is named for people, since a `group` can be less than a person, such as a lesion or a visit."""
    if without_folders(subgroup.value) != subgroup.value or _PERSON.fullmatch(column):
        return True
    if subgroup.individuals is not None:
        return subgroup.individuals < LEAST_INDIVIDUALS
    may_be_ids = column != "label" and (subgroups > MOST_UNCOUNTED_SUBGROUPS or _IDENTIFIER.fullmatch(column))
    return subgroup.samples < LEAST_INDIVIDUALS or bool(may_be_ids)
