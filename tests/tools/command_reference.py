"""Writes docs/commands.md from the commands' own help. `make reference` runs it."""

import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from typer.main import get_command

from conceptry.trainer.cli.main import app

PAGE = Path(__file__).parents[2] / "docs/commands.md"
INTRODUCTION = """\
<!-- This page is written by tests/tools/command_reference.py. -->

# Commands

This page lists every command with its arguments and options, as `conceptry COMMAND --help` does. The
[config reference](config.md) has the keys that you can give as `KEY=VALUE`.

A command exits with 0 if it succeeds, and with 1 if its work fails. It exits with 2 if its input is wrong,
and then says why. It exits with 75 if a signal stopped it, and the same command then resumes the work.
"""


def commands(command=None, name="conceptry"):
    """Every command and group of commands, by the words that call it."""
    command = command or get_command(app)
    found = {name: command}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def examples(command):
    return re.findall(r"^\s*Example: (.*)", command.help, re.MULTILINE)


def paragraphs(command):
    texts = inspect.cleandoc(command.help).split("\n\n")
    return [with_flags_as_code(text) for text in texts if not text.startswith("Example: ")]


def with_flags_as_code(text):
    return re.sub(r"(`[^`]*`)|(--[a-z-]+)", lambda found: found[1] or f"`{found[2]}`", text)


def choices_in(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for inner in get_args(annotation) for choice in choices_in(inner)]


def row(command, parameter):
    choices = choices_in(inspect.signature(command.callback).parameters[parameter.name].annotation)
    if parameter.param_type_name == "argument":
        spelling = f"`{parameter.metavar}`"
    elif parameter.is_flag:
        spelling = ", ".join(f"`{flag}`" for flag in [*parameter.opts, *parameter.secondary_opts])
    else:
        spelling = f"`{parameter.opts[0]} {parameter.metavar or 'VALUE'}`"
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = "on" if parameter.default is True else f"`{parameter.default}`"
    listed = f" The choices are {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
    return f"| {spelling} | {default} | {with_flags_as_code(parameter.help)}{listed} |"


def section(name, command):
    level = "###" if name.count(" ") > 1 else "##"
    parts = [f"{level} `{name}`", *paragraphs(command), "\n".join(["```sh", *examples(command), "```"])]
    if command.params:
        heading = ["| Argument or option | Default | Meaning |", "| --- | --- | --- |"]
        parts.append("\n".join([*heading, *(row(command, parameter) for parameter in command.params)]))
    return "\n\n".join(parts) + "\n"


def reference():
    found = commands()
    contents = ["| Command | What it does |", "| --- | --- |"]
    for name, command in found.items():
        if name.count(" ") == 1:
            contents.append(f"| [`{name}`](#{name.replace(' ', '-')}) | {paragraphs(command)[0]} |")
    return "\n".join([INTRODUCTION, "\n".join(contents) + "\n", *map(section, found, found.values())])


if __name__ == "__main__":
    PAGE.write_text(reference())
