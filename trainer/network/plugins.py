"""A model of the user's own as bytes: its file and the neighbours that it imports.

Finding and reading them runs nothing. Importing them runs the very bytes that were read, and no `.pyc`.
"""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from conceptry.utils.errors import UserError
from conceptry.utils.process import patched

MAIN = "__main__"
_imported: dict[tuple[object, ...], ModuleType] = {}
_imported_by_user: dict[str, tuple[ModuleSpec | None, bytes]] = {}  # each one's file when first seen


@dataclass(frozen=True)
class PlugIn:
    """The code behind a `model.name`."""

    source: str  # `mine.py`, or a module's dotted name
    root: Path  # the folder from which it is imported
    files: dict[str, bytes]  # by their paths below `root`; none if it has no Python source

    @property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in sorted(self.files.items())}

    def module(self) -> ModuleType:
        if self.source == MAIN or not self.files:
            return import_module(self.source)
        key = (self.source, self.root, *self.digests.items())
        if key not in _imported:
            _imported[key] = _import(self)
        return _imported[key]


def read_plug_in(source: str, root: Path) -> PlugIn | None:
    """None if `root` does not hold `source`."""
    wanted = [source] if source.endswith(".py") else list(_files_of(source, root))
    if not wanted or not (root / wanted[-1]).is_file():
        return None
    if not source.endswith(".py") and _module_name(wanted[-1]) != source:
        return None
    files: dict[str, bytes] = {}
    while wanted:
        if (name := wanted.pop()) in files:
            continue
        files[name] = _read(root / name)
        for module in _imports(files[name], package=".".join(Path(name).parent.parts)):
            if (found := list(_files_of(module, root))) and _is_neighbour(module, source):
                wanted += found
    return PlugIn(source, root, files)


def read_files(source: str, root: Path, names: Iterable[str]) -> PlugIn:
    """Those of the named files that `root` has."""
    return PlugIn(source, root, {name: _read(root / name) for name in names if (root / name).is_file()})


def defined_in_main(class_name: str) -> PlugIn:
    """A class of the running script or notebook. Its methods stand for its file, which holds much else."""
    sources = []
    for base in getattr(getattr(sys.modules[MAIN], class_name, None), "__mro__", ()):
        for member in vars(base).values() if base.__module__ == MAIN else ():
            with suppress(OSError):  # typed at a prompt
                sources += [inspect.getsource(member)] if inspect.isfunction(member) else []
    return PlugIn(MAIN, Path(), {MAIN: "".join(sources).encode()})


def module_roots(module: str, *, in_working_folder: bool = False) -> list[Path]:
    """The folders from which Python would import it. No parent package is imported to find out."""
    chosen = {Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    skipped = set() if in_working_folder else {Path.cwd()} - chosen
    invalidate_caches()
    with patched(sys, path=[entry for entry in sys.path if Path(entry).resolve() not in skipped]):
        for finder in sys.meta_path:
            if spec := finder.find_spec(module.partition(".")[0], None):
                files = [spec.origin] if spec.origin and spec.has_location else []
                return [Path(place).absolute().parent for place in spec.submodule_search_locations or files]
    return []


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _files_of(module: str, root: Path) -> Iterator[str]:
    """The files below `root` that importing it runs, outermost first."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        stem = "/".join(parts[:depth])
        yield from [name for name in (f"{stem}/__init__.py", f"{stem}.py") if (root / name).is_file()][:1]


def _module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _imports(content: bytes, package: str) -> Iterator[str]:
    """The modules that it may import, inside functions too, but not those of its part as a script."""
    try:
        statements = ast.parse(content).body
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == f"__name__ == '{MAIN}'":
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in node.names)


def _is_neighbour(module: str, source: str) -> bool:
    """Libraries are not, even where they are installed in the same folder or hide a file of it."""
    package = module.partition(".")[0]
    if package == "conceptry" or package in sys.stdlib_module_names:
        return False
    if not source.endswith(".py") and package == source.partition(".")[0]:
        return True
    # By name, since an environment may take its libraries from another one.
    return not any(root.name in ("site-packages", "dist-packages") for root in module_roots(package))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: Path, content: bytes) -> None:
        super().__init__(name, str(path))
        self.content = content

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.content, self.path, "exec", dont_inherit=True)


class _Finder:
    def __init__(self, plug_in: PlugIn) -> None:
        self.plug_in = plug_in
        self.files = {_module_name(file): file for file in plug_in.files if file != plug_in.source}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return self.spec(name, self.files[name]) if name in self.files else None

    def spec(self, name: str, file: str) -> ModuleSpec:
        path = self.plug_in.root / file
        spec = spec_from_file_location(name, path, loader=_Loader(name, path, self.plug_in.files[file]))
        assert spec is not None
        return spec


def _import(plug_in: PlugIn) -> ModuleType:
    finder = _Finder(plug_in)
    namesakes = _make_room(finder)
    try:
        with patched(sys, path=[*sys.path, str(plug_in.root)], meta_path=[finder, *sys.meta_path]):
            if not plug_in.source.endswith(".py"):
                return import_module(plug_in.source)
            # Under a name of its own, since the file may be called `trainer.py`.
            name = f"conceptry_model_{hashlib.sha256(repr(plug_in).encode()).hexdigest()[:8]}"
            spec = finder.spec(name, plug_in.source)
            assert spec.loader is not None
            module = sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    finally:
        sys.modules.update(namesakes)


def _make_room(finder: _Finder) -> dict[str, ModuleType]:
    """Takes earlier versions out of `sys.modules`. Returns those from other folders, to be put back."""
    namesakes = {}
    for name in sorted(finder.files.keys() & sys.modules.keys()):
        module, file = sys.modules[name], finder.files[name]
        path, content = finder.plug_in.root / file, finder.plug_in.files[file]
        if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
            namesakes[name] = sys.modules.pop(name)
        elif isinstance(module.__loader__, _Loader):
            del sys.modules[name]
        else:  # the user's program has imported it, and may have set things in it
            spec, first_content = _imported_by_user.get(name, (None, content))
            if spec is module.__spec__ and first_content != content:
                raise UserError(f"{path} has changed since your program imported it. Restart Python.")
            _imported_by_user[name] = (module.__spec__, content)
    return namesakes
