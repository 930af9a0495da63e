"""Which code a stored run may make this process import: only what this user has trained with.

Training leaves a copy of a model's own code in the user's data folder, under a digest of it. Nothing that
arrives with a run can add to that folder.
"""

import hashlib
import json
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.machinery import all_suffixes
from pathlib import Path

from conceptry.trainer.network.plugins import MAIN, PlugIn, module_roots, read_files, read_plug_in
from conceptry.utils.errors import UserError
from conceptry.utils.files import write_file

log = logging.getLogger(__name__)
FLAG = "--trust-code (in Python, trust_code=True)"
_trusting = ContextVar("trusting_code", default=False)


@contextmanager
def trusting_code(enabled: bool) -> Iterator[None]:
    """`--trust-code`: inside it, a stored run's model is imported though this user did not train with it."""
    token = _trusting.set(enabled)
    try:
        yield
    finally:
        _trusting.reset(token)


def code_is_trusted() -> bool:
    return _trusting.get()


@dataclass(frozen=True)
class CodeRecord:
    """What a run says of the code that trained it, which may be nothing."""

    digests: Mapping[str, str] = field(default_factory=dict)  # as `PlugIn.digests`
    class_digest: str | None = None  # in place of those, that of the file that defines the class

    def fits(self, plug_in: PlugIn) -> bool:
        if self.digests:
            return plug_in.digests == self.digests
        return plug_in.source == MAIN or self.class_digest in (None, *plug_in.digests.values())

    def changed_files(self, plug_in: PlugIn) -> str:
        changed = [name for name, digest in self.digests.items() if plug_in.digests.get(name) != digest]
        return ", ".join(str(plug_in.root / name) for name in changed or [plug_in.source])


def remember(plug_in: PlugIn) -> None:
    """Each file is renamed into place and named for its content, so any number of ranks may do this."""
    if plug_in.source == MAIN or not plug_in.files:
        return
    entry, root = _entry(plug_in.source, plug_in.digests), os.fsencode(plug_in.root)
    files = {entry / "code" / name: content for name, content in plug_in.files.items()}
    files[entry / "roots" / hashlib.sha256(root).hexdigest()] = root
    try:
        for path, content in files.items():
            if not (path.exists() and path.read_bytes() == content):
                write_file(path, content)
    except (UserError, OSError) as error:
        log.warning(
            "That you trained with %s cannot be recorded (%s), so the run will open only with --trust-code. "
            "Set XDG_DATA_HOME to a writable folder.",
            *(plug_in.source, error.__cause__ or error),
        )


def kept_copy(source: str, record: CodeRecord) -> Path | None:
    """The folder with the code as it was, if this user trained with it."""
    return _entry(source, record.digests) / "code" if _trained_roots(source, record) else None


def find_trusted(
    source: str, record: CodeRecord, folder: Path, other_roots: Sequence[Path], *, may_be_edited: bool
) -> PlugIn:
    """The code of the run or export in `folder`, if it may be imported. `other_roots` come from that run.

    `may_be_edited` lets `--trust-code` take code that has changed, for work that stores no figure of the run.
    """
    users_roots = _trained_roots(source, record)
    if not users_roots and not code_is_trusted():
        raise UserError(
            f"The model in {folder} is defined by code of its own, {source}, and there is no record that you "
            f"trained with that very code. Opening it would run the code. If you trust it, pass {FLAG}."
        )
    if not source.endswith(".py"):
        users_roots += module_roots(source)
    roots = list(dict.fromkeys([*users_roots, folder, *other_roots]))
    present = [found for root in roots if (found := read_plug_in(source, root))]
    for found in present:
        plug_in = read_files(source, found.root, record.digests) if record.digests else found
        if record.fits(plug_in):
            if plug_in.root not in users_roots and not code_is_trusted():
                _refuse_other_code(plug_in)
            return plug_in
    if present and may_be_edited and code_is_trusted():
        log.warning("Running %s, which has changed since training.", record.changed_files(present[0]))
        return present[0]
    if copy := kept_copy(source, record):
        remedy = f"Give it the code that it was trained with: cp -R {shlex.join([f'{copy}/.', str(folder)])}"
    else:
        remedy = f"Put {source}, as it was trained, into that folder, with any neighbours that it imports."
    if not present:
        raise UserError(f"The model in {folder} needs {source}, which is no longer where it was. {remedy}")
    raise UserError(
        f"{record.changed_files(present[0])} has changed since the model in {folder} was trained. {remedy}"
        + f"\nOr run the edited code on its weights, with {FLAG}." * may_be_edited
    )


def _refuse_other_code(plug_in: PlugIn) -> None:
    """Trusted code may import more than it names, and would find whatever came with the run."""
    for parent, _, names in os.walk(plug_in.root):
        for path in (Path(parent, name) for name in names if name.endswith(tuple(all_suffixes()))):
            if path.relative_to(plug_in.root).as_posix() not in plug_in.files:
                raise UserError(
                    f"{path} lies beside {plug_in.source}, which could import it, and you did not train with "
                    f"it. Move it away or, if you trust it, pass {FLAG}."
                )


def _entry(source: str, digests: Mapping[str, str]) -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    if not data.is_absolute():  # a relative one would lie in the working folder
        data = Path("~/.local/share").expanduser()
    key = hashlib.sha256(json.dumps([source, digests], sort_keys=True).encode()).hexdigest()
    return data / "conceptry" / "trusted" / key


def _trained_roots(source: str, record: CodeRecord) -> list[Path]:
    """The folders in which this code lay when the user trained with it."""
    notes = sorted(_entry(source, record.digests).glob("roots/[!.]*"))
    return [Path(os.fsdecode(note.read_bytes())) for note in notes]
