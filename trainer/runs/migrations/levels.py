"""A model's levels of graded concepts and order of classes, which formats 1 and 2 do not record."""

from collections.abc import Callable

from conceptry.shards.reader import ShardSet
from conceptry.trainer.network.network import NetworkConfig


def with_levels(config: NetworkConfig, training_shards: Callable[[], ShardSet | None]) -> NetworkConfig:
    """They come from the run's shards, if those remain."""
    concepts = config.task.concepts
    if all(concept.levels or concept.kind != "graded" for concept in concepts):
        return config
    if (shards := training_shards()) is None:
        return config
    stored = {concept.identity: concept for concept in shards.manifest.concepts}
    found = tuple(stored.get(concept.identity, concept) for concept in concepts)
    task = config.task.model_copy(update={"concepts": found, "ordered": shards.manifest.ordinal})
    return config.model_copy(update={"task": task})
