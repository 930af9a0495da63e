"""`train.init_from`: a network that starts from a trained one, with concepts and classes matched by name."""

import logging
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from conceptry.shards.format.source import Concept
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import build_model, short_model_name
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    """How many entries one dimension of a tensor has for each concept, for each class, and besides."""

    per_concept: int
    per_class: int
    besides: int  # below 0 where there is an entry for each pair or group of concepts


def start_from(run: str, config: NetworkConfig) -> Network:
    trained = RunFolder(run).network()
    before = trained.config
    if _inputs(before) != _inputs(config) and not (
        before.features and config.backbone and _inputs(before)[0] == config.backbone.name
    ):
        raise UserError(
            f"train.init_from={run} was trained on {_described(before)}, and this run takes "
            f"{_described(config)}. Set backbone.name and data.path to match."
        )
    network = Network(config, load_backbone=trained.backbone is None)
    try:
        network.standardizer.load_state_dict(trained.standardizer.state_dict())
        if network.backbone is not None and trained.backbone is not None:
            network.backbone.load_state_dict(trained.backbone.state_dict())
    except RuntimeError as error:
        raise UserError(f"The backbone of train.init_from={run} does not fit this image size.") from error
    if _model_kind(trained) != _model_kind(network):
        log.info(
            "Starting from the backbone of %s. Its model, %s, is another, so this one is new.",
            run,
            before.model.name,
        )
        return network
    learnt = set(_identities(before.task))
    news = {
        "concepts": [concept.name for concept in config.task.concepts if concept.identity not in learnt],
        "classes": [name for name in config.task.classes if name not in before.task.classes],
        "layers": _copy_by_name(trained, network),
    }
    said = [
        f" New {kind}: {', '.join(names[:20])}{', ...' * (len(names) > 20)}."
        for kind, names in news.items()
        if names
    ]
    log.info("Starting from %s.%s", run, "".join(said) or " Nothing is new.")
    return network


def _identities(task: Task) -> list[tuple[str, str, str]]:
    return [concept.identity for concept in task.concepts]


def _model_kind(network: Network) -> tuple[str, str]:
    return short_model_name(network.config.model.name), type(network.model).__name__


def _inputs(config: NetworkConfig) -> tuple[object, ...]:
    if features := config.features:
        return features.extractor.get("name"), features.extractor.get("sha256"), features.width
    return (config.backbone and config.backbone.name,)


def _described(config: NetworkConfig) -> str:
    return (
        f"features of {config.features.origin}" if config.features else f"images through {_inputs(config)[0]}"
    )


@torch.no_grad()
def _copy_by_name(trained: Network, network: Network) -> list[str]:
    """Returns the tensors that stay new, because the config has changed their shape."""
    old_tensors, old_task, old_layouts = trained.model.state_dict(), trained.config.task, _layouts(trained)
    model, task, layouts = network.model, network.config.task, _layouts(network)
    same_task = (_identities(old_task), old_task.classes) == (_identities(task), task.classes)
    targets, refitted, fresh = model.state_dict(), model.sized_by_annotations, []
    if same_task and refitted:
        model.load_state_dict({name: old_tensors[name] for name in refitted}, strict=False)
    for name, target in targets.items():
        if name in refitted:
            continue
        submodule = name.partition(".")[0]
        # A disentangler's inputs interleave concepts and side channel, and it relearns quickly.
        unmatched = submodule == "disentangler" or any(layout.besides < 0 for layout in layouts[name])
        if old_layouts.get(name) != layouts[name] or (unmatched and not same_task):
            fresh.append(name)
            continue
        if same_task:
            target.copy_(old_tensors[name])
            continue
        blocks, sources, places = model.concept_blocks.get(submodule, 1), [], []
        for layout in layouts[name]:
            then, now = _entries(layout, old_task, blocks), _entries(layout, task, blocks)
            shared = [entry for entry in now if entry in then]
            sources.append(torch.tensor([then[entry] for entry in shared], dtype=torch.long))
            places.append(torch.tensor([now[entry] for entry in shared], dtype=torch.long))
        if name.endswith("weight") and target.ndim == 2 and layouts[name][1].per_concept:
            target[places[0]] = 0  # so that a new concept starts with no effect on what was learnt
        target[_grid(places)] = old_tensors[name][_grid(sources)]
    return fresh


def _grid(indices: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return torch.meshgrid(*indices, indexing="ij") if indices else ()


def _layouts(network: Network) -> dict[str, list[Layout]]:
    """For each dimension of each tensor. Found by building the model with a concept more, and a class."""
    config, task = network.config, network.config.task
    concept: dict[str, object] = {"concepts": (*task.concepts, Concept(name="", group=""))}
    concept |= {key: (*getattr(task, key), 0.5) for key in ("concept_mean", "concept_std")}
    label = {"classes": (*task.classes, ""), "class_counts": (*task.class_counts, 1)}
    with torch.random.fork_rng(devices=[]):
        more_concepts, more_classes = (
            build_model(
                config.model, task.model_copy(update=more), len(network.standardizer.mean)
            ).state_dict()
            for more in (concept, label)
        )

    def layout(size: int, with_concept: int, with_class: int) -> Layout:
        per_concept, per_class = with_concept - size, with_class - size
        besides = size - per_concept * len(task.concepts) - per_class * len(task.classes)
        return Layout(per_concept, per_class, besides)

    return {
        name: list(map(layout, tensor.shape, more_concepts[name].shape, more_classes[name].shape))
        for name, tensor in network.model.state_dict().items()
    }


def _entries(layout: Layout, task: Task, blocks: int) -> dict[Hashable, int]:
    """Each entry's position: first the concepts', in `blocks` that each list them all; then the classes'."""
    entries: list[Hashable] = [
        (block, concept.identity, index)
        for block in range(blocks)
        for concept in task.concepts
        for index in range(layout.per_concept // blocks)
    ]
    entries += [(name, index) for name in task.classes for index in range(layout.per_class)]
    entries += range(layout.besides)
    return {entry: position for position, entry in enumerate(entries)}
