"""What `conceptry inspect` reports about a folder of shards, from its manifest and indexes alone."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from conceptry.shards.format.attributes import Attribute, attributes, exclusive_groups
from conceptry.shards.format.manifest import Annotator
from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.gaps import GapSignal, gap_signal_of
from conceptry.shards.reader import ShardSet, Split
from conceptry.utils.console import figure, figure_table


def summarise(shards: ShardSet) -> dict[str, Any]:
    manifest = shards.manifest
    splits = {name: shards.split(name) for name in manifest.splits}
    statistics = _concept_statistics(shards, list(splits.values()))
    unknown = {name: 1 - split.known.mean(0) for name, split in splits.items()}
    return {
        "format_version": manifest.format_version,
        "source": manifest.source,
        "fingerprint": manifest.fingerprint,
        "protocol": manifest.protocol,
        "splits": {name: len(split) for name, split in splits.items()},
        "skipped": manifest.skipped,
        "identical_across_splits": manifest.identical_across_splits,
        "feature_width": manifest.features.width if manifest.features else None,
        "model_labelled_by": manifest.labelled_by(manifest.concepts),
        "annotator": manifest.annotator and manifest.annotator.model_dump(),
        "classes": list(manifest.classes),
        "ordinal": manifest.ordinal,
        "class_counts": {
            name: np.bincount(
                split.labels[split.labels != UNLABELLED], minlength=len(manifest.classes)
            ).tolist()
            for name, split in splits.items()
        },
        "concepts": [concept.name for concept in manifest.concepts],
        "concept_statistics": statistics,
        "attributes": [
            _attribute_summary(attribute, statistics, unknown)
            for attribute in attributes(
                manifest.concepts, exclusive_groups(manifest.concepts, splits.values())
            )
        ],
        "unlabelled": {name: int((split.labels == UNLABELLED).sum()) for name, split in splits.items()},
        "unknown_rates": {
            name: float(rates.mean()) if len(rates) else None for name, rates in unknown.items()
        },
        "gaps_predict_label": (gaps := gap_signal_of(shards.everything())) and gaps._asdict(),
        "columns": {
            key: len({text for split in splits.values() for text in split.columns[key]})
            for key in manifest.columns
        },
    }


def _attribute_summary(
    attribute: Attribute, statistics: list[dict[str, Any]], unknown: dict[str, NDArray[np.float64]]
) -> dict[str, Any]:
    """A categorical one has the share of each value, and any other its positive rate and mean."""
    first = attribute.columns[0]
    shares = [statistics[column]["mean"] for column in attribute.columns]
    return {
        "name": attribute.name,
        "kind": attribute.kind,
        "values": dict(zip(attribute.values, shares, strict=False)),
        **{key: statistics[first][key] for key in ("positive_rate", "mean") if not attribute.values},
        **({"levels": statistics[first]["levels"]} if attribute.kind == "graded" else {}),
        "unknown_rates": {split: float(rates[first]) for split, rates in unknown.items()},
    }


def _concept_statistics(shards: ShardSet, splits: list[Split]) -> list[dict[str, Any]]:
    """Over all splits. Positive is at least 0.5 for a binary concept, and above 0 for a grade."""
    statistics = []
    for at, concept in enumerate(shards.manifest.concepts):
        values = np.concatenate([split.concepts[split.known[:, at], at] for split in splits]).astype(
            np.float64
        )
        positive = values >= 0.5 if concept.kind == "binary" else values > 0
        statistics.append(
            concept.model_dump()
            | {
                "positive_rate": float(positive.mean())
                if len(values) and concept.kind != "continuous"
                else None,
                "unknown_rate": 1 - len(values) / sum(map(len, splits)),
                "mean": float(values.mean()) if len(values) else None,
            }
        )
    return statistics


def print_summary(summary: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    splits = summary["splits"]
    facts = {
        "Source": summary["source"],
        "Concepts": (by := summary["model_labelled_by"]) and f"model-labelled, by {by}",
        "Splits": ", ".join(f"{name} {count:,}" for name, count in splits.items()),
        "Ordered classes": summary["ordinal"] and " < ".join(summary["classes"]),
        "Unknown concept cells": ", ".join(
            f"{name} {figure(rate, '.1%')}" for name, rate in summary["unknown_rates"].items()
        ),
        "Unlabelled": ", ".join(
            f"{name} {count:,}" for name, count in summary["unlabelled"].items() if count
        ),
        "Kept columns": ", ".join(f"{name} ({count:,} values)" for name, count in summary["columns"].items()),
        "Feature width": summary["feature_width"],
        "Bad samples skipped": summary["skipped"],
        "Images with an identical twin in another split": summary["identical_across_splits"],
        "Protocol": json.dumps(summary["protocol"], ensure_ascii=False),
        "Fingerprint": summary["fingerprint"],
        "Checksums": "all match" if summary["verified"] else "not read; --verify reads them",
    }
    for name, fact in facts.items():
        if fact:
            console.print(f"{name}: {fact}", soft_wrap=True)

    classes = figure_table("class", *splits, "share", show_edge=False)
    for name, *counts in zip(summary["classes"], *summary["class_counts"].values(), strict=True):
        classes.add_row(
            name, *(f"{count:,}" for count in counts), f"{sum(counts) / sum(splits.values()):.1%}"
        )
    concepts = figure_table(
        "concept", "kind", "positive", "mean", f"unknown %\n{'/'.join(splits)}", show_edge=False
    )
    for row in summary["attributes"]:
        figures = [figure(row.get("positive_rate"), ".1%"), figure(row.get("mean"), ".3g")]
        unknown = "/".join(f"{100 * rate:.3g}" for rate in row["unknown_rates"].values())
        grades = f", {levels[0]:g} to {levels[-1]:g}" if (levels := row.get("levels")) else ""
        concepts.add_row(row["name"], row["kind"] + grades, *figures, unknown)
    console.print("", classes, *("", concepts) * bool(summary["attributes"]))
    if gaps := summary["gaps_predict_label"]:
        advice = "So figures with true concepts may owe something to who was annotated."
        console.print(f"\n{GapSignal(**gaps).statement} {advice}", soft_wrap=True)
    if summary["annotator"]:
        print_annotation(Annotator.model_validate(summary["annotator"]))
    for row in summary["attributes"]:
        if row["values"]:
            shares = ", ".join(f"{value} {share:.1%}" for value, share in row["values"].items())
            console.print(f"{row['name']}: {shares}")


def print_annotation(annotator: Annotator, most_dropped: int | None = None) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if dropped := list(annotator.dropped.items()):
        console.print(f"Dropped {len(dropped):,} phrase(s):")
        for phrase, reason in dropped[:most_dropped]:
            console.print(f"  '{phrase}' {reason}", soft_wrap=True)
        if len(dropped[:most_dropped]) < len(dropped):
            console.print("  ... `conceptry inspect` lists the rest.")
    if annotator.agreement:
        table = figure_table("agreement with your labels", "images", "present", "AUROC", "accuracy")
        for name, agreement in annotator.agreement.items():
            accuracy = "not calibrated" if agreement.accuracy is None else figure(agreement.accuracy)
            table.add_row(
                name, f"{agreement.samples:,}", f"{agreement.positives:,}", figure(agreement.auroc), accuracy
            )
        console.print(table)
