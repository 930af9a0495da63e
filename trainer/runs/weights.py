"""Safetensors files with a checksum; and `model.safetensors`, which holds all that inference needs."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from conceptry.trainer.config.stored import RUN_FILE, RUN_VERSION, code_record, code_roots, read_run_config
from conceptry.trainer.migrations.model import migrated_blueprint, migrated_weights
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import admit_stored, is_built_in, plug_in_of, short_model_name
from conceptry.trainer.network.trust import FLAG, CodeRecord, code_is_trusted
from conceptry.utils.errors import DamagedFile, UserError
from conceptry.utils.files import check_version, read_json, replacing
from conceptry.utils.process import patched

# One key, because safetensors writes several in an order that changes from run to run.
_METADATA_KEY = "conceptry"
MODEL_VERSION = 3


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any], version: int) -> None:
    """A safetensors file with a JSON record and a checksum of both in its header."""
    document = {"format_version": version, **record}
    document["crc32"] = _checksum(tensors, document)
    with replacing(path) as partial:
        try:
            save_file(dict(tensors), partial, metadata={_METADATA_KEY: json.dumps(document)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files private


def read_tensors(path: Path, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            document = check_version(
                json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")), version, path
            )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged: {error}.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}.") from error
    if document.pop("crc32", None) != _checksum(tensors, document):
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    return tensors, document


def _checksum(tensors: Mapping[str, Tensor], document: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(document).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def save_model(
    path: Path, network_config: NetworkConfig, weights: Mapping[str, Tensor], step: int | None
) -> None:
    """A model of the user's own is stored by its file's name and its digests, with no folder."""
    blueprint, plug_in = network_config.model_dump(mode="json"), plug_in_of(network_config.model.name)
    blueprint["model"]["name"] = short_model_name(network_config.model.name)
    record = {"step": step, "blueprint": blueprint, "code": plug_in and plug_in.digests}
    write_tensors(path, weights, record, MODEL_VERSION)


def load_model(path: Path, device: torch.device | str = "cpu", *, may_be_edited: bool = False) -> Network:
    """The network in evaluation mode. Nothing is unpickled, and only trusted code runs.

    With `may_be_edited`, `--trust-code` also runs code that has changed since training.
    """
    weights, record = _read_model(path)
    model = record["blueprint"]["model"]
    if not is_built_in(model["name"]):
        model["name"] = _admitted(model["name"], record.get("code"), path.parent, may_be_edited)
    return _network(record["blueprint"], weights).to(device).eval()


def reload_model(path: Path, model_name: str, device: torch.device) -> Network:
    """A model that this job has just saved, with the code that trained it, whatever its file now holds."""
    weights, record = _read_model(path)
    record["blueprint"]["model"]["name"] = model_name
    return _network(record["blueprint"], weights).to(device).eval()


@contextmanager
def from_cache_only(*backbones: str) -> Iterator[None]:
    """A stored name may point at anybody's repository, unless it is one of timm's own."""
    if code_is_trusted() or not any(":" in name for name in backbones):
        yield
        return
    from huggingface_hub import constants

    try:
        with patched(constants, HF_HUB_OFFLINE=True):
            yield
    except UserError as error:
        raise UserError(
            f"{error}\nA repository that a stored run names is not downloaded unless you pass {FLAG}."
        ) from error


def _read_model(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights and the record, in today's format."""
    weights, record = read_tensors(path, MODEL_VERSION)
    if "blueprint" not in record:
        raise UserError(f"{path} is not a run's model.safetensors.")
    version = record["format_version"]
    record["blueprint"] = migrated_blueprint(record["blueprint"], version)
    return migrated_weights(weights, version), record


def _admitted(name: str, digests: Mapping[str, str] | None, folder: Path, may_be_edited: bool) -> str:
    code = CodeRecord(digests or {})
    if (folder / RUN_FILE).exists():
        code = code if digests else code_record(read_json(folder / RUN_FILE, RUN_VERSION))
        located = read_run_config(folder).values["model.name"]
        name = located if short_model_name(located) == short_model_name(name) else name
    return admit_stored(name, code, folder, code_roots(folder), may_be_edited=may_be_edited)


def _network(blueprint: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Network:
    config = NetworkConfig.model_validate(blueprint)
    backbone = config.backbone.name if config.backbone else ""
    architecture = (config.timm.architecture if config.timm else None) or ""
    with torch.random.fork_rng(devices=[]), from_cache_only(backbone, architecture):
        network = Network(config)
    network.load_state_dict(weights)
    return network
