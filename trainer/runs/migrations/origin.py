"""The command with which a stored run or search began. Format 1 did not record it."""

from collections.abc import Mapping
from typing import Any

from conceptry.trainer.config.changes import flat, same_model, unasked_values
from conceptry.trainer.config.loading import config_keys, load_config
from conceptry.trainer.config.request import Request
from conceptry.trainer.config.schema import Config

# The presets of format 1. A later one may fit such a run better, but only by chance.
_DATA = ("awa2", "celeba", "chexpert", "cifar100", "cub", "digits", "oai", "travelingbirds")
_BASELINES = ("blackbox", "cbm-bool", "cbm-fuzzy", "cem", "coopcbm", "ecbm", "probcbm")
FIRST_PRESETS = (
    *(f"{data}-{model}" for data in _DATA for model in ("cbm", "crbm", "eecbm")),
    *(f"{data}-{model}" for data in ("cifar100", "digits") for model in _BASELINES),
    *(f"{data}-eecbm-sealed" for data in ("cifar100", "cub", "digits")),
    "cifar100-crbm-sealed",
)


def first_request(origin: Mapping[str, Any] | None, stored: Mapping[str, Any], new: Config) -> Request:
    """The recorded one. Without a record it had the preset of `new`, unless another fits `stored` better."""
    if origin:
        return Request.from_record(origin)
    presumed = Request(new.request.preset)
    if presumed.preset is None or not same_model(stored, new):
        return presumed
    unasked, keys = unasked_values(stored, presumed, new), config_keys(new.model.name)

    def misfits(config: Config) -> tuple[int, int]:
        """In a tie, a stored value that is no default weighs more, since some preset chose it."""
        values = flat(config)
        unfit = [key for key, value in unasked.items() if values[key] != value]
        return len(unfit), sum(unasked[key] != keys[key].default for key in unfit)

    least = misfits(new)
    for name in FIRST_PRESETS if any(least) else ():
        if (preset := load_config(name)).model.name == new.model.name and misfits(preset) < least:
            return Request(name)
    return presumed
