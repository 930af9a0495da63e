"""Every public name and command documents itself, and the generated pages are current."""

import dataclasses
import inspect
import shlex
from configparser import ConfigParser

import pytest
import yaml
from pydantic import BaseModel
from typer.testing import CliRunner

import conceptry
from conceptry.trainer.cli.main import app
from tests.command_lines import COMMANDS, check_command
from tests.running import ROOT
from tests.tools import api_reference, command_reference


def fields_or_arguments(value):
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return list(value.model_fields)
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return list(inspect.signature(value).parameters)


@pytest.mark.parametrize("name", conceptry.__all__)
def test_a_public_names_docstring_gives_its_fields_or_arguments(name):
    value = getattr(conceptry, name)
    assert value.__doc__.splitlines()[0].endswith("."), "dataclasses and named tuples make up a docstring"
    described, expected = api_reference.entries(inspect.getdoc(value)), fields_or_arguments(value)
    assert [field for field in expected if field not in described] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_that_it_accepts(name):
    examples = command_reference.examples(COMMANDS[name])
    assert examples
    printed = CliRunner().invoke(app, [*name.split()[1:], "--help"], env={"NO_COLOR": "1"}).output
    for example in examples:
        assert f"{example} ".startswith(f"{name} ")
        assert example in " ".join(printed.split())
        check_command(shlex.split(example))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("conceptry shard birds --out data", "no such command"),
        ("conceptry export run --out exported --fromat onnx", "No such option"),
        ("conceptry export run --out exported --format tflite", "tflite"),
        ("conceptry train digits-cmb", "neither a file nor a preset"),
        ("conceptry train digits-cbm train.epoch=1", "Unknown config key"),
        ("conceptry search codebook search.trails=1", "search.trails"),
        ("conceptry search codebook train.epoch=1", "Unknown config key"),
    ],
)
def test_a_wrong_example_would_be_noticed(line, reason):
    with pytest.raises(Exception, match=reason):
        check_command(line.split())


@pytest.mark.parametrize("tool", [api_reference, command_reference], ids=lambda tool: tool.PAGE.name)
def test_the_page_is_current(tool):
    assert tool.PAGE.read_text() == tool.reference(), "run `make reference`"


def test_the_api_reference_has_every_public_name():
    assert sorted(name for names in api_reference.GROUPS.values() for name in names) == conceptry.__all__


def test_the_citation_and_the_changelog_name_the_packages_version():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    version = setup["metadata"]["version"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == version
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
