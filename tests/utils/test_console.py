import pytest
import torch

from conceptry.utils.console import reported_once


def test_running_out_of_gpu_memory_is_one_line_with_a_remedy(capsys):
    with pytest.raises(SystemExit, match="2"), reported_once():
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has a total of 1 GiB"
        )
    assert capsys.readouterr().err == (
        "conceptry: CUDA out of memory. Tried to allocate 2 GiB. Lower the batch size, or raise "
        "train.accumulation.\n"
    )
