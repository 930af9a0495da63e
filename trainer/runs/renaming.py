"""`evaluate --rename`: other shards under a model's names for their concepts and classes."""

from collections.abc import Collection, Mapping

from conceptry.shards.format.source import Concept
from conceptry.shards.reader import ShardSet
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.alignment import respelled
from conceptry.utils.errors import UserError, suggestion


def renamed(shards: ShardSet, task: Task, renames: Mapping[str, str]) -> ShardSet:
    """`renames` has the model's name for each of the shards'. Several classes may become one.

    A concept is set aside if its new name is empty, or if another takes its name.
    """
    if not renames:
        return shards
    manifest = shards.manifest
    their_concepts, our_concepts = _concept_names(manifest.concepts), _concept_names(task.concepts)
    classes, concepts = dict[str, str](), dict[str, str]()
    for theirs, ours in renames.items():
        option = f"--rename '{theirs}={ours}'"
        their_class, their_concept = _found(theirs, manifest.classes), _found(theirs, their_concepts)
        our_class, our_concept = _found(ours, task.classes), _found(ours, our_concepts)
        if not (their_class or their_concept):
            hint = suggestion(theirs, [*manifest.classes, *their_concepts])
            raise UserError(
                f"{option}: {shards.location} has no concept or class '{theirs}'. The name in those shards "
                f"comes first, and the model's second. {hint}"
            )
        if their_class and our_class:
            classes[their_class] = our_class
        if their_concept and (our_concept or not ours):
            if our_concept in concepts.values():
                raise UserError(f"{option}: another concept is renamed to '{our_concept}' too. Keep one.")
            concepts[their_concept] = our_concept or _aside(their_concept)
        elif not (their_class and our_class):
            kind, names = ("concept", our_concepts) if their_concept else ("class", task.classes)
            raise UserError(f"{option}: the model has no {kind} '{ours}'. {suggestion(ours, names)}")
    concepts = {name: _aside(name) for name in concepts.values() if name in their_concepts} | concepts
    for name, new in concepts.items():
        stem, _, value = name.partition("::")
        if value and stem in task.categorical and new == _aside(name):
            raise UserError(
                f"--rename would leave the samples that have '{name}' with no value of '{stem}'. Merge "
                f"values with `conceptry relabel`, or pass --rename '{stem}=' to take it as unknown."
            )
    changes = {
        "classes": tuple(classes.get(name, name) for name in manifest.classes),
        "concepts": tuple(_renamed_concept(concept, concepts) for concept in manifest.concepts),
    }
    view = shards.with_splits({name: shards.split(name) for name in shards.splits})
    view.manifest = manifest.model_copy(update=changes)
    return view


def _concept_names(concepts: Collection[Concept]) -> list[str]:
    """Also `colour`, where there is a `colour::red`."""
    return list(
        dict.fromkeys(name for each in concepts for name in (each.name.partition("::")[0], each.name))
    )


def _found(name: str, names: Collection[str]) -> str | None:
    return respelled([name], names).get(name)


def _aside(name: str) -> str:
    return f"(set aside) {name}"


def _renamed_concept(concept: Concept, renames: Mapping[str, str]) -> Concept:
    stem, joint, value = concept.name.partition("::")
    name = renames.get(concept.name, renames.get(stem, stem) + joint + value)
    group = name.partition("::")[0] if concept.group == stem else concept.group
    return concept.model_copy(update={"name": name, "group": group})
