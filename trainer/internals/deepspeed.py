"""What conceptry needs from DeepSpeed beyond its public interface."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch

from conceptry.utils.errors import UserError
from conceptry.utils.process import patched


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        import deepspeed
    except ImportError as error:
        raise UserError(
            f"ZeRO needs DeepSpeed ({error}). Install conceptry with its `deepspeed` extra."
        ) from error
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its calls
    # Building this takes minutes on a CPU, and gloo gives the same results.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # ZeRO always imports Muon, whose decorators would load torch's compiler, which takes seconds.
    with patched(import_module("deepspeed.runtime.compiler"), compile=lambda: _compiled_at_first_call):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    return deepspeed


def _compiled_at_first_call(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = cache(lambda: torch.compile(function))
    return wraps(function)(lambda *arguments, **options: compiled()(*arguments, **options))


@contextmanager
def without_norm_checks() -> Iterator[None]:
    """In each step DeepSpeed would read the gradient's norm on the host, to skip the update without a word
    if it is not finite. The loop finds that itself, as under DDP, and stops."""
    from deepspeed.runtime.zero import stage3, stage_1_and_2

    checks = {
        "is_invalid_grad_norm": lambda norm: False,
        "mask_nan_or_inf_with_val_inplace": lambda norm, device: None,
    }
    with patched(stage_1_and_2, **checks), patched(stage3, **checks):
        yield


def link_optimizer_state(engine: Any) -> None:
    """Stages 1 and 2 link tensors to their optimiser state when only the first group has any."""
    from deepspeed.utils import lazy_init_hp_params_optimizer_state

    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        for group, partition in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
            lazy_init_hp_params_optimizer_state(group, partition, zero.optimizer.state)
