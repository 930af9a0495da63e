"""Writes the tables of docs/config.md from the config's schema. `make reference` runs it."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from conceptry.trainer.config.loading import dotted_fields
from conceptry.trainer.config.schema import Config
from conceptry.trainer.network.registry import BUILT_IN, model_class
from conceptry.trainer.parts.contract import ModelConfig
from conceptry.trainer.parts.disentanglers import DisentanglerConfig
from conceptry.tune.spec import Options

PAGE = Path(__file__).parents[2] / "docs/config.md"
MARK = "<!-- The rest is written by tests/tools/config_reference.py. -->\n"


def table(title, fields):
    lines = [f"\n## {title}\n", "| Key | Default | Meaning |", "| --- | --- | --- |"]
    for key, field in fields.items():
        default = "" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" The choices are {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        if all(f"`{choice}`" in field.description for choice in choices):
            listed = ""
        meaning = field.description.replace("|", "\\|")
        lines.append(f"| `{key}` | {default} | {meaning}{listed} |")
    return "\n".join(lines) + "\n"


def reference():
    general = dotted_fields(Config, skip="model")
    shared = dotted_fields(ModelConfig, "model.")
    disentangler = dotted_fields(DisentanglerConfig, "model.disentangler.")
    sections = {
        f"`{name}`": {key: field for key, field in general.items() if key.startswith(f"{name}.")}
        for name in ("run", "data", "backbone", "train")
    }
    sections["Every model"] = shared
    for name in BUILT_IN:
        model_fields = dotted_fields(model_class(name).Config, "model.")
        sections[f"`model.name: {name}`"] = {
            key: field
            for key, field in model_fields.items()
            if key not in disentangler and (key not in shared or field.description != shared[key].description)
        }
    sections["Disentanglers, for `crbm` and `eecbm`"] = disentangler
    sections["`search`"] = dotted_fields(Options, "search.")
    return "".join(table(title, fields) for title, fields in sections.items() if fields)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + reference())
