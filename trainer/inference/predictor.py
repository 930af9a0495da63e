"""Predictions for image files, with interventions by name."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from jinja2 import Template
from torch import Tensor

from conceptry.shards.format.attributes import Attribute, value_groups
from conceptry.shards.images.preparing import AnyImage
from conceptry.shards.tables.numbers import readings
from conceptry.shards.tables.table import name_key
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.inference import inputs
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.network.network import Network
from conceptry.trainer.network.trust import trusting_code
from conceptry.trainer.parts.contract import Encoding, Intervention
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.errors import UserError, suggestion

CONCEPTS_SHOWN = 12
_NOTEBOOK = Template(
    """<p>{{ answer.image }}: <b>{{ answer.label }}</b> ({{ "%.1f" % (100 * answer.confidence) }}%), then
{% for name, share in others %}{{ name }} ({{ "%.1f" % (100 * share) }}%)
{{- "." if loop.last else "," }} {% endfor %}</p>
<table><tr><th style="text-align: left">concept</th><th>value</th><th>contribution</th></tr>
{% for concept, value, predicted in rows %}<tr><td style="text-align: left">{{ concept.name }}</td>
<td>{{ value }}{% if concept.intervened %} (set; the model said {{ predicted }}){% endif %}</td>
<td>{{ "%+.2f" % concept.contribution }}</td></tr>{% endfor %}</table>
<p>The side channel's share of this decision is {{ "%.0f" % (100 * answer.side_channel_share) }}%.
{% if more > 0 %}{{ more }} more concepts are in <code>.concepts</code>.{% endif %}</p>""",
    autoescape=True,
)
Settings = Mapping[str, float | str]


@dataclass(frozen=True)
class ConceptReading:
    """One concept in a `Prediction`.

    Attributes:
        name: The concept's name, or `name::value` for one value of a categorical concept.
        value: What the label head was given: a probability, a grade or a measurement.
        predicted: The model's own value. It differs from `value` only after an intervention.
        intervened: Whether the caller set this concept.
        contribution: How far the predicted class's logit, less the mean logit, falls when this concept
            alone is set to its training mean. A categorical concept's values share theirs.
    """

    name: str
    value: float
    predicted: float
    intervened: bool
    contribution: float


@dataclass(frozen=True)
class CategoricalReading:
    """A categorical concept in a `Prediction`, with all its values together.

    Attributes:
        name: The concept's name.
        value: The likeliest value, as the label head was given them.
        predicted: The model's own likeliest value, before any intervention.
        probabilities: By value, as the label head was given them. They sum to 1.
        intervened: Whether the caller set any of its values.
        contribution: As `ConceptReading.contribution`, for the whole concept.
    """

    name: str
    value: str
    predicted: str
    probabilities: dict[str, float]
    intervened: bool
    contribution: float


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one image, with the concepts behind it.

    Attributes:
        image: The image's path, or `image N` for the one at position N if it has no file name.
        label: The name of the likeliest class, after any intervention.
        confidence: That class's probability.
        probabilities: Every class's probability, by its name.
        concepts: A reading for each of `Predictor.concepts`, in that order. A categorical concept has a
            `name::value` for each of its values.
        side_channel_share: How much of this decision the side channel made and the concepts did not, from
            0 to 1. It is 0 for a model that has none.
        categorical: The categorical concepts again, each as a whole.
    """

    image: str
    label: str
    confidence: float
    probabilities: dict[str, float]
    concepts: list[ConceptReading]
    side_channel_share: float
    categorical: list[CategoricalReading] = field(default_factory=list)

    def _ranked(self) -> list[tuple[ConceptReading | CategoricalReading, str, str]]:
        """Each concept as one, with its value and the model's own as text. The most telling come first."""
        words = {
            f"{reading.name}::{value}" for reading in self.categorical for value in reading.probabilities
        }
        rows: list[tuple[ConceptReading | CategoricalReading, str, str]] = [
            (reading, f"{reading.value:.2f}", f"{reading.predicted:.2f}")
            for reading in self.concepts
            if reading.name not in words
        ]
        rows += [
            (reading, f"{reading.value} {reading.probabilities[reading.value]:.2f}", reading.predicted)
            for reading in self.categorical
        ]
        return sorted(rows, key=lambda row: (not row[0].intervened, -abs(row[0].contribution)))

    def _repr_html_(self) -> str:
        """For notebooks."""
        rows = self._ranked()
        classes = sorted(self.probabilities.items(), key=lambda pair: -pair[1])[1:3]
        return _NOTEBOOK.render(
            answer=self, others=classes, rows=rows[:CONCEPTS_SHOWN], more=len(rows) - CONCEPTS_SHOWN
        )


