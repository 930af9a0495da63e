"""Puts a report together: a page to pass on, with its tables and figures, and a page of examples."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conceptry.trainer.distributed.devices import choose_device, torch_settings, versions
from conceptry.trainer.evaluation.results import Verdict
from conceptry.trainer.report import contents, figures
from conceptry.trainer.report.differences import differences_table
from conceptry.trainer.report.figures import Picture
from conceptry.trainer.report.folder import EXAMPLES_NAME, PAGE_NAME, ReportFolder
from conceptry.trainer.report.gallery import examples
from conceptry.trainer.report.settings import Setting, Study, studies
from conceptry.trainer.report.sources import gather
from conceptry.trainer.report.tables import Table
from conceptry.trainer.report.templates import environment
from conceptry.utils.locations import last_name, without_folders
from conceptry.utils.outputs import sealed

log = logging.getLogger(__name__)
REMARKS_SHOWN = 5


@dataclass(frozen=True)
class Report:
    """A written report: the page to pass on, and the verdicts that it shows."""

    page: Path
    verdicts: list[tuple[str, Verdict]]  # each featured setting's label and verdict

    @property
    def examples(self) -> Path:
        return self.page.with_name(EXAMPLES_NAME)


def write_report(
    paths: Sequence[str | Path], out: str | Path | None = None, *, title: str = "", overwrite: bool = False
) -> Report:
    """`out` is by default `report` inside a lone path, and otherwise in the working folder."""
    folders = [Path(path).expanduser() for path in paths]
    default_parent = folders[0] if len(folders) == 1 else Path()
    out = Path(out).expanduser() if out else default_parent / "report"
    destination = ReportFolder(out, overwrite)
    sources = gather(folders)
    all_studies = studies(sources)
    remarks = [*sources.notes, *(f"Left out {remark}" for remark in sources.left_out)]
    for remark in remarks[:REMARKS_SHOWN]:
        log.warning("%s", remark)
    if len(remarks) > REMARKS_SHOWN:
        log.warning("The last section of %s lists %d more.", EXAMPLES_NAME, len(remarks) - REMARKS_SHOWN)
    if len(all_studies) > 1:
        log.warning(
            "The runs were trained on %d different data sets, which are reported apart.", len(all_studies)
        )
    with figures.styled(), torch_settings(choose_device()):
        parts = [
            _part(study, f"data{number}-" if len(all_studies) > 1 else "")
            for number, study in enumerate(all_studies, start=1)
        ]
    if not title:
        names = [folder.resolve().name for folder in folders]
        title = ", ".join(names if len(names) <= 4 else [*names[:4], "…"])
    files = dict(file for part in parts for file in _files(part, part["prefix"]))
    templates, version = environment(), versions()["conceptry"]
    for name in (EXAMPLES_NAME, PAGE_NAME):
        page = templates.get_template(name).render(title=title, parts=parts, sources=sources, version=version)
        files[name] = sealed(page.encode(errors="replace"))
    destination.write(files)
    featured = [setting for study in all_studies for setting in study.featured]
    for setting in featured:
        if setting.runs[0].value("concept_head.control.beaten") is False:
            log.warning("%s: %s", setting.label, setting.runs[0].value("concept_head.sentence"))
    return Report(
        out / PAGE_NAME,
        [(setting.label, setting.verdicts()[0]) for setting in featured if setting.verdicts()],
    )


def _part(study: Study, prefix: str) -> dict[str, Any]:
    first = study.runs[0]
    source = next(filter(None, (run.value("data.source") for run in study.runs)), None)
    return {
        "prefix": prefix,
        "study": study,
        "first": first,
        "source": last_name(first.config["data.path"]) if source in (None, "table", "webdataset") else source,
        "cached": any(run.value("cost.includes_backbone") is False for run in study.runs),
        "kinds": Counter(verdicts[0].kind for setting in study.settings if (verdicts := setting.verdicts())),
        "audit": contents.audit_table(study),
        "other_data": contents.other_data_table(study),
        "overlap": contents.overlap_notes(study),
        "differences": differences_table(study),
        "head": contents.head_table(study),
        "labelled_by": sorted({without_folders(run.scores.labelled_by or "") for run in study.runs} - {""}),
        "subgroups": contents.subgroup_table(study),
        "private": {"subgroups": contents.subgroup_table(study, private=True)},  # becomes no file
        "curves": figures.curves(study),
        "corrupted": figures.corrupted_curves(study),
        "concept_leakage": contents.concept_leakage_table(study),
        "residual_size": figures.residual_size(study),
        "pareto": figures.pareto(study),
        "leakage": contents.leakage_table(study),
        "correlation": contents.correlation_table(study),
        "scatter": figures.correlation(study),
        "cost": contents.cost_table(study),
        "models": [_model(setting, number) for number, setting in enumerate(study.featured, start=1)],
    }


def _model(setting: Setting, number: int) -> dict[str, Any]:
    log.info("Drawing %s", setting.label)
    run = setting.runs[0]
    shown = examples(run)
    name = "-".join([str(number), *re.findall("[A-Za-z0-9]+", setting.label)])[:60]
    return {
        "setting": setting,
        "run": run,
        "intervals": contents.intervals_table(run, f"intervals-{name}"),
        "concepts": contents.concept_table(setting, f"concepts-{name}"),
        "weights": contents.weight_table(run, f"weights-{name}"),
        "classes": contents.class_table(setting, f"classes-{name}"),
        "confusion": figures.confusion(setting, f"confusion-{name}"),
        "maps": figures.maps(shown, f"tsne-{name}"),
        "gallery": shown.gallery,
        "notes": shown.notes,
    }


def _files(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, bytes]]:
    for item in section.values():
        if isinstance(item, Picture):
            yield f"figures/{prefix}{item.name}.pdf", item.pdf
        elif isinstance(item, Table):
            for suffix, text in item.forms().items():
                yield f"tables/{prefix}{item.name}.{suffix}", text.encode(errors="replace")
    for model in section.get("models", ()):
        yield from _files(model, prefix)
