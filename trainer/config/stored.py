"""Configs as runs and searches store them. Those of every release are brought to today's form on reading."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conceptry.trainer.config.documents import flatten, read_yaml, to_yaml
from conceptry.trainer.config.schema import Config
from conceptry.trainer.network.registry import is_built_in, model_class
from conceptry.trainer.network.trust import CodeRecord
from conceptry.utils.errors import UserError
from conceptry.utils.files import check_version, read_json

FORMAT_VERSION = 3  # of config.yaml and best.yaml, which began to state one with version 3 of run.json
RUN_VERSION = 3  # of run.json
CONFIG_FILE, RUN_FILE = "config.yaml", "run.json"
# Earlier releases' configs state no version, and are known by the record beside them.
_RECORD_BESIDE = {CONFIG_FILE: RUN_FILE, "best.yaml": "search.json"}
# How format 1 behaved where it had no key, if that is not the key's default.
_BEFORE_THE_KEY = {
    "data.interpolation": "bilinear",
    "data.exclusive_groups": False,
    "train.decay_embeddings": True,
    "data.reduced_jpeg": True,
}


@dataclass(frozen=True)
class StoredConfig:
    """A stored config's values by dotted key. Its `model.name` may be anybody's."""

    values: dict[str, Any]
    folder: Path
    code: CodeRecord | None  # of the run that it belongs to


def config_text(config: Config, *, with_folder: bool = True) -> str:
    values = config.model_dump(mode="json", exclude=None if with_folder else {"run": {"dir"}})
    return to_yaml({"format_version": FORMAT_VERSION, **values})


def read_stored(path: Path) -> StoredConfig | None:
    """None for a YAML file that conceptry did not write."""
    document = read_yaml(path)
    path = path if _has_record(path) else path.resolve()
    has_record = _has_record(path)
    if "format_version" in document:
        del check_version(document, FORMAT_VERSION, path)["format_version"]
        values = flatten(document)
    elif has_record:
        values = migrated(flatten(document))
    else:
        return None
    of_a_run = has_record and path.name == CONFIG_FILE
    code = code_record(read_json(path.with_name(RUN_FILE), RUN_VERSION)) if of_a_run else None
    return StoredConfig(values, path.parent, code)


def _has_record(path: Path) -> bool:
    return path.name in _RECORD_BESIDE and path.with_name(_RECORD_BESIDE[path.name]).exists()


def read_run_config(folder: Path) -> StoredConfig:
    path = folder / CONFIG_FILE
    stored = read_stored(path) if path.is_file() else None
    if stored is None or not isinstance(stored.values.get("model.name"), str):
        raise UserError(f"{path} is missing, or is not the config that the run stored. Restore it.")
    return stored


def migrated(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a config of format 1 or 2. The latter has all keys, so it stays as it is."""
    return _BEFORE_THE_KEY | _first_form(values.get("model.name")) | dict(values)


def unrecorded_model_values(config: Config) -> dict[str, Any]:
    """For a search of format 1 over several models, which recorded the keys of its first model alone."""
    disentangler = getattr(config.model, "disentangler", None)
    weight = {"model.disentangler.weight": 1.0} if disentangler and disentangler.weight is None else {}
    return _first_form(config.model.name) | weight


def _first_form(model_name: object) -> dict[str, Any]:
    built_in = isinstance(model_name, str) and is_built_in(model_name)
    has_forms = built_in and "form" in model_class(str(model_name)).Config.model_fields
    return {"model.form": "simplified"} if has_forms else {}


def code_record(run_record: Mapping[str, Any]) -> CodeRecord:
    """From the content of run.json. Format 2 has a digest for each start, of which the last counts."""
    digests = [start["model_sha256"] for start in run_record.get("starts", ()) if start.get("model_sha256")]
    return CodeRecord(run_record.get("code") or {}, digests[-1] if digests else None)


def code_roots(folder: Path) -> list[Path]:
    """Where a run's code may have been put, beside its own folder: one copy serves a whole search."""
    parent = folder.absolute().parent
    return [parent.parent] if parent.name == "trials" else []
