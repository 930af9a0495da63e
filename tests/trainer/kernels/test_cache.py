import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from conceptry.trainer.kernels.cache import cached_build
from conceptry.utils.files import cache_folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTRY_CACHE", str(tmp_path / "cache"))


def test_a_recipe_is_built_once():
    assert cached_build("k", ["avx2"], lambda: b"first").read_bytes() == b"first"
    assert cached_build("k", ["avx2"], lambda: b"second").read_bytes() == b"first"
    assert cached_build("k", ["avx512"], lambda: b"third").read_bytes() == b"third"


def test_a_cut_file_is_rebuilt():
    cached_build("k", [], lambda: b"whole").write_bytes(b"who")
    assert cached_build("k", [], lambda: b"whole").read_bytes() == b"whole"


def test_ranks_that_start_together_each_get_a_whole_file():
    ranks = 8
    all_missed = threading.Barrier(ranks)

    def start(rank):
        content = bytes([rank % 2]) * 2**20  # two kinds of node, whose compilers differ

        def build():
            all_missed.wait(timeout=60)
            return content

        return cached_build("k", [], build).read_bytes() == content

    with ThreadPoolExecutor(ranks) as pool:
        assert all(pool.map(start, range(ranks)))
    assert len(list(cache_folder().glob("kernels/*"))) == 2


def test_an_unwritable_cache_warns_and_still_works(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert cached_build("k", [], lambda: b"built").read_bytes() == b"built"
    assert "CONCEPTRY_CACHE" in caplog.text


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("CONCEPTRY_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "conceptry"
