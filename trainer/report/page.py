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
from conceptry.trainer.evaluation.verdict import MEANINGS
from conceptry.trainer.network.registry import short_model_name
from conceptry.trainer.report import contents, drawing, figures, glossary, roc
from conceptry.trainer.report.differences import differences_table
from conceptry.trainer.report.drawing import Picture
from conceptry.trainer.report.folder import EXAMPLES_NAME, PAGE_NAME, ReportFolder
from conceptry.trainer.report.gallery import examples
from conceptry.trainer.report.settings import Setting, Study, studies
from conceptry.trainer.report.sources import gather
from conceptry.trainer.report.subgroups import subgroup_table, worst_is_private
from conceptry.trainer.report.tables import Table
from conceptry.trainer.report.templates import environment
from conceptry.trainer.report.trade_off import TradeOff
from conceptry.trainer.report.trials import search_section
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
    with drawing.styled(), torch_settings(choose_device()):
        parts = [
            _part(study, f"data{number}-" if len(all_studies) > 1 else "")
            for number, study in enumerate(all_studies, start=1)
        ]
        files = dict(file for part in parts for file in _files(part, part["prefix"]))
    names = [folder.resolve().name for folder in folders]
    context = {
        "title": title or _title(all_studies),
        "folders": names if len(names) <= 4 else [*names[:4], "…"],
        "parts": parts,
        "sources": sources,
        "version": versions()["conceptry"],
    }
    templates = environment()
    for name in (EXAMPLES_NAME, PAGE_NAME):
        files[name] = sealed(templates.get_template(name).render(context).encode(errors="replace"))
    destination.write(files)
    featured = [setting for study in all_studies for setting in study.featured]
    for setting in featured:
        if setting.runs[0].value("concept_head.control.beaten") is False:
            log.warning("%s: %s", setting.label, setting.runs[0].value("concept_head.sentence"))
    return Report(
        out / PAGE_NAME,
        [(setting.label, setting.verdicts()[0]) for setting in featured if setting.verdicts()],
    )


def _title(all_studies: Sequence[Study]) -> str:
    """What was trained, and on which data: a folder's name seldom says either."""
    settings = [setting for study in all_studies for setting in study.settings]
    models = list(
        dict.fromkeys(short_model_name(setting.runs[0].config["model.name"]) for setting in settings)
    )
    subject = _listed(models, "models")
    if all(map(_is_one_search, all_studies)):
        subject = f"A search over {subject}"
    elif len(settings) > len(models):
        subject = f"{len(settings)} settings of {subject}"
    elif len(settings) == 1:
        subject = glossary.model_title(settings[0].runs[0].config)
    return f"{subject} on {_listed(list(dict.fromkeys(map(_data_name, all_studies))), 'data sets')}"


def _listed(names: Sequence[str], plural: str) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{len(names)} {plural}"


def _data_name(study: Study) -> str:
    source = next(filter(None, (run.value("data.source") for run in study.runs)), None)
    return last_name(study.runs[0].config["data.path"]) if source in (None, "table", "webdataset") else source


def _is_one_search(study: Study) -> bool:
    return len(study.searches) == 1 and all(study.searches[0].holds(run.folder.path) for run in study.runs)


def _part(study: Study, prefix: str) -> dict[str, Any]:
    one_search = _is_one_search(study)
    return {
        "prefix": prefix,
        "study": study,
        "first": study.runs[0],
        "source": _data_name(study),
        "names": glossary.name_terms(study),
        "sizes": [run.scores.samples for run in study.runs],
        "searches": [
            search_section(search, study, "" if one_search else f"search{number}-")
            for number, search in enumerate(study.searches, start=1)
        ],
        "cached": any(run.value("cost.includes_backbone") is False for run in study.runs),
        "kinds": Counter(verdicts[0].kind for setting in study.settings if (verdicts := setting.verdicts())),
        "audit": contents.audit_table(study),
        "other_data": contents.other_data_table(study),
        "remarks": contents.remarks(study),
        "verdicts": {contents.KINDS[kind]: meaning for kind, meaning in MEANINGS.items()},
        "roc": roc.roc_curves(study),
        "subgroup_rocs": roc.subgroup_curves(study),
        "curve_counts": contents.curve_counts(study),
        "differences": differences_table(study),
        "head": contents.head_table(study),
        "labelled_by": sorted({without_folders(run.scores.labelled_by or "") for run in study.runs} - {""}),
        "subgroups": subgroup_table(study),
        # Nothing under this key becomes a file.
        "private": {"subgroups": subgroup_table(study, private=True), "worst": worst_is_private(study)},
        "curves": figures.curves(study),
        "corrupted": figures.corrupted_curves(study),
        "concept_leakage": contents.concept_leakage_table(study),
        "residual_size": figures.residual_size(study),
        "trade_off": None if one_search else TradeOff.of(study),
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
    for item in (*section.values(), *section.get("subgroup_rocs", {}).values()):
        if isinstance(item, Picture | TradeOff):
            yield (
                f"figures/{prefix}{item.name}.pdf",
                (item if isinstance(item, Picture) else item.picture).pdf,
            )
        elif isinstance(item, Table):
            for suffix, text in item.forms().items():
                yield f"tables/{prefix}{item.name}.{suffix}", text.encode(errors="replace")
    for inner in (*section.get("searches", ()), *section.get("models", ())):
        yield from _files(inner, prefix)
