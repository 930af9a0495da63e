"""What conceptry needs from accelerate beyond its public interface."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import DeepSpeedPlugin
from accelerate.state import AcceleratorState

from conceptry.utils.launch import Launch
from conceptry.utils.process import environment


@contextmanager
def fresh_accelerate(device: torch.device, launch: Launch | None) -> Iterator[None]:
    """accelerate reads its layout from the environment, once a process, and guesses if that is unclear.

    `launch` describes the process group, if there is one.
    """
    AcceleratorState._reset_state(reset_partial_state=True)
    changes: dict[str, str | None] = {name: None for name in os.environ if name.startswith("ACCELERATE_")}
    changes |= {"ACCELERATE_TORCH_DEVICE": str(device), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    changes["LOCAL_RANK"] = None
    if launch is not None:
        changes |= launch.environment() | {"LOCAL_RANK": str(device.index or 0)}
        changes["MASTER_ADDR"] = os.environ.get("MASTER_ADDR", "localhost")  # demanded, though unused
    with environment(changes), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # accelerate always passes it
        yield


class ZeroPlugin(DeepSpeedPlugin):
    """The DeepSpeed plugin of accelerate, made to work without `transformers`."""

    def set_deepspeed_weakref(self) -> None:
        """The base class imports `transformers` here."""
