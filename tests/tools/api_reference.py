"""Writes docs/api.md from the docstrings of `conceptry.__all__`. `make reference` runs it."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import conceptry

PAGE = Path(__file__).parents[2] / "docs/api.md"
INTRODUCTION = """\
<!-- This page is written by tests/tools/api_reference.py. -->

# Python API

These are the names that `import conceptry` offers. They stay as they are from one release to the next. The
subpackages, such as `conceptry.trainer`, are internal and may change. For examples, see
[training and predicting from Python](python.md) and [a model of your own](own-model.md).
"""
GROUPS = {
    "Commands as functions": ["train", "evaluate", "report", "search", "embed"],
    "Predicting": ["load", "Predictor", "Prediction", "ConceptReading", "Unreadable"],
    "Writing shards": ["write_shards", "Source", "Sample", "Concept"],
    "Writing a model": [
        "ConceptModel",
        "ModelConfig",
        "Task",
        "Batch",
        "Step",
        "Encoding",
        "Intervention",
        "Output",
    ],
    "Errors": ["UserError", "Diverged", "Interrupted"],
}
COLUMNS = {"Args:": "Argument", "Attributes:": "Attribute", "Raises:": "Raises"}
WIDTH = 99


def entries(docstring):
    """Each indented `name: meaning` of a docstring."""
    found = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", docstring, re.MULTILINE)
    return {name: " ".join(meaning.split()) for name, meaning in found}


def markdown(docstring):
    parts = []
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in COLUMNS:
            rows = [f"| `{name}` | {meaning} |" for name, meaning in entries(body).items()]
            parts.append("\n".join([f"| {COLUMNS[title]} | Meaning |", "| --- | --- |", *rows]))
        else:
            parts.append(f"**{title}** {' '.join(body.split())}" if title == "Returns:" else paragraph)
    return "\n\n".join(parts)


def signature(function):
    """As the source has it, since the text of an evaluated annotation differs between versions of Python."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = re.sub(r"^self(, )?", "", ast.unparse(definition.args))
    arguments = arguments.replace("=", " = ").replace("'", '"')  # ruff formats the manual's code too
    returns = f" -> {ast.unparse(definition.returns)}"
    if len(definition.name + arguments + returns) > WIDTH:
        lines = re.split(r", (?![^\[]*\])", arguments)
        arguments = "".join(f"\n    {line}," for line in lines) + "\n"
    return f"```python\ndef {definition.name}({arguments}){returns}: ...\n```"


def members(owner):
    """The public methods and properties that have a docstring."""
    for name, member in vars(owner).items():
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function) and function.__doc__ and not name.startswith("_"):
            yield f"#### `{owner.__name__}.{name}`"
            if function is member:
                yield signature(function)
            yield markdown(inspect.getdoc(function))


def section(name):
    value = getattr(conceptry, name)
    text = markdown(inspect.getdoc(value))
    parts = [text, *members(value)] if inspect.isclass(value) else [signature(value), text]
    return "\n\n".join([f"### `{name}`", *parts]) + "\n"


def reference():
    parts = [INTRODUCTION]
    for title, names in GROUPS.items():
        parts += [f"## {title}\n", *map(section, names)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference())
