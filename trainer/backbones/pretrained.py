"""Loads a backbone's weights: from the hub's cache, or from a local file, all of them or none."""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from conceptry.utils.errors import UserError

T = TypeVar("T")
_CONTAINERS = ("state_dict", "model_state_dict", "model")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# What training scripts save beside their weights. Files from before torch 1.6 cannot list their own.
_BESIDE = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
_DICTIONARIES = ("defaultdict", "AttributeDict", "EasyDict", "CfgNode", "ConfigDict")
# Older files hold these tables, which timm now computes.
_COMPUTED = ("num_batches_tracked", "relative_position_index", "relative_coords_table", "attn_mask")
_POSITIONS = ("pos_embed", "relative_position_bias_table", "rel_pos")


def from_cache_or_hub(create: Callable[[], T], not_cached: type[Exception] | None = None) -> T:
    """Left alone, every rank would ask the hub about its cached file, and wait where there is no route."""
    from huggingface_hub import constants, errors

    not_cached = not_cached or errors.LocalEntryNotFoundError
    offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    generator_state = torch.get_rng_state()
    try:
        return create()
    except not_cached:
        torch.set_rng_state(generator_state)  # so that a first download changes no later layer
    finally:
        constants.HF_HUB_OFFLINE = offline
    return create()


def load_local_weights(body: nn.Module, path: Path, name: str, allow_spare: bool = False) -> None:
    """A classifier may be spare, and so may what lies beside the backbone in a whole model's file."""
    needed = body.state_dict()
    stored = _resized(body, needed, _under_prefix(_read(path), needed, path))
    unfit = [
        key
        for key, tensor in needed.items()
        if getattr(stored.get(key), "shape", None) != tensor.shape and not key.endswith(_COMPUTED)
    ]
    if unfit:
        key = unfit[0]
        has = (
            f"has the shape {tuple(stored[key].shape)}"
            if key in stored
            else f"has keys like {min(stored, default='none')}"
        )
        raise UserError(
            f"{path} does not fit {name}: {len(unfit)} of its {len(needed)} tensors are missing or of "
            f"another shape. It needs {key} of shape {tuple(needed[key].shape)}, and the file {has}. "
            "Name the backbone that the file was saved from."
        )
    classifiers = getattr(body, "pretrained_cfg", {}).get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = [classifiers]
    heads = tuple(f"{head}." for head in ("head", "fc", "classifier", *classifiers))
    buffers = dict(body.named_buffers())
    spare = [
        key
        for key in stored
        if not (key in needed or key in buffers or key.startswith(heads) or key.endswith(_COMPUTED))
    ]
    if spare and not allow_spare:
        raise UserError(
            f"{path} does not fit {name}, which has no place for {len(spare)} of its tensors: "
            f"{', '.join(spare[:4])}{', ...' * (len(spare) > 4)}. Name the backbone that the file was saved "
            "from, or remove them."
        )
    body.load_state_dict({key: stored.get(key, tensor) for key, tensor in needed.items()})


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(f"The backbone's weights file {path} does not exist.")
    try:
        tensors = _weights_in(load_file(path) if path.suffix == ".safetensors" else _unpickled(path))
    except Exception as error:  # a file of any other kind fails in its own way
        raise UserError(
            f"{path} is neither a safetensors file nor a PyTorch file of plain tensors. "
            "Save the backbone's state_dict alone."
        ) from error
    return {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}


class _Skipped:
    """Takes the place of any object in a checkpoint that is no tensor, and drops its contents."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _SkippedDictionary:
    """torch's restricted loader fills only dictionaries of the standard types."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _unpickled(path: Path) -> Any:
    """No class or function that the file names is imported or called, beyond torch's own allow-list."""
    names = set(_BESIDE)
    if is_zipfile(path):
        names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    stand_ins: list[Any] = [
        (_SkippedDictionary if name.endswith(_DICTIONARIES) else _Skipped, name) for name in names
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, "cpu", weights_only=True)


def _weights_in(checkpoint: dict[Any, Any]) -> dict[str, Tensor]:
    """Those under a customary name, or at the top; or else all one level down, behind their entry's name."""
    entries = {name: _tensors(entry) for name, entry in checkpoint.items() if isinstance(entry, dict)}
    for tensors in (*(entries.get(name, {}) for name in _CONTAINERS), _tensors(checkpoint)):
        if any(tensor.ndim > 1 for tensor in tensors.values()):
            return tensors
    nested = {f"{name}.{key}": tensor for name, tensors in entries.items() for key, tensor in tensors.items()}
    return _tensors(checkpoint) | nested


def _tensors(entries: dict[Any, Any]) -> dict[str, Tensor]:
    return {str(key): tensor for key, tensor in entries.items() if isinstance(tensor, Tensor)}


def _under_prefix(stored: dict[str, Tensor], needed: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The tensors behind the prefix, such as `backbone.`, under which most of the keys are found."""
    first = next(iter(needed))
    prefixes = {key.removesuffix(first) for key in stored if key == first or key.endswith(f".{first}")}
    matches = {prefix: sum(prefix + key in stored for key in needed) for prefix in sorted(prefixes)}
    best = [prefix for prefix, count in matches.items() if count == max(matches.values())] or [""]
    if len(best) > 1 and best[0]:
        raise UserError(
            f"{path} holds a backbone under both '{best[0]}' and '{best[1]}'. Save one of them alone."
        )
    return {key.removeprefix(best[0]): tensor for key, tensor in stored.items() if key.startswith(best[0])}


def _resized(body: nn.Module, needed: dict[str, Tensor], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Position tensors for this image size, by the function that timm applies to downloaded weights."""
    misfits = [key for key in needed.keys() & stored.keys() if stored[key].shape != needed[key].shape]
    convert = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", None)
    if convert and misfits and all(any(word in key for word in _POSITIONS) for key in misfits):
        with suppress(RuntimeError, AssertionError, KeyError):  # another width, which the caller names
            converted = convert(dict(stored), body)
            return stored | {key: converted[key] for key in misfits}
    return stored
