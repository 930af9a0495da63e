"""Checks a command line that the manual or `--help` shows, without running it."""

from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.loading import load_config
from conceptry.tune.space import Space
from conceptry.tune.spec import load_spec
from tests.tools.command_reference import commands

COMMANDS = commands()


def check_command(words):
    """Raises what conceptry would for an unknown command, option, preset or key, or for a wrong value."""
    depth = max(count for count in (1, 2, 3) if " ".join(words[:count]) in COMMANDS)
    name, arguments = " ".join(words[:depth]), words[depth:]
    if arguments in (["--help"], ["--version"]):
        return
    assert not hasattr(COMMANDS[name], "commands"), f"{name} has no such command"
    given = COMMANDS[name].make_context(name, arguments).params
    if name == "conceptry train":
        _check_config(given["config"], given["overrides"] or ())
    elif name == "conceptry fetch":
        _check_config(*_named_first(given["words"], "photos-cbm"))
    elif name == "conceptry search":
        _check_search(*_named_first([given["source"], *(given["overrides"] or ())], "digits"))


def _named_first(words, default):
    return (default, words) if "=" in words[0] else (words[0], words[1:])


def _check_config(source, overrides):
    load_config(source, {"data.path": "unused"} | parse_overrides(overrides))


def _check_search(source, overrides):
    Space(load_spec(source, {"data.path": "unused"} | parse_overrides(overrides)))
