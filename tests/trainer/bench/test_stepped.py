import pytest

from conceptry.trainer.bench.train import stepped
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.runs.checkpoints import checkpoint_paths
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.launch import Launch
from tests.running import job, wait_until
from tests.warm import warm_context

pytestmark = pytest.mark.slow


def test_two_ranks_take_the_steps_they_are_told_to_and_their_end_is_noticed(digits, tmp_path, monkeypatch):
    context = warm_context()
    monkeypatch.setattr("multiprocessing.get_context", lambda _: context)
    config = load_config(
        *job("digits-cbm", digits, tmp_path, {"train.max_steps": 3, "train.checkpoint_every": 1})
    )
    folder = RunFolder(tmp_path)
    with stepped([(config, Launch(rank, 2, rank, 2)) for rank in range(2)]) as step:
        assert [(start["ranks"], start["threads"]) for start in folder.record()["starts"]] == [(2, 1)]
        assert not checkpoint_paths(folder.checkpoints)
        step()
        step()
        wait_until(lambda: "step-000000002" in [path.stem for path in checkpoint_paths(folder.checkpoints)])
        assert not folder.finished
        with pytest.raises(RuntimeError, match="ended early"):
            step()
