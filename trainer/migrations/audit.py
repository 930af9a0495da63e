"""Audits of earlier formats. They keep their version, so that a report computes them again if it can."""

from collections.abc import Mapping
from typing import Any

_UNMEASURED: dict[str, Any] = {
    "concept_classifier": None,
    "concept_leakage": None,
    "concept_head": None,
    "classes": [],
    "effect_samples": None,
    "right_answers": {},
}


def migrated_audit(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 call the concept classifier's accuracy `ceiling`, and format 1 says no more of it."""
    if stored["format_version"] >= 4:
        return dict(stored)
    audit = _UNMEASURED | dict(stored)
    for curves in audit.get("corrupted", {}).values():  # they outlive the audit, but the control has changed
        for curve in (curves["singly"], curves["by_group"] or {}):
            curve.pop("bayes_control", None)
    if (accuracy := audit.pop("ceiling", None)) is not None and audit["concept_classifier"] is None:
        audit["concept_classifier"] = {"accuracy": accuracy, "fitted_on": None, "samples": None}
    return audit
