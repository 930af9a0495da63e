"""Checks the data of a search's configs, and computes a frozen backbone's features once for all trials."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from conceptry.shards.format.manifest import Manifest
from conceptry.shards.format.migrations import recipe_preprocessing
from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import TimmRecord
from conceptry.trainer.config.changes import with_values
from conceptry.trainer.config.schema import Config
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.runs.data import open_shards
from conceptry.trainer.training.idle import starting_backbone, with_keys_judged
from conceptry.trainer.training.setup import set_up_run
from conceptry.tune.migrations import earlier_features
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch

log = logging.getLogger(__name__)


def check_data(configs: Sequence[Config], workers: int) -> list[str]:
    """Refuses at once what every trial would refuse. Gives the data's fingerprints."""
    distinct = {
        (config.data, config.train.batch_size, config.train.accumulation): config for config in configs
    }
    fingerprints = []
    for config in distinct.values():
        # Whether the trials get a GPU is not known yet, so assume the one that forbids least.
        config = with_keys_judged(with_values(config, {"train.workers": 0}))
        setup = set_up_run(config, Ranks(torch.device("cuda"), Launch(world=workers)))
        fingerprints.append(setup.shards.manifest.fingerprint)
    return fingerprints


class SharedFeatures:
    """Feature shards for each data set, backbone, preprocessing and precision that trials ask for."""

    def __init__(self, folder: Path, device: str = "auto") -> None:
        self.folder, self.device = folder, device
        self._manifests: dict[str, Manifest] = {}
        self._whole: set[Path] = set()

    def substitute(self, config: Config) -> Config:
        """A trial's config: on cached features, if every epoch would compute the same ones."""
        config = with_keys_judged(config)
        data, backbone, train = config.data, config.backbone, config.train
        if not backbone.frozen or data.augment.active:
            return config
        if data.path not in self._manifests:
            self._manifests[data.path] = open_shards(data.path).manifest
        if (manifest := self._manifests[data.path]).features is not None or starting_backbone(config):
            return config
        preprocessing = data.preprocessing_for(TimmRecord.of(backbone.name, data.image_size))
        out = self._place(config, manifest.fingerprint, preprocessing)
        if out not in self._whole:
            log.info("The backbone is frozen, so all trials share its features in %s.", out)
            device = "cpu" if train.device == "cpu" else self.device
            try:
                embed(data.path, out, backbone, preprocessing, precision=train.precision, device=device)
            except UserError as error:
                raise UserError(str(error).replace("--out", "search.dir")) from error
            torch.cuda.empty_cache()  # the trials need that memory
            self._whole.add(out)
        update = {"path": str(out), "gpu_decode": False}
        return config.model_copy(update={"data": data.model_copy(update=update)})

    def _place(self, config: Config, fingerprint: str, preprocessing: Preprocessing) -> Path:
        """The features record the rest of what shapes them, so that all trials stay comparable: `embed`
        keeps to the precision that `auto` first gave, and refuses weights whose content has changed."""
        precision = config.train.precision
        # A stored search finds its features by this very text.
        recipe = fingerprint + config.backbone.model_dump_json(exclude={"batch_norm_group"})
        recipe += json.dumps(recipe_preprocessing(preprocessing), separators=(",", ":"))
        name = hashlib.sha256(recipe.encode()).hexdigest()[:12]
        return earlier_features(self.folder, name, precision) or self.folder / f"{name}-{precision}"
