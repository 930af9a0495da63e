"""Brings searches of formats 1 and 2 to today's: their record, their results and their cached features."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conceptry.shards.writing.features import recorded_recipe
from conceptry.trainer.config.schema import Config
from conceptry.trainer.migrations.config import migrated_config, migrated_model_keys, retired_keys
from conceptry.utils.outputs import Outputs

log = logging.getLogger(__name__)
_EARLIER_RESULTS = "earlier-results"


def migrated_search(record: Mapping[str, Any]) -> dict[str, Any]:
    """The content of search.json, whose `definition` holds a config under each variant's prefix."""
    if record["format_version"] >= 3 or "definition" not in record:
        return dict(record)
    definition = dict(record["definition"])
    for variant in definition.get("search.variants", ()):
        prefix = f"{variant}: " if variant else ""
        keys = [key for key in definition if key.startswith(prefix)]
        config = migrated_config({key.removeprefix(prefix): definition.pop(key) for key in keys})
        definition |= {prefix + key: value for key, value in config.items()}
    return {"origins": {}, **record, "definition": definition}


def settled_for_other_model(
    origin: Mapping[str, Any] | None, settled: Mapping[str, Any], stored: Mapping[str, Any], other: Config
) -> dict[str, Any]:
    """What a search over several models goes on with for one that is not its first.

    `stored` and `settled` are the first model's. Format 1, which has no `origin`, recorded no other's keys.
    """
    if origin:
        return dict(settled)
    values = {key: value for key, value in settled.items() if not key.startswith("model.")}
    values |= {key: stored[key] for key in retired_keys(other.model.name) if key in stored}
    disentangler = getattr(other.model, "disentangler", None)
    if disentangler and disentangler.weight is None:
        values["model.disentangler.weight"] = 1.0
    return migrated_model_keys(values | {"model.name": other.model.name})


def keep_unrecorded_results(folder: Path, names: Sequence[str], record: Path) -> bool:
    """A search that kept no `record` of its results cannot tell whether somebody changed them. They are
    copied, and may then be replaced. Says whether they were."""
    if not names or record.exists():
        return False
    copies = Outputs(folder / _EARLIER_RESULTS, names)
    with copies.writing():
        for name in names:
            copies.write(name, (folder / name).read_bytes())
    log.info("The results so far, with any changes of yours, are kept in %s.", copies.folder)
    return True


def earlier_features(folder: Path, name: str, precision: str) -> Path | None:
    """The features of this name that a search cached before a name ended with the precision, if they fit."""
    recipe = recorded_recipe(folder / name)
    fits = recipe is not None and precision in ("auto", recipe["extractor"].get("precision", "fp32"))
    return folder / name if fits else None
