"""A search's file: a config with a `search` section. Turns it and KEY=VALUE overrides into a `Spec`."""

import logging
import math
import random
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, ValidationError, model_validator

from conceptry.trainer.config.documents import flatten, nest, read_yaml
from conceptry.trainer.config.loading import describe_invalid, dotted_fields, find_config, key_hint
from conceptry.trainer.config.stored import SEARCH_VERSION, read_stored
from conceptry.trainer.shipped import CONFIGS
from conceptry.tune.objective import Objective
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.files import read_json
from conceptry.utils.frozen import Frozen
from conceptry.utils.urls import withhold_secrets

log = logging.getLogger(__name__)
PRESETS = CONFIGS / "search"
_SET_BY_SEARCH = {"run.dir": "search.dir", "run.seed": "search.seeds"}
_SPACE, _VARIANTS = "search.space.", "search.variants."
MOST_TRIALS = 100_000
KINDS = ("grid", "choice", "uniform", "loguniform")


@dataclass(frozen=True)
class Axis:
    """The values that a search tries for one config key."""

    kind: str  # one of KINDS
    values: tuple[Any, ...]  # for a range, its two ends
    whole: bool = False  # a range over a key that takes integers

    @property
    def is_range(self) -> bool:
        return self.kind in ("uniform", "loguniform")

    def draw(self, generator: random.Random) -> Any:
        if not self.is_range:
            return generator.choice(self.values)
        low, high = self.values
        # Half a unit more on each side, or rounding would give the ends half their share.
        start, end = (low - 0.5, high + 0.5) if self.whole else (low, high)
        if self.kind == "uniform":
            value = generator.uniform(start, end)
        else:
            value = math.exp(generator.uniform(math.log(start), math.log(end)))
        return min(max(round(value) if self.whole else value, low), high)


def parse_axes(entries: Mapping[str, Any]) -> dict[str, Axis | None]:
    """From `KEY.KIND: [values]`. A bare list is a grid, and null gives None."""
    axes: dict[str, Axis | None] = {}
    for name, values in entries.items():
        key, _, kind = name.rpartition(".")
        if kind not in KINDS:
            if "uniform" in kind:
                raise UserError(f"search.space.{key} has no kind '{kind}'. {suggestion(kind, KINDS)}")
            key, kind = name, "grid"
        if key in axes:
            raise UserError(f"search.space.{key} has several kinds. Keep one of {', '.join(KINDS)}.")
        axes[key] = None if values is None else _axis(f"search.space.{name}", kind, values)
    return axes


def _axis(name: str, kind: str, values: Any) -> Axis:
    if not isinstance(values, list) or not values:
        raise UserError(
            f"{name} must be a list of values, such as [1, 2, 4], or one of {', '.join(KINDS)} with a list."
        )
    axis = Axis(kind, tuple(None if value == "null" else value for value in values))
    if not axis.is_range:
        return axis
    try:
        low, high = map(float, values)
    except (TypeError, ValueError):
        raise UserError(f"{name} must be two numbers, [low, high], and is {values}.") from None
    if not -math.inf < low < high < math.inf:
        raise UserError(f"{name} must be [low, high] with finite ends and low < high, and is {values}.")
    if kind == "loguniform" and low <= 0:
        raise UserError(
            f"{name} must start above 0, and starts at {low:g}. Use `uniform`, or a variant for 0."
        )
    return Axis(kind, (low, high))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


Sentences = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Resources(Frozen):
    """What one trial takes of the cluster."""

    workers: int = Field(1, ge=1, description="Ranks of one trial. More than one run through Ray Train.")
    cpus: int = Field(1, ge=1, description="CPUs, and threads, of each worker.")
    gpus: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Share of a GPU for each worker. Null means a whole one, if there are GPUs.",
    )

    @model_validator(mode="after")
    def _ranks_have_whole_gpus(self) -> Self:
        if self.workers > 1 and self.gpus not in (None, 0, 1):
            raise ValueError("the workers of one trial cannot share a GPU; set gpus to 1, or workers to 1")
        return self


class Asha(Frozen):
    """Asynchronous successive halving, which stops the worse trials early."""

    grace_epochs: int | None = Field(
        None, ge=1, description="Epochs before ASHA may first stop a trial; null turns ASHA off."
    )
    reduction: float = Field(
        3, gt=1, description="Each time that ASHA compares the trials, one in this many goes on."
    )


