"""`train.init_from`: a network that starts from a trained one, with concepts and classes matched by name."""

import logging
from collections.abc import Hashable, Sequence

import torch

from conceptry.shards.format.source import Concept
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import build_model, short_model_name
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
Layout = tuple[int, int, int]  # a dimension's entries for each concept, for each class, and besides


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
    if (
        len(
            {(short_model_name(one.model.name), getattr(one.model, "form", None)) for one in (before, config)}
        )
        > 1
    ):
        log.info(
            "Starting from the backbone of %s. Its model, %s, is another, so this one is new.",
            run,
            before.model.name,
        )
        return network
    news = {
        "concepts": [one.name for one in config.task.concepts if one not in before.task.concepts],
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
    old, new = trained.model.state_dict(), network.model.state_dict()
    tasks = trained.config.task, network.config.task
    same = (tasks[0].concepts, tasks[0].classes) == (tasks[1].concepts, tasks[1].classes)
    layouts, fresh = (_layouts(trained), _layouts(network)), []
    refitted = network.model.sized_by_annotations
    if same and refitted:
        network.model.load_state_dict({name: old[name] for name in refitted}, strict=False)
    for name, target in new.items():
        if name in refitted:
            continue
        # A disentangler's inputs interleave concepts and side channel, and it relearns quickly.
        # Nor can entries be matched where there is one for each pair or group of concepts.
        unmatched = name.startswith("disentangler.") or any(besides < 0 for *_, besides in layouts[1][name])
        if layouts[0].get(name) != layouts[1][name] or (unmatched and not same):
            fresh.append(name)
            continue
        if same:
            target.copy_(old[name])
            continue
        blocks = 2 if name.startswith("embedding_layer.") and network.config.model.name == "probcbm" else 1
        sources, places = [], []
        for layout in layouts[1][name]:
            then, now = (_entries(layout, task.concepts, task.classes, blocks) for task in tasks)
            shared = [entry for entry in now if entry in then]
            sources.append(torch.tensor([then[entry] for entry in shared], dtype=torch.long))
            places.append(torch.tensor([now[entry] for entry in shared], dtype=torch.long))
        if name.endswith("weight") and target.ndim == 2 and layouts[1][name][1][0]:
            target[places[0]] = 0  # so that a new concept starts with no effect on what was learnt
        target[_grid(places)] = old[name][_grid(sources)]
    return fresh


def _grid(indices: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return torch.meshgrid(*indices, indexing="ij") if indices else ()


def _layouts(network: Network) -> dict[str, list[Layout]]:
    """Found by building the model with one concept more, and with one class more."""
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
    return {
        name: [
            (
                one - size,
                other - size,
                size - (one - size) * len(task.concepts) - (other - size) * len(task.classes),
            )
            for size, one, other in zip(
                tensor.shape, more_concepts[name].shape, more_classes[name].shape, strict=True
            )
        ]
        for name, tensor in network.model.state_dict().items()
    }


def _entries(
    layout: Layout, concepts: Sequence[Concept], classes: Sequence[str], blocks: int
) -> dict[Hashable, int]:
    """Each entry's position: the concepts' come first, in order. ProbCBM has two such `blocks`."""
    for_concept, for_class, besides = layout
    entries: list[Hashable] = [
        (block, one, at) for block in range(blocks) for one in concepts for at in range(for_concept // blocks)
    ]
    entries += [*((name, at) for name in classes for at in range(for_class)), *range(besides)]
    return {entry: position for position, entry in enumerate(entries)}
