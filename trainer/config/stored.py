"""Configs as runs and searches store them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conceptry.trainer.config.documents import flatten, read_yaml, to_yaml
from conceptry.trainer.config.schema import Config
from conceptry.trainer.migrations.config import has_record_beside, migrated_config
from conceptry.trainer.migrations.model import class_digest
from conceptry.trainer.network.trust import CodeRecord
from conceptry.utils.errors import UserError
from conceptry.utils.files import check_version, read_json

FORMAT_VERSION = 3  # of config.yaml and best.yaml
RUN_VERSION = 3  # of run.json
SEARCH_VERSION = 3  # of search.json
CONFIG_FILE, RUN_FILE = "config.yaml", "run.json"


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
    path = path if has_record_beside(path) else path.resolve()
    has_record = has_record_beside(path)
    if "format_version" in document:
        del check_version(document, FORMAT_VERSION, path)["format_version"]
        values = flatten(document)
    elif has_record:
        values = migrated_config(flatten(document))
    else:
        return None
    of_a_run = has_record and path.name == CONFIG_FILE
    code = code_record(read_json(path.with_name(RUN_FILE), RUN_VERSION)) if of_a_run else None
    return StoredConfig(values, path.parent, code)


def read_run_config(folder: Path) -> StoredConfig:
    path = folder / CONFIG_FILE
    stored = read_stored(path) if path.is_file() else None
    if stored is None or not isinstance(stored.values.get("model.name"), str):
        raise UserError(f"{path} is missing, or is not the config that the run stored. Restore it.")
    return stored


def code_record(run_record: Mapping[str, Any]) -> CodeRecord:
    """From the content of run.json."""
    return CodeRecord(run_record.get("code") or {}, class_digest(run_record))


def code_roots(folder: Path) -> list[Path]:
    """Where a run's code may have been put, beside its own folder: one copy serves a whole search."""
    parent = folder.absolute().parent
    return [parent.parent] if parent.name == "trials" else []
