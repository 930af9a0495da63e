import os

import pytest

from conceptry.trainer.config.documents import parse_overrides, read_yaml
from conceptry.trainer.config.loading import load_config
from conceptry.tune.spec import load_spec
from conceptry.utils import urls
from conceptry.utils.urls import secrets_environment, with_secrets, withhold_secrets

SIGNED, PUBLIC = "https://me:hunter2@host.invalid/shards?sig=sesame", "https://host.invalid/shards"


@pytest.fixture(autouse=True)
def no_secrets_yet(monkeypatch):
    monkeypatch.setattr(urls, "_withheld", [])
    monkeypatch.delenv(urls.VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("http://me:pa/ss@host/shards", "http://host/shards"),
        ("s3://bucket/shards?X-Amz-Signature=a'b", "s3://bucket/shards"),
        ("http://host:8080/shards@v2", "http://host:8080/shards@v2"),
        ("abfs://container@account/shards", "abfs://container@account/shards"),
        ("my data/what?", "my data/what?"),
    ],
)
def test_only_the_secrets_are_taken_off(url, public):
    assert (withhold_secrets(url), with_secrets(public)) == (public, url)


def test_parsing_changes_nothing_and_loading_withholds_the_secrets(tmp_path):
    path, environment = tmp_path / "mine.yaml", dict(os.environ)
    path.write_text(f"base: digits-cbm\ndata: {{path: '{SIGNED}'}}")
    read_yaml(path), parse_overrides([f"data.path={SIGNED}"])
    assert secrets_environment() == {}
    assert load_config(path).data.path == PUBLIC
    assert (with_secrets(PUBLIC), dict(os.environ)) == (SIGNED, environment)


def test_a_search_withholds_the_secrets_and_hands_them_to_new_processes(tmp_path, monkeypatch):
    spec = load_spec("digits", {"data.path": SIGNED, "search.dir": str(tmp_path / "search")})
    assert (PUBLIC in repr(spec), "sesame" in repr(spec)) == (True, False)
    monkeypatch.setenv(urls.VARIABLE, secrets_environment()[urls.VARIABLE])
    urls._withheld.clear()
    assert with_secrets(PUBLIC) == SIGNED
