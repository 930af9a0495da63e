"""Groups runs: by their data, and then by setting, which is a config apart from its seed and fold."""

import hashlib
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from conceptry.trainer.config.changes import FREE_KEYS
from conceptry.trainer.evaluation.results import Verdict
from conceptry.trainer.network.registry import short_model_name
from conceptry.trainer.report.searches import Search, Trial
from conceptry.trainer.report.sources import Remark, Run, Sources
from conceptry.trainer.report.tables import Number
from conceptry.utils.locations import last_name, without_folders
from conceptry.utils.text import natural_order

T = TypeVar("T")
RESIDUAL_KEY, DISENTANGLER_KEY = "model.residual_size", "model.disentangler.name"
MOST_FEATURED, MOST_FEATURED_OF_SEARCH, MOST_SERIES = 16, 6, 14
_ABOUT_LABELS = ("data.concepts", "data.exclusive_groups", "data.concept_share", "data.fold")
_PATH_KEYS = ("backbone.weights", "train.init_from", "data.path")


@dataclass(frozen=True, eq=False)
class Setting:
    """The runs whose configs differ only in their seed and fold."""

    runs: list[Run]  # in the order of their folds and seeds
    label: str
    family: str  # the label without the residual's size
    keys: Sequence[str] = ()  # of the config, that set it apart

    @property
    def seeds(self) -> int:
        return len({run.replicate[1] for run in self.runs})

    @property
    def folds(self) -> int:
        """0 without cross-validation."""
        return len({run.replicate[0] for run in self.runs} - {""})

    @property
    def replicates(self) -> str:
        """What several runs of it are, in the plural."""
        return "seeds" if self.folds < 2 else "folds" if self.seeds == 1 else "runs"

    def number(self, key: str, style: str = ".3f") -> Number | None:
        return over_runs((run.value(key) for run in self.runs), style)

    def validation(self, metric: str) -> Number | None:
        return over_runs(run.validation.get(metric) for run in self.runs)

    def verdicts(self) -> list[Verdict]:
        """The runs' verdicts, led by the median one of the commonest kind. A tie goes to a flag."""
        verdicts = [run.scores.verdict for run in self.runs if run.scores.verdict]
        counts = Counter(verdict.kind for verdict in verdicts)
        verdicts.sort(
            key=lambda verdict: (-counts[verdict.kind], not verdict.flagged, verdict.kind, verdict.kept or 0)
        )
        if verdicts:
            median = verdicts.pop(counts[verdicts[0].kind] // 2)
            verdicts.insert(0, median)
        return verdicts


@dataclass(frozen=True)
class Study:
    """The settings that were trained on the same data."""

    settings: list[Setting]
    featured: list[Setting]  # those that get a verdict card, curves and a gallery
    best: list[Setting]  # as a search chose them
    searches: list[Search]
    trials: dict[Setting, Trial]  # a trial of each setting that a search tried

    @property
    def series(self) -> list[tuple[str, list[Setting]]]:
        """What shares a colour in figures: a family, or with too many of those, a model and disentangler."""
        families = grouped(self.settings, lambda setting: setting.family)
        if len(families) <= MOST_SERIES:
            return [(family[0].family, family) for family in families]
        kinds = grouped(self.settings, lambda setting: _name(setting.runs[0].config))
        return [(_name(kind[0].runs[0].config), kind) for kind in kinds]

    @property
    def showcase(self) -> Setting:
        """The gallery that opens first: a search's best, or else the most accurate that is not flagged."""
        sound = [
            setting
            for setting in self.featured
            if setting.verdicts() and setting.verdicts()[0].kind == "uses"
        ]
        return max(self.best[:1] or sound or self.featured, key=validation_accuracy)

    @property
    def runs(self) -> list[Run]:
        return [run for setting in self.settings for run in setting.runs]


def over_runs(values: Iterable[float | None], style: str = ".3f") -> Number | None:
    """Give a value for every run, also None, so that the figure can say when it rests on fewer."""
    asked = list(values)
    if not (present := [value for value in asked if value is not None]):
        return None
    deviation = statistics.stdev(present) if len(present) > 1 else None
    runs = (len(present), len(asked)) if len(present) < len(asked) else None
    return Number(statistics.fmean(present), deviation, style, runs=runs)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def studies(sources: Sources) -> list[Study]:
    return [_study(runs, sources) for runs in grouped(sources.runs, lambda run: run.images_fingerprint)]


def _study(runs: list[Run], sources: Sources) -> Study:
    groups = grouped(runs, lambda run: json.dumps(_choices(run), sort_keys=True))
    everyone = [_choices(group[0]) for group in groups]
    settings = [
        Setting(
            _one_for_each_seed(group, sources),
            _label(choices, everyone),
            _label(choices, everyone, RESIDUAL_KEY),
            _telling_keys(choices, everyone),
        )
        for group, choices in zip(groups, everyone, strict=True)
    ]
    settings.sort(
        key=lambda setting: [natural_order(name, decimals=True) for name in (setting.family, setting.label)]
    )
    setting_of = {run.folder.path.resolve(): setting for setting in settings for run in setting.runs}
    searches = [search for search in sources.searches if any(search.holds(run.folder.path) for run in runs)]
    tried = [
        (search.record, trial, setting)
        for search in searches
        for trial in search.trials
        if (setting := setting_of.get(trial.folder.resolve()))
    ]
    best = [setting for record, trial, setting in tried if trial.name in record.best]
    front = [setting for record, trial, setting in tried if trial.name in record.pareto]
    by_accuracy = sorted(settings, key=validation_accuracy, reverse=True)
    if (best or front) and not any(search.record.winners for search in searches):
        rest = [setting for setting in by_accuracy if setting in front and setting not in best]
        count = min(len(rest), MOST_FEATURED_OF_SEARCH - 1)
        spread = [rest[place * len(rest) // count] for place in range(count)]
        featured = list(dict.fromkeys([*best, *spread, *by_accuracy]))[:MOST_FEATURED_OF_SEARCH]
    else:
        featured = [setting for setting in settings if setting in by_accuracy[:MOST_FEATURED]]
    trials = {setting: trial for _, trial, setting in tried}
    return Study(settings, featured, list(dict.fromkeys(best)), searches, trials)


def validation_accuracy(setting: Setting) -> float:
    return statistics.fmean(run.validation["task_accuracy"] or 0 for run in setting.runs)


def _one_for_each_seed(runs: list[Run], sources: Sources) -> list[Run]:
    """A copy would shrink the deviation over seeds."""
    kept = []
    for first, *copies in grouped(runs, lambda run: run.replicate):
        kept.append(first)
        reason = "It repeats the config and seed of another run.", f"That is {first.folder.path}."
        sources.left_out += [Remark(copy.folder.path, *reason) for copy in copies]
    return sorted(kept, key=lambda run: run.replicate)


def _choices(run: Run) -> dict[str, Any]:
    choices = {key: value for key, value in run.config.items() if key not in (*FREE_KEYS, "run.seed")}
    if fold := choices.get("data.fold"):
        choices["data.fold"] = f"{fold.partition('/')[2]} folds"
    if features := run.value("data.features"):  # the keys about images had no effect
        choices = {
            key: value for key, value in choices.items() if key in _ABOUT_LABELS or not _about_input(key)
        }
        choices["data.features"] = f"{features} ({run.fingerprint[:6]})"
    return choices


def _about_input(key: str) -> bool:
    return key.startswith(("data.", "backbone."))


def _telling_keys(choices: dict[str, Any], everyone: Sequence[dict[str, Any]]) -> list[str]:
    """Those that set it apart from others of its model and disentangler, and any way in which its input
    is not everyone's."""
    peers = [other for other in everyone if _name(other) == _name(choices)]

    def differs(key: str) -> bool:
        absent = None if key == "data.features" else choices[key]
        compared = everyone if _about_input(key) else peers
        return any(other.get(key, absent) != choices[key] for other in compared)

    return [key for key in choices if differs(key)]


def _label(choices: dict[str, Any], everyone: Sequence[dict[str, Any]], without: str = "") -> str:
    """The model's name and disentangler, and its telling keys, except those that are not set."""
    keys = [key for key in _telling_keys(choices, everyone) if key != without and choices[key] is not None]
    endings = Counter(key.rpartition(".")[2] for key in choices)
    parts = [_name(choices)]
    for key in keys:
        ending, value = key.rpartition(".")[2], _public(key, choices[key])
        text = _brief(value)
        if any(
            other.get(key) != choices[key] and _public(key, other.get(key)) == value for other in everyone
        ):
            text += f" ({hashlib.sha256(json.dumps(choices[key]).encode()).hexdigest()[:6]})"  # two of a name
        parts.append(f"{ending if endings[ending] == 1 else key}={text}")
    return ", ".join(parts)


def shown_value(key: str, value: Any) -> str:
    return "not set" if value is None else _brief(_public(key, value))


def _public(key: str, value: Any) -> Any:
    """A report is passed on, so a file appears by its name alone."""
    if key in _ABOUT_LABELS or not value:
        return value
    if key == "model.name":
        return short_model_name(value)
    return last_name(value) if key in _PATH_KEYS else without_folders(value)


def _name(config: dict[str, Any]) -> str:
    disentangler = config.get(DISENTANGLER_KEY, "none")
    return short_model_name(config["model.name"]) + ("" if disentangler == "none" else f" + {disentangler}")


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
