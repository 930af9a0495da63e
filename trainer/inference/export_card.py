"""What an export says of its model: what it was trained on, how it scored, and which values it takes."""

import re
from typing import Any

from jinja2 import Environment

from conceptry.trainer.inference.export_folder import DESCRIPTION, FORMAT_VERSION
from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.network.network import NetworkConfig
from conceptry.trainer.network.registry import plug_in_of
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.weights import MODEL_VERSION, read_tensors
from conceptry.utils.console import figure
from conceptry.utils.files import read_json

SPLITS = {"val": "Validation", "test": "Test"}
MOST_LISTED = 20
_CARD = """
## What it was trained on

{% set counts = card.trained_on.class_counts %}
{{ "{:,}".format(counts | sum) }} labelled samples in {{ "{:,}".format(counts | length) }} classes, with \
{{ "{:,}".format(task.attributes | length) }} concepts.
{% if card.trained_on.source %}
Their shards give the source as "{{ card.trained_on.source | text }}".
{% endif %}
{% if task.labelled_by %}
The concepts are model-labelled, by {{ task.labelled_by | text }}.
{% endif %}
{% if card.trained_on.backbone %}
The backbone is {{ card.trained_on.backbone | text }}, at {{ config.preprocessing.image_size }} pixels.
{% endif %}
{% if counts | length <= most %}

| Class | Name | Training samples |
| --- | --- | --- |
{% for name in task.classes %}
| {{ loop.index0 }} | {{ name | text }} | {{ "{:,}".format(counts[loop.index0]) }} |
{% endfor %}
{% endif %}
{% if graded %}

| Graded concept | Grades |
| --- | --- |
{% for concept in graded[:most] %}
| {{ concept.name | text }} | {{ "%g to %g" | format(concept.levels[0], concept.levels[-1]) }} |
{% endfor %}

`export.json` lists the `levels` of every graded concept.
{% endif %}

## How it scored

{% if card.scores %}
| |{% for split in card.scores %} {{ splits[split] }} |{% endfor %}

| --- |{{ " --- |" * card.scores | length }}
{% for row in rows %}
| {{ row | join(" | ") }} |
{% endfor %}

Validation chose the weights{{ " and may have chosen the threshold" if config.threshold }}, so its scores \
are optimistic. Data from elsewhere may score lower.
{% else %}
No scores are on record for these weights.
{% endif %}
{% if card.positive_class %}
The positive class is "{{ card.positive_class | text }}".
{% endif %}
"""


def card_of(run: RunFolder, config: NetworkConfig) -> dict[str, Any]:
    """For `export.json`: totals over whole splits, and nothing of any sample."""
    task = config.task
    fingerprint, scores = _on_record(run)
    return {
        "ordered_classes": task.ordered,
        "positive_class": None if task.positive is None else task.classes[task.positive],
        "threshold": config.threshold,
        "corrected_threshold": config.corrected_threshold,
        "trained_on": {
            "source": config.source,
            "fingerprint": fingerprint,
            "class_counts": task.class_counts,
            "backbone": config.backbone and config.backbone.name,
            "labelled_by": task.labelled_by,
        },
        "scores": {} if _code_was_edited(run, config) else scores,
    }


def _on_record(run: RunFolder) -> tuple[str | None, dict[str, dict[str, Any]]]:
    """The data's fingerprint, and the scores by split. An export passes on its own."""
    if run.record_file.exists():
        fingerprint, stored = run.record()["fingerprint"], run.metrics() if run.finished else {}
    elif (run.path / DESCRIPTION).exists():
        earlier = read_json(run.path / DESCRIPTION, FORMAT_VERSION)
        fingerprint, stored = earlier.get("trained_on", {}).get("fingerprint"), earlier.get("scores", {})
    else:
        return None, {}
    return fingerprint, {
        split: {name: value for name in ("samples", *METRICS) if (value := scores.get(name)) is not None}
        for split in SPLITS
        if (scores := stored.get(split))
    }


def _code_was_edited(run: RunFolder, config: NetworkConfig) -> bool:
    if (plug_in := plug_in_of(config.model.name)) is None or not run.model_file.exists():
        return False
    return read_tensors(run.model_file, MODEL_VERSION)[1].get("code") != plug_in.digests


def card_text(card: dict[str, Any], config: NetworkConfig) -> str:
    """The same for the README."""
    by_split = card["scores"].values()
    rows = [["Samples", *(f"{scores['samples']:,}" for scores in by_split)]] + [
        [
            metric.meaning[0].upper() + metric.meaning[1:],
            *(figure(scores.get(name), metric.format) for scores in by_split),
        ]
        for name, metric in METRICS.items()
        if metric.in_report and any(name in scores for scores in by_split)
    ]
    environment = Environment(trim_blocks=True)
    environment.filters["text"] = _as_text
    graded = [concept for concept in config.task.concepts if concept.levels]
    return environment.from_string(_CARD).render(
        card=card, config=config, task=config.task, graded=graded, rows=rows, splits=SPLITS, most=MOST_LISTED
    )


def _as_text(name: str) -> str:
    """So that Markdown makes nothing of a user's name. It leaves an underscore inside a word alone."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(name.split()))
