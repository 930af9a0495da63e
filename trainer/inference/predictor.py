"""Predictions for image files, with interventions by name."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from conceptry.shards.format.attributes import Attribute
from conceptry.shards.images.preparing import AnyImage
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.evaluation.contributions import Contributions, Explainer
from conceptry.trainer.inference import inputs
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.inference.interventions import Interventions, Settings
from conceptry.trainer.inference.prediction import CategoricalReading, ConceptReading, Prediction
from conceptry.trainer.network.trust import trusting_code
from conceptry.trainer.parts.contract import Encoding, Intervention
from conceptry.trainer.parts.ranges import ValueRange
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.errors import UserError


class Predictor:
    """A trained model, ready to predict. `conceptry.load` makes one.

    For a run on cached features, it applies the backbone that made them.

    Args:
        path: A run's folder, an export's, or a `model.safetensors`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        trust_code: Run a model's own code although you did not train with it.

    Attributes:
        concepts: The concepts' names, with a `name::value` for each value of a categorical one.
        classes: The classes' names, in the model's order.
    """

    def __init__(self, path: str | Path, device: str = "auto", *, trust_code: bool = False) -> None:
        with trusting_code(trust_code):
            self._network = load_whole_network(path).to(choose_device(device))
        if self._network.backbone is not None:
            self._network.backbone.laid_out()
        self._task = self._network.config.task
        self._range = ValueRange(self._task.concepts)
        self._categorical = [concept for concept in self._task.attributes if concept.values]

    @property
    def concepts(self) -> list[str]:
        return [concept.name for concept in self._task.concepts]

    @property
    def classes(self) -> list[str]:
        return list(self._task.classes)

    def predict(self, image: AnyImage, intervene: Settings | None = None) -> Prediction:
        """Predicts one image.

        Args:
            image: A path, encoded bytes, a PIL image, or an array or tensor of pixels. Pixels are bytes, or
                floats with 1 for white.
            intervene: Values for concepts, by name: 0 to 1, a grade, a measurement, or a word.
        """
        if isinstance(image, str | Path) and Path(image).is_dir():
            raise UserError(f"{image} is a folder. `predict_all` takes one.")
        (result,) = self.predict_all([image], intervene)
        if isinstance(result, Unreadable):
            raise UserError(result.error)
        return result

    def predict_all(
        self,
        images: AnyImage | Iterable[AnyImage],
        intervene: Settings | None = None,
        *,
        corrections: str | Path | None = None,
    ) -> Iterator[Prediction | Unreadable]:
        """Yields one result for each image, in order. An unreadable image does not stop the others.

        Args:
            images: Images as for `predict`, folders of them, or a batch of four dimensions.
            intervene: Values for concepts, which hold for every image.
            corrections: A CSV file with the columns `image`, `concept` and `value`, such as `conceptry
                review` saves. It gives each image its own values.
        """
        config = self._network.config
        named = inputs.named(images, config)
        files = named if corrections is None else list(named)
        interventions = Interventions(
            self._network, intervene or {}, corrections, (name for name, _ in files)
        )
        for batch in inputs.batches(files):
            results, pixels = inputs.read(batch, config)
            names = [result for result in results if isinstance(result, str)]
            with torch_settings(self._network.device):
                predictions = iter(
                    self._predict(names, torch.from_numpy(pixels), interventions.of(names)) if names else []
                )
            yield from (next(predictions) if isinstance(result, str) else result for result in results)

    @torch.no_grad()
    def _predict(
        self, images: list[str], pixels: Tensor, intervention: Intervention | None
    ) -> list[Prediction]:
        network, classes = self._network, self._task.classes
        encoding = network.encode(pixels.to(network.device))
        logits, values = network.predict(encoding, intervention)
        unset = torch.zeros_like(values, dtype=torch.bool)
        touched = unset if intervention is None else network.model.concepts.touched(intervention.mask)
        predicted = network.model.concept_values(encoding.concept_logits)
        tables = (self._range.clamped(values.cpu()), self._range.clamped(predicted.cpu()), touched.cpu())
        labels, logits = network.decide(logits, touched).tolist(), logits.cpu()
        thresholds = network.thresholds(touched)  # of the positive class
        probabilities, centred = logits.softmax(1), logits - logits.mean(1, keepdim=True)
        predictions = []
        for row, (name, label) in enumerate(zip(images, labels, strict=True)):
            threshold = None if thresholds is None else float(thresholds[row])
            corrected = _row(intervention, row) if intervention and tables[2][row].any() else None
            parts = _Parts(partial(self._contributions, _row(encoding, row), corrected, label))
            deferred = (partial(parts.of_columns, (column,)) for column in range(len(self._task.concepts)))
            concepts = list(
                map(ConceptReading, self.concepts, *(table[row].tolist() for table in tables), deferred)
            )
            predictions.append(
                Prediction(
                    image=name,
                    label=classes[label],
                    confidence=float(probabilities[row, label]),
                    threshold=threshold and (threshold if label == self._task.positive else 1 - threshold),
                    probabilities=dict(zip(classes, probabilities[row].tolist(), strict=True)),
                    concepts=concepts,
                    categorical=[
                        _categorical_reading(concept, concepts, parts) for concept in self._categorical
                    ],
                    logit=float(centred[row, label]),
                    base_value=parts.base,
                    side_channel_contribution=parts.side_channel,
                    side_channel_share=parts.side_share,
                )
            )
        return predictions

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._network)

    def _contributions(
        self, encoding: list[Tensor], intervention: list[Tensor] | None, label: int
    ) -> Contributions:
        device = self._network.device
        with torch_settings(device):
            given = Intervention(*(part.to(device) for part in intervention)) if intervention else None
            return self._explainer(Encoding(*(part.to(device) for part in encoding)), given, label)


class _Parts:
    """One image's contributions, which are computed once, when the first is asked for."""

    def __init__(self, compute: Callable[[], Contributions]) -> None:
        self.found = cache(compute)

    def of_columns(self, columns: Iterable[int]) -> float:
        return sum(float(self.found().concepts[column]) for column in columns)

    def base(self) -> float:
        return self.found().base

    def side_channel(self) -> float:
        return self.found().side_channel

    def side_share(self) -> float:
        return self.found().side_share


def _row(batch: Iterable[Tensor], row: int) -> list[Tensor]:
    """Copies on the CPU, so that a prediction that is kept holds neither its batch nor a GPU's memory."""
    return [tensor[row : row + 1].cpu().clone() for tensor in batch]


def _categorical_reading(
    concept: Attribute, readings: list[ConceptReading], parts: _Parts
) -> CategoricalReading:
    by_word = dict(zip(concept.values, (readings[column] for column in concept.columns), strict=True))
    return CategoricalReading(
        name=concept.name,
        value=max(by_word, key=lambda word: by_word[word].value),
        predicted=max(by_word, key=lambda word: by_word[word].predicted),
        probabilities={word: reading.value for word, reading in by_word.items()},
        intervened=any(reading.intervened for reading in by_word.values()),
        contribution=partial(parts.of_columns, concept.columns),
    )