class Options(Frozen):
    """The `search.*` keys, but for the space and the variants."""

    dir: str = Field(
        min_length=1,
        description="The search's folder. By default it is `runs/search-NAME`, after the search's name.",
    )
    trials: int | None = Field(
        None,
        ge=1,
        le=MOST_TRIALS,
        description="How many trials to run, with each seed counting as one. Null runs the whole grid.",
    )
    trials_per_variant: int | None = Field(
        None,
        ge=1,
        le=MOST_TRIALS,
        description="How many trials to run for each variant, unless `search.trials` is set.",
    )
    seeds: tuple[NonNegativeInt, ...] = Field(
        (0,), min_length=1, description="Each setting runs once with each of these seeds."
    )
    retrain: tuple[NonNegativeInt, ...] = Field(
        (), description="After the budget is spent, each variant's best setting also runs with these seeds."
    )
    sampler: Literal["random", "optuna"] = Field(
        "random", description="How values are drawn for the keys that are not searched as a grid."
    )
    objective: Sentences = Field(
        ("max task_accuracy",),
        min_length=1,
        description="`max METRIC` or `min METRIC`, or a list of them. Where validation chooses a threshold, "
        "the default is `max balanced_accuracy`.",
    )
    constraints: Sentences = Field(
        (),
        description="A condition that the best setting must meet, such as `random_concepts < 0.1`, or a "
        "list of them.",
    )
    asha: Asha = Asha()
    resources: Resources = Resources()
    address: str | None = Field(
        None, description="HOST:PORT of a Ray cluster to join, or `slurm`; null starts one on this machine."
    )


@dataclass(frozen=True)
class Spec:
    """A search as its file and the overrides define it, before any config key is checked."""

    options: Options
    objective: Objective
    fixed: dict[str, Any]  # config keys for every trial, and `base` as a Path or a Preset
    axes: dict[str, Axis]
    preset: str | None  # the name of a shipped search
    variants: dict[str, dict[str, Any]]  # a search without variants has one, with no name and no keys
    objective_given: bool = True  # by the user, and not by default or by a shipped search

    @property
    def halving(self) -> bool:
        return self.options.asha.grace_epochs is not None


