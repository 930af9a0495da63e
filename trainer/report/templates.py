"""The templates of the HTML pages."""

import base64
from importlib import resources

import jinja2

from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.report import contents, glossary
from conceptry.trainer.report.settings import shown_value
from conceptry.trainer.report.tables import Badge, Number
from conceptry.utils.outputs import BLANK_SEAL

MEDIA_TYPES = {"csv": "text/csv", "tex": "application/x-tex", "md": "text/markdown"}


def environment() -> jinja2.Environment:
    assets = resources.files("conceptry.trainer.report") / "assets"
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (assets / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["data_url"] = _data_url
    templates.tests["figure"] = lambda cell: isinstance(cell, Number)
    templates.tests["badge"] = lambda cell: isinstance(cell, Badge)
    templates.filters |= {"terms": glossary.table_terms, "model_title": glossary.model_title}
    templates.filters |= {"clinical_scores": contents.clinical_scores, "metric_term": glossary.metric_term}
    templates.filters["shown_value"] = lambda pair: shown_value(*pair)
    templates.globals.update(kinds=contents.KINDS, metrics=METRICS, media_types=MEDIA_TYPES, seal=BLANK_SEAL)
    return templates


def _data_url(data: str | bytes, media_type: str) -> str:
    encoded = base64.b64encode(data.encode(errors="replace") if isinstance(data, str) else data)
    return f"data:{media_type};base64,{encoded.decode()}"
