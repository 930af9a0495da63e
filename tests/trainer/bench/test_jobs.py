import pytest

from conceptry.trainer.bench import jobs
from conceptry.utils.errors import UserError
from tests.warm import warm_context

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def warm_server(monkeypatch):
    """The commands are forks of the tests' server, which has done its imports."""
    warm_context()
    monkeypatch.setattr(jobs.multiprocessing, "set_forkserver_preload", lambda _: None)


def test_one_rank_and_two_are_timed_on_the_same_job(monkeypatch):
    command, count, variants = jobs.CASES["embed"]
    monkeypatch.setitem(jobs.CASES, "embed", (command.replace("resnet18", "tiny"), count, variants))
    compared, digest_of = [], jobs.digest_of
    monkeypatch.setattr(jobs, "digest_of", lambda path: compared.append(path.name) or digest_of(path))
    one, two = jobs.benchmark_jobs(["embed"], photos=8, repeats=1)
    assert (one.variant, two.variant) == ("one-rank", "two-ranks")
    assert two.details["speed_up"] == pytest.approx(one.seconds / two.seconds)
    assert two.details["same_bytes"]
    assert compared.count("train-000000.tar") == 2


def test_a_command_that_fails_gives_its_message_and_no_figure(tmp_path):
    with pytest.raises(UserError, match="There are no shards at"):
        jobs._Commands(tmp_path).run("inspect nowhere")