def load_spec(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Spec:
    """`source` is a YAML file or a preset's name; `overrides` has dotted keys."""
    path = _find_search(str(source))
    folder = str(flatten(overrides or {}).get("search.dir", f"runs/search-{path.stem}"))
    if path.parent != PRESETS and read_stored(path):  # its model.name would count as the user's own
        raise UserError(f"{path} is a stored config, not a search. Name it as the `base:` of a search file.")
    document, overrides = withhold_secrets(read_yaml(path)), withhold_secrets(overrides)
    stored, given = (
        _with_bases_found(flatten(document), path.parent),
        _with_bases_found(overrides or {}, Path()),
    )
    # An empty variant has no dotted key.
    named = document["search"].get("variants") if isinstance(document.get("search"), dict) else None
    names = list(map(str, named)) if isinstance(named, dict) else []
    typed, begun = set(given), begun_record(str((stored | given).get("search.dir", folder)))
    axes = parse_axes(_take(stored, _SPACE))
    if begun is not None and path.parent == PRESETS:
        stored = _without_later_pins(stored, axes.keys(), begun.get("definition", {}))
    axes |= parse_axes(_take(given, _SPACE))
    if path.parent != PRESETS and "search.trials" not in given:
        typed |= {key for key in stored if key.startswith("search.")}
    variants = _variants(names, _take(stored, _VARIANTS), _take(given, _VARIANTS))
    objective_given = "search.objective" in (given if path.parent == PRESETS else stored | given)
    options = _options(
        {"dir": f"runs/search-{path.stem}"} | _take(stored, "search.") | _take(given, "search.")
    )
    if begun is None:
        _refuse_unused(options, typed, [*(key for key in axes if axes[key]), *given], variants)
    if options.trials is None and options.trials_per_variant is not None:
        options = _options(
            flatten(options.model_dump()) | {"trials": options.trials_per_variant * max(1, len(variants))}
        )
    for key in given.keys() & axes.keys():
        log.info("%s is given, so it is not searched.", key)
    for name, variant_keys in variants.items():
        if kept := sorted(given.keys() & variant_keys.keys()):
            log.warning("The variant %s keeps its own %s.", name, ", ".join(kept))
    spec = Spec(
        options,
        Objective.parse(options.objective, options.constraints),
        stored | given,
        {key: axis for key, axis in axes.items() if axis is not None and key not in given},
        path.stem if path.parent == PRESETS else None,
        variants or {"": {}},
        objective_given,
    )
    _check(spec, path)
    return spec


def begun_record(folder: str) -> dict[str, Any] | None:
    """The record of the search in that folder, if one of its trials has begun to train."""
    record = Path(folder).expanduser() / "search.json"
    begun = record.exists() and any(record.parent.glob("trials/*/run.json"))
    return read_json(record, SEARCH_VERSION) if begun else None


def _without_later_pins(
    preset: dict[str, Any], searched: Collection[str], definition: Mapping[str, Any]
) -> dict[str, Any]:
    """A variant goes on searching a key that its preset has fixed since the search began."""

    def is_later(entry: str, value: Any) -> bool:
        variant, _, key = entry.removeprefix(_VARIANTS).partition(".")
        return key in searched and definition.get(f"{variant}: {key}", value) != value

    return {entry: value for entry, value in preset.items() if not is_later(entry, value)}


def _refuse_unused(
    options: Options, typed: Collection[str], keys: Iterable[str], variants: Mapping[str, Mapping[str, Any]]
) -> None:
    """`keys` are the config keys that are searched, or given on the command line."""
    if "search.trials_per_variant" in typed and options.trials and options.trials_per_variant:
        raise UserError(
            f"search.trials_per_variant would do nothing, because search.trials={options.trials} is the "
            "budget. Leave it out, or set search.trials=null."
        )
    if (
        "search.asha.grace_epochs" not in typed
        and options.asha.grace_epochs is None
        and options.asha != Asha()
    ):
        raise UserError(
            "search.asha.reduction would do nothing, because ASHA is off. Leave it out, or set "
            "search.asha.grace_epochs."
        )
    for key in keys:
        if variants and all(key in variant_keys for variant_keys in variants.values()):
            raise UserError(
                f"{key} would do nothing, because every variant sets its own. Leave it out, or set "
                f"search.variants.{next(iter(variants))}.{key} and its like."
            )


def _find_search(name: str) -> Path:
    for candidate in (Path(name), PRESETS / f"{name}.yaml"):
        if candidate.is_file():
            return candidate
    known = sorted(preset.stem for preset in PRESETS.glob("*.yaml"))
    raise UserError(f"'{name}' is neither a file nor a preset. {suggestion(Path(name).stem, known)}")


def _with_bases_found(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {
        key: find_config(str(value), folder)
        if key == "base" or (key.startswith(_VARIANTS) and key.endswith(".base"))
        else value
        for key, value in values.items()
    }


def _take(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): values.pop(key) for key in list(values) if key.startswith(prefix)}


def _variants(names: list[str], stored: dict[str, Any], given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if dotted := [name for name in names if "." in name]:
        raise UserError(f"The variant '{dotted[0]}' has a dot in its name, where keys are split. Rename it.")
    variants: dict[str, dict[str, Any]] = {name: {} for name in names}
    for entries in (stored, given):
        for entry, value in entries.items():
            name, _, key = entry.partition(".")
            if key:
                variants.setdefault(name, {})[key] = value
            elif value is not None:
                raise UserError(f"{_VARIANTS}{name} must hold config keys, such as {{model.lambda_e: 0}}.")
            elif entries is given and variants.pop(name, None) is None:
                raise UserError(f"There is no variant '{name}' to leave out. {suggestion(name, variants)}")
    return variants


def _options(values: dict[str, Any]) -> Options:
    known = list(dotted_fields(Options))
    for key, value in values.items():
        if key in ("space", "variants"):
            raise UserError(
                f"search.{key} must hold named entries, and is {value}. docs/search.md has examples."
            )
        if key not in known:
            names = [f"search.{other}" for other in (*known, "space", "variants")]
            raise UserError(f"Unknown key 'search.{key}'. {key_hint(f'search.{key}', names)}")
    try:
        return Options.model_validate(nest(values))
    except ValidationError as error:
        lines = describe_invalid(error, known).splitlines()
        raise UserError("\n".join(f"search.{line}" for line in lines)) from error


def _check(spec: Spec, path: Path) -> None:
    options = spec.options
    for key, remedy in _SET_BY_SEARCH.items():
        if any(key in keys for keys in (spec.fixed, spec.axes, *spec.variants.values())):
            raise UserError(f"The search sets {key} for each trial. Use {remedy}.")
    grid = math.prod(len(axis.values) for axis in spec.axes.values() if axis.kind == "grid")
    if (grid := grid * len(spec.variants) * len(options.seeds)) > MOST_TRIALS:
        raise UserError(
            f"The grid has {grid:,} trials, past the limit of {MOST_TRIALS:,}. Make axes `choice`."
        )
    if "base" in spec.axes:
        raise UserError("`base` cannot be an axis. List the bases as search.variants.")
    if not spec.axes and list(spec.variants) == [""] and len(options.seeds) == 1 and options.trials != 1:
        raise UserError(
            f"{path} leaves nothing to search. Give it search.space, search.variants or search.seeds."
        )
    if len(set(options.seeds)) < len(options.seeds):
        raise UserError(f"search.seeds={list(options.seeds)} repeats a seed. Give each once.")
    drawn = [key for key, axis in spec.axes.items() if axis.kind != "grid"]
    if drawn and options.trials is None:
        raise UserError(f"{drawn[0]} is drawn, so the search needs a budget. Set search.trials.")
    if options.sampler == "optuna" and not drawn:
        raise UserError("search.sampler=optuna has nothing to draw. Make an axis `choice` or a range.")
    if options.trials is not None and options.trials < len(options.seeds):
        raise UserError(
            f"search.trials={options.trials} does not cover one setting's {len(options.seeds)} seeds. "
            "Raise it, or shorten search.seeds."
        )
    if spec.halving and len(spec.objective.goals) > 1:
        raise UserError(
            "ASHA ranks trials by one objective, and would cut off part of a Pareto front. "
            "Turn the others into search.constraints, or set search.asha.grace_epochs=null."
        )