class Attribution(NamedTuple):
    """Why a class was predicted. A fall is one of that class's logit, less the mean logit."""

    concepts: Tensor  # (B, K): the fall when that column's concept alone is set to its training mean
    side_share: Tensor  # (B,) from 0 to 1


def attribute(network: Network, encoding: Encoding, intervention: Intervention, label: Tensor) -> Attribution:
    """The concepts' joint effect is the fall when all are set to their means; the side channel's is the
    further fall when it is then zeroed. Its share is its size over the sum of both sizes."""
    typical = encoding.concept_logits.new_tensor(network.config.task.concept_mean)

    def margin(encoding: Encoding, neutral: Tensor) -> Tensor:
        both = Intervention(intervention.mask | neutral, torch.where(neutral, typical, intervention.values))
        logits = network.predict(encoding, both).label_logits
        return logits.gather(1, label[:, None])[:, 0] - logits.mean(1)

    columns = torch.arange(len(typical), device=typical.device)
    every = columns >= 0
    whole, without_concepts = margin(encoding, ~every), margin(encoding, every)
    without_both = margin(encoding._replace(side=torch.zeros_like(encoding.side)), every)
    of_concepts, of_side = (whole - without_concepts).abs(), (without_concepts - without_both).abs()
    falls = torch.empty_like(encoding.concept_logits)
    for concept in network.config.task.attributes:
        places = torch.tensor(concept.columns, device=typical.device)
        falls[:, places] = (whole - margin(encoding, torch.isin(columns, places)))[:, None]
    return Attribution(falls, of_side / (of_side + of_concepts).clamp(min=torch.finfo(of_side.dtype).tiny))


