"""From `model.name` to a model's class.

A model of the user's own has to be admitted first: as a name that the user gave, or as one that a run stored.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from conceptry.trainer.migrations.baselines import simplified_class
from conceptry.trainer.network.plugins import MAIN, PlugIn, defined_in_main, module_roots, read_plug_in
from conceptry.trainer.network.trust import CodeRecord, code_is_trusted, find_trusted
from conceptry.trainer.parts.contract import ConceptModel, ModelConfig
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError, suggestion

BUILT_IN = {
    "codebook": "conceptry.trainer.models.codebook:Codebook",
    "cbm": "conceptry.trainer.models.cbm:CBM",
    "crbm": "conceptry.trainer.models.crbm:CRBM",
    "eecbm": "conceptry.trainer.models.eecbm:EECBM",
    "cem": "conceptry.trainer.models.cem:CEM",
    "intcem": "conceptry.trainer.models.intcem:IntCEM",
    "mixcem": "conceptry.trainer.models.mixcem:MixCEM",
    "scbm": "conceptry.trainer.models.scbm:SCBM",
    "logitcbm": "conceptry.trainer.models.logitcbm:LogitCBM",
    "hybridcbm": "conceptry.trainer.models.hybridcbm:HybridCBM",
    "probcbm": "conceptry.trainer.models.probcbm:ProbCBM",
    "coopcbm": "conceptry.trainer.models.coopcbm:CoopCBM",
    "ecbm": "conceptry.trainer.models.ecbm:ECBM",
    "blackbox": "conceptry.trainer.models.blackbox:BlackBox",
}
_admitted: dict[str, tuple[PlugIn, type[ConceptModel]]] = {}
_held: ContextVar[dict[object, str] | None] = ContextVar("held_code", default=None)


class _Name(NamedTuple):
    """The parts of `[ROOT/]SOURCE:CLASS`."""

    root: Path | None
    source: str
    class_name: str

    @classmethod
    def of(cls, name: str) -> "_Name":
        location, colon, class_name = name.rpartition(":")
        if not colon:
            raise UserError(f"model.name '{name}' is not a model. {suggestion(name, BUILT_IN)}")
        source = location.rpartition("/")[2]
        if not source.endswith(".py") and not all(source.split(".")):
            raise UserError(f"model.name '{name}' names neither a .py file nor a module.")
        return cls(Path(location).parent if "/" in location else None, source, class_name)


def build_model(config: ModelConfig, task: Task, width: int) -> ConceptModel:
    return configured_class(dict(config))(config, task, width)


def configured_class(model_keys: Mapping[str, Any]) -> type[ConceptModel]:
    """The class that a config's `model` section stands for."""
    return simplified_class(model_keys) or model_class(model_keys["name"])


def is_built_in(name: str) -> bool:
    return name in (*BUILT_IN, *BUILT_IN.values())


def model_class(name: str) -> type[ConceptModel]:
    """This imports no code of a user's."""
    if name in _admitted:
        return _admitted[name][1]
    parts = _Name.of(BUILT_IN.get(name, name))
    if not is_built_in(name):
        raise UserError(f"model.name '{name}' names code that you did not ask to run.")
    return getattr(import_module(parts.source), parts.class_name)


def plug_in_of(name: str) -> PlugIn | None:
    """The code that an admitted name stands for."""
    return _admitted[name][0] if name in _admitted else None


def admit_typed(name: str) -> str:
    """Imports `module:Class` or `path/to/file.py:Class` as it is now. Returns the name to go on with."""

    def admit_once() -> str:
        root, source, class_name = _Name.of(name)
        if source == MAIN:
            return admit(name, defined_in_main(class_name))
        if root is None and not source.endswith(".py"):
            found = (read_plug_in(source, place) for place in module_roots(source, in_working_folder=True))
            return admit(name, next(filter(None, found), PlugIn(source, Path(), {})))
        # Absolute, so that a trial in another working folder finds it.
        root = (root or Path()).expanduser().absolute()
        if (plug_in := read_plug_in(source, root)) is None:
            raise UserError(f"model.name '{name}' cannot be imported: there is no such file.")
        return admit(f"{root / source}:{class_name}", plug_in)

    return name if is_built_in(name) else _unless_held(name, admit_once)


def admit_stored(
    name: str,
    record: CodeRecord | None,
    folder: Path,
    roots: Sequence[Path] = (),
    *,
    may_be_edited: bool = False,
) -> str:
    """Imports what a file in `folder` names, if it is trusted. Returns the name to go on with.

    `record` is None for a config that belongs to no weights. `roots` may hold the code too.
    """

    def admit_once() -> str:
        root, source, class_name = _Name.of(name)
        places = [*roots, *([root] if root and root.is_absolute() else [])]
        if source == MAIN:  # that is running already
            plug_in = defined_in_main(class_name)
            admit(name, plug_in)
            if record and not record.fits(plug_in) and not (may_be_edited and code_is_trusted()):
                raise UserError(
                    f"{class_name} has changed since the model in {folder} was trained. Restore it."
                )
            return name
        expected = record or _as_it_is_now(source, [folder, *places])
        plug_in = find_trusted(source, expected, folder, places, may_be_edited=may_be_edited)
        # With its root, since another version of a module may be in use.
        return admit(f"{plug_in.root / source}:{class_name}", plug_in)

    folder = folder.absolute()
    return name if is_built_in(name) else _unless_held((name, folder, may_be_edited), admit_once)


def admit(name: str, plug_in: PlugIn) -> str:
    """Runs the code. The caller answers for where it came from."""
    try:
        found = getattr(plug_in.module(), name.rpartition(":")[2])
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        remedy = "" if plug_in.files else " Install its module, or name its file, as in my_models.py:MyModel."
        raise UserError(f"model.name '{name}' cannot be imported: {error}.{remedy}") from error
    if not (isinstance(found, type) and issubclass(found, ConceptModel)):
        raise UserError(f"model.name '{name}' is not a subclass of ConceptModel.")
    _admitted[name] = (plug_in, found)
    return name


@contextmanager
def holding_code() -> Iterator[None]:
    """Inside it each name is read once, so that an edit cannot give a search's trials different code."""
    token = _held.set({})
    try:
        yield
    finally:
        _held.reset(token)


def _unless_held(key: object, admit_once: Callable[[], str]) -> str:
    if (held := _held.get()) is None:
        return admit_once()
    if key not in held:
        name = admit_once()
        held[key] = held[name] = name
    return held[key]


def _as_it_is_now(source: str, roots: Sequence[Path]) -> CodeRecord:
    roots = [*roots, *(() if source.endswith(".py") else module_roots(source))]
    plug_in = next(filter(None, (read_plug_in(source, root) for root in roots)), None)
    return CodeRecord(plug_in.digests if plug_in else {})


def short_model_name(name: str) -> str:
    """Without the folder of a model's file, which may move."""
    return name.rpartition("/")[2]
