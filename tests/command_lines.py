"""Finds the command lines that the manual shows, and checks one without running it."""

import re
import shlex
from functools import cache

from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.loading import config_keys, dotted_fields, load_config
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.tune.space import Space
from conceptry.tune.spec import Options, load_spec
from tests.tools.command_reference import commands

COMMANDS = commands()
# Each passes on its arguments to a command.
SCRIPTS = {"slurm/train.sh": "train", "slurm/tune.sh": "search", "tune/search.py": "search"}
LAUNCHERS = ("srun", "sbatch", "torchrun", "python", "accelerate", "deepspeed")
PLACEHOLDER = re.compile(r"\b[A-Z]+\b|\.\.\.|…")
USERS_FILE = re.compile(r"\.yaml$|\.py:")


def commands_in(script):
    """The words of each call of conceptry in a shell script, without its launcher or its redirections."""
    without_here_documents = re.sub(r"(?ms)<<-? ?'?(\w+)'?.*?^\1$", "", script)
    for line in without_here_documents.replace("\\\n", " ").splitlines():
        if not re.search("|".join(["conceptry", *SCRIPTS]), line):
            continue
        lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars="|&;>")
        lexer.whitespace_split = True
        for command in re.split(r"\0[|&;>]+\0", "\0".join(lexer)):
            words = re.sub(r"^(do\0|\w+=[^\0]*\0)*", "", command).split("\0")
            if "--wrap" in words:
                yield from commands_in(words[words.index("--wrap") + 1])
            for place, word in enumerate(words if words[0] in LAUNCHERS else words[:1]):
                if word in SCRIPTS or word.rpartition("/")[2] == "conceptry":
                    start = ["conceptry", SCRIPTS[word]] if word in SCRIPTS else ["conceptry"]
                    arguments = words[place + 1 :]
                    if word == "slurm/train.sh" and (not arguments or "=" in arguments[0]):
                        start.append("CONFIG")  # the script has a default
                    yield [*start, *arguments]
                    break


def check_command(words):
    """Raises what conceptry would for an unknown command, option, preset or key, or for a wrong value."""
    name, arguments = _divided(words)
    if arguments in (["--help"], ["--version"]):
        return
    assert not hasattr(COMMANDS[name], "commands"), f"{name} has no such command"
    given = COMMANDS[name].make_context(name, arguments).params
    if name == "conceptry train":
        _check_settings([given["config"], *(given["overrides"] or ())], load_config)
    elif name == "conceptry fetch":
        _check_settings(given["words"], load_config)
    elif name == "conceptry search":
        settings = [given["source"], *(given["overrides"] or ())]
        _check_settings(settings, lambda *spec: Space(load_spec(*spec)))


def check_mention(words):
    """A sentence may name only a part of a command line. Its command, options and keys must exist."""
    name, arguments = _divided(words)
    if hasattr(COMMANDS[name], "commands") and arguments:
        assert arguments[0].startswith("--") or PLACEHOLDER.match(arguments[0]), f"{name} has no such command"
    family = [command for other, command in COMMANDS.items() if f"{other} ".startswith(f"{name} ")]
    options = [option for command in family for option in command.params]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    named = {word.partition("=")[0] for word in arguments if word.startswith("--")}
    assert named <= {*flags, "--help"}, shlex.join(words)
    _check_keys(word.partition("=")[0] for word in arguments if re.match(r"[a-z]+\.[\w.]+=", word))


def _divided(words):
    depth = max(count for count in (1, 2, 3) if " ".join(words[:count]) in COMMANDS)
    return " ".join(words[:depth]), words[depth:]


def _check_settings(words, load):
    """Where the reader is to supply a file or a value, the keys beside it are checked by name only."""
    source, words = (None, words) if "=" in words[0] else (words[0], words[1:])
    settings = [word for word in words if not PLACEHOLDER.match(word.lstrip("["))]
    _check_keys(word.partition("=")[0] for word in settings)
    if source and not (PLACEHOLDER.search(source) or USERS_FILE.search(source)):
        stated = [word for word in settings if not re.search(r"[$%]", word) and not PLACEHOLDER.search(word)]
        load(source, {"data.path": "unused"} | parse_overrides(stated))


def _check_keys(keys):
    for key in keys:
        known = key in _all_keys() or key.startswith(("search.space.", "search.variants."))
        assert known, f"Unknown config key '{key}'"


@cache
def _all_keys():
    return {"base", *dotted_fields(Options, "search.")}.union(*map(config_keys, BUILT_IN))
