"""A model's answer for one image. Its contributions are computed when one is first read."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from jinja2 import Template

CONCEPTS_SHOWN = 12
_NOTEBOOK = Template(
    """<p>{{ answer.image }}: <b>{{ answer.label }}</b> ({{ answer._certainty() }}), then
{% for name, share in others %}{{ name }} ({{ "%.1f" % (100 * share) }}%)
{{- "." if loop.last else "," }} {% endfor %}</p>
<table><tr><th style="text-align: left">concept</th><th>value</th><th>contribution</th></tr>
{% for concept, value, predicted in rows %}<tr><td style="text-align: left">{{ concept.name }}</td>
<td>{{ value }}{% if concept.intervened %} (set; the model said {{ predicted }}){% endif %}</td>
<td>{{ "{:+z.2f}".format(concept.contribution) }}</td></tr>{% endfor %}
<tfoot>{% for name, part in answer._other_parts() %}<tr><th style="text-align: left">{{ name }}</th>
<td></td><td>{{ "{:+z.2f}".format(part) }}</td></tr>{% endfor %}</tfoot></table>
<p>The side channel's share of this decision is {{ "%.0f" % (100 * answer.side_channel_share) }}%.</p>""",
    autoescape=True,
)


class Deferred:
    """A dataclass's field for a number. Given a function, it calls that when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: object, value: float | Callable[[], float]) -> None:
        vars(instance)[self.name] = value

    def __get__(self, instance: object, owner: type | None = None) -> float:
        if instance is None:
            raise AttributeError(self.name)  # tells `dataclass` that there is no default
        if callable(value := vars(instance)[self.name]):
            value = vars(instance)[self.name] = value()
        return value


@dataclass(frozen=True)
class _Reading:
    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds the numbers, and not the model that would compute them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class ConceptReading(_Reading):
    """One concept in a `Prediction`.

    Attributes:
        name: The concept's name, or `name::value` for one value of a categorical concept.
        value: What the label head was given: a probability, a grade or a measurement. A grade beyond its
            scale is shown as the scale's end.
        predicted: The model's own value. It differs from `value` only after an intervention.
        intervened: Whether the caller set this concept.
        contribution: Its part of `Prediction.logit`, for having this value and not its training mean. A
            categorical concept's values share theirs.
    """

    name: str
    value: float
    predicted: float
    intervened: bool
    contribution: Deferred = Deferred()


@dataclass(frozen=True)
class CategoricalReading(_Reading):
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
    contribution: Deferred = Deferred()


@dataclass(frozen=True)
class Prediction(_Reading):
    """A model's answer for one image, with the concepts behind it.

    The concepts' contributions, `side_channel_contribution` and `base_value` add up to `logit`. They take
    many passes through the label head, so they are computed when one of them is first read.

    Attributes:
        image: The image's path, or `image N` for the one at position N if it has no file name.
        label: The name of the predicted class, after any intervention.
        confidence: That class's probability.
        threshold: The probability above which that class is predicted, or None if the likeliest class is.
        probabilities: Every class's probability, by its name.
        concepts: A reading for each of `Predictor.concepts`, in that order. A categorical concept has a
            `name::value` for each of its values.
        categorical: The categorical concepts again, each as a whole.
        logit: The predicted class's logit, less the mean logit.
        base_value: That figure for a typical image, of which nothing is known.
        side_channel_contribution: The side channel's part of `logit`.
        side_channel_share: How much of this decision the side channel made and the concepts did not, from
            0 to 1. It is 0 for a model that has none.
    """

    image: str
    label: str
    confidence: float
    threshold: float | None
    probabilities: dict[str, float]
    concepts: list[ConceptReading]
    categorical: list[CategoricalReading]
    logit: float
    base_value: Deferred = Deferred()
    side_channel_contribution: Deferred = Deferred()
    side_channel_share: Deferred = Deferred()

    def _certainty(self) -> str:
        above = "" if self.threshold is None else f", above its threshold of {self.threshold:.1%}"
        return f"{self.confidence:.1%}{above}"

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

    def _other_parts(self) -> list[tuple[str, float]]:
        """What is left of `logit` after the concepts that are shown, and then `logit` itself."""
        rest = [reading.contribution for reading, *_ in self._ranked()[CONCEPTS_SHOWN:]]
        return [
            *([(f"{len(rest):,} more concept{'s' * (len(rest) > 1)}", sum(rest))] if rest else []),
            ("side channel", self.side_channel_contribution),
            ("base value", self.base_value),
            ("total", self.logit),
        ]

    def _repr_html_(self) -> str:
        """For notebooks."""
        others = [(name, share) for name, share in self.probabilities.items() if name != self.label]
        others.sort(key=lambda pair: -pair[1])
        return _NOTEBOOK.render(answer=self, others=others[:2], rows=self._ranked()[:CONCEPTS_SHOWN])
