"""The scale of a model's pixels. Format 1 does not say if they were floats, nor format 2 their range."""

from contextlib import suppress

from conceptry.shards.images.depth import float_range
from conceptry.trainer.network.network import NetworkConfig
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError


def with_pixel_scale(config: NetworkConfig, folder: RunFolder) -> NetworkConfig:
    """What the model does not record comes from the run's shards, if they remain."""
    if config.float_pixels is None or (config.float_pixels and config.float_range is None):
        with suppress(UserError):
            if (shards := folder.local_shards()) is not None:
                found = {"float_pixels": shards.manifest.float_pixels, "float_range": float_range(shards)}
                return config.model_copy(update=found)
    return config