class Predictor:
    """A trained model, ready to predict. `conceptry.load` makes one.

    `path` is a run's folder, an export's, or a `model.safetensors`, and `device` is `auto`, `cpu`, `cuda` or
    `cuda:N`. `trust_code` lets a model's own code run although you did not train with it. For a run on
    cached features, it applies the backbone that made them.

    Attributes:
        concepts: The concepts' names, with a `name::value` for each value of a categorical one.
        classes: The classes' names, in the model's order.
    """

    def __init__(self, path: str | Path, device: str = "auto", *, trust_code: bool = False) -> None:
        with trusting_code(trust_code):
            self._network = load_whole_network(path).to(choose_device(device))
        self._task = self._network.config.task

    @property
    def concepts(self) -> list[str]:
        return [concept.name for concept in self._task.concepts]

    @property
    def classes(self) -> list[str]:
        return list(self._task.classes)

    def predict(self, image: AnyImage, intervene: Settings | None = None) -> Prediction:
        """`image` is a path, encoded bytes, a PIL image, or pixels as an array or tensor. `intervene` gives
        concepts their values: 0 to 1, a grade, a measurement, or a word."""
        if isinstance(image, str | Path) and Path(image).is_dir():
            raise UserError(f"{image} is a folder. `predict_all` takes one.")
        (result,) = self.predict_all([image], intervene)
        if isinstance(result, Unreadable):
            raise UserError(result.error)
        return result

    def predict_all(
        self, images: AnyImage | Iterable[AnyImage], intervene: Settings | None = None
    ) -> Iterator[Prediction | Unreadable]:
        """One result for each image, in order. An unreadable image costs only its own."""
        intervention, config = intervention_of(intervene or {}, self._network), self._network.config
        for batch in inputs.batches(inputs.named(images, config)):
            results, pixels = inputs.read(batch, config)
            names = [result for result in results if isinstance(result, str)]
            with torch_settings(self._network.device):
                predictions = iter(
                    self._predict(names, torch.from_numpy(pixels), intervention) if names else []
                )
            yield from (next(predictions) if isinstance(result, str) else result for result in results)

    @torch.no_grad()
    def _predict(self, images: list[str], pixels: Tensor, shared: Intervention) -> list[Prediction]:
        network = self._network
        encoding = network.encode(pixels.to(network.device))
        intervention = Intervention(*(part.expand(len(images), -1) for part in shared))
        output = network.predict(encoding, intervention)
        probabilities = output.label_logits.softmax(1)
        labels = network.decide(output.label_logits)
        reasons = attribute(network, encoding, intervention, labels)
        own_values = network.model.concept_values(encoding.concept_logits)
        space = network.model.concepts
        categorical = [concept for concept in self._task.attributes if concept.values]
        # A categorical concept's values share its contribution, so that all still add up.
        shares = output.concepts.where(space.categorical, 1.0) if categorical else 1
        columns = (output.concepts, own_values, space.touched(intervention.mask), reasons.concepts * shares)
        predictions = []
        for row, (name, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            concepts = list(map(ConceptReading, self.concepts, *(column[row].tolist() for column in columns)))
            predictions.append(
                Prediction(
                    image=name,
                    label=self._task.classes[label],
                    confidence=float(probabilities[row, label]),
                    probabilities=dict(zip(self._task.classes, probabilities[row].tolist(), strict=True)),
                    concepts=concepts,
                    side_channel_share=float(reasons.side_share[row]),
                    categorical=[_categorical_reading(concept, concepts) for concept in categorical],
                )
            )
        return predictions


def _categorical_reading(concept: Attribute, readings: list[ConceptReading]) -> CategoricalReading:
    by_word = dict(zip(concept.values, (readings[column] for column in concept.columns), strict=True))
    return CategoricalReading(
        name=concept.name,
        value=max(by_word, key=lambda word: by_word[word].value),
        predicted=max(by_word, key=lambda word: by_word[word].predicted),
        probabilities={word: reading.value for word, reading in by_word.items()},
        intervened=any(reading.intervened for reading in by_word.values()),
        contribution=sum(reading.contribution for reading in by_word.values()),
    )


def intervention_of(settings: Settings, network: Network) -> Intervention:
    task = network.config.task
    names, groups = [concept.name for concept in task.concepts], value_groups(task.concepts)
    chosen: dict[int, float] = {}
    for given, value in settings.items():
        known = [*names, *groups]
        alike = (other for other in known if name_key(other) == name_key(given))
        name = given if given in known else next(alike, None)
        if name is None:
            hint = suggestion(given, dict.fromkeys([*(concept.name for concept in task.attributes), *names]))
            raise UserError(f"The model has no concept '{given}'. {hint}")
        if name in names:
            column = names.index(name)
            new = {column: _number(name, task.concepts[column].kind, value)}
        else:
            new = _one_hot(groups[name], value)
        if any(chosen.get(column, number) != number for column, number in new.items()):
            raise UserError(f"'{given}' contradicts another setting of the same concept.")
        chosen |= new
    for name in task.categorical:
        shares = [chosen[column] for column in groups[name].columns if column in chosen]
        if sum(shares) > 1.001 or (len(shares) == len(groups[name].columns) and sum(shares) < 0.999):
            raise UserError(f"The values of '{name}' must sum to 1, not {sum(shares):g}. Give {name}=VALUE.")
    mask = torch.tensor([column in chosen for column in range(len(names))])
    values = torch.tensor([chosen.get(column, 0.0) for column in range(len(names))])
    return Intervention(mask.to(network.device), values.to(network.device))


def _number(name: str, kind: str, value: float | str) -> float:
    """Text may also be yes or no."""
    number = readings(value.strip()).get("point", math.nan) if isinstance(value, str) else float(value)
    if kind == "binary" and not 0 <= number <= 1:
        raise UserError(f"'{name}' is binary: give 0, 1 or a probability, not {value}.")
    if not math.isfinite(number):
        raise UserError(f"'{name}' needs a finite number, not {value}.")
    return number


def _one_hot(concept: Attribute, value: float | str) -> dict[int, float]:
    word = value if isinstance(value, str) else f"{value:g}"
    matches = [option for option in concept.values if option == word]
    if not matches:
        matches = [option for option in concept.values if name_key(option) == name_key(word)]
    if len(matches) != 1:
        raise UserError(f"'{concept.name}' has no value '{word}'. It has: {', '.join(concept.values[:50])}.")
    return {
        column: float(option == matches[0])
        for column, option in zip(concept.columns, concept.values, strict=True)
    }
