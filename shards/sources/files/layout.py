"""Finds a download's files, however a mirror has wrapped them, and accounts for all that a folder holds."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from conceptry.shards.format.manifest import MANIFEST_NAME
from conceptry.shards.images import pixels
from conceptry.utils.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".dcm", ".dicom"),
)
_LITTER = re.compile(
    r"\._.*|~\$.*|\.(ds_store|git|svn|hg|dvc|venv|cache|thumbnails|ipynb_checkpoints|appledouble|fseventsd)"
    r"|\.(git(keep|ignore|attributes)|keep|directory|localized|nomedia|picasa\.ini|snapshots?)"
    r"|\.(trash|spotlight-|nfs|conceptry-).*|__macosx|__pycache__|@eadir|\$recycle\.bin|lost\+found"
    r"|(eh)?thumbs\.db|desktop\.ini|dicomdir|icon\r|.*:zone\.identifier",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"readme|licen[cs]e|copying|notice|citation|(md5|sha\d+)sums"
    r"|.*\.(txt|md|rst|csv|tsv|xlsx?|jsonl?|xml|ya?ml|toml|ini|log|html?|url|py|sh|ipynb|xmp|aae|md5|sha\d+)",
    re.IGNORECASE,
)
_DEPTH = 4
_CROWD = 40  # a folder with more subfolders than this holds images by class or patient, not annotations


class Listing(NamedTuple):
    """All that lies under a folder, but for litter and notes."""

    images: list[Path]
    refused: dict[Path, str]  # with the reason

    @property
    def problems(self) -> list[str]:
        return [f"{path} {reason}" for path, reason in self.refused.items()]


def is_litter(name: str) -> bool:
    """Whether an operating system or a tool is known to leave such a file or folder behind."""
    return bool(_LITTER.fullmatch(name))


def is_note(name: str) -> bool:
    """Whether it is named as text about images is, such as a README or a list of boxes."""
    return bool(_NOTE.fullmatch(name))


def is_image(path: Path) -> bool:
    """By its name, which is quick, or else by its header."""
    if path.name.lower().endswith((*IMAGE_SUFFIXES, ".npy", ".npz")):
        return True
    try:
        with path.open("rb") as file:
            return pixels.has_image_header(file)
    except OSError:
        return False


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Those that are neither hidden nor litter, by name."""
    try:
        return [entry for entry in _scan(folder) if not entry.name.startswith(".")]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check the path.") from None


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return sorted((entry for entry in listing if not is_litter(entry.name)), key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """Those that can be read. Shards that were written there are no part of the data."""
    found = (Path(entry) for entry in entries(folder) if os.path.isdir(entry))  # noqa: PTH112
    return [path for path in found if os.access(path, os.R_OK | os.X_OK) and not _holds_shards(path)]


def _holds_shards(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST_NAME) and any(folder.glob("*-index.npz"))  # noqa: PTH113


def files_under(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    for entry in entries(folder):
        if entry.is_dir():
            yield from files_under(folder / entry.name, suffixes)
        elif entry.name.lower().endswith(suffixes):
            yield folder / entry.name


def list_images(folder: Path, besides: Collection[Path] = ()) -> Listing:
    """Follows links, and leaves out the folders `besides`."""
    listing = Listing([], {})

    def visit(place: Path, above: tuple[Path, ...], hidden: bool) -> None:
        real = place.resolve()
        if any(outer.is_relative_to(real) for outer in above):
            listing.refused[place] = "is a link to a folder above it"
            return
        try:
            found = _scan(place)
        except OSError as error:
            listing.refused[place] = f"cannot be listed ({error.strerror})"
            return
        for entry in found:
            path, unseen = place / entry.name, hidden or entry.name.startswith(".")
            if entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (Path's may raise)
                listing.refused[path] = "is a link to nothing"
            elif entry.is_dir():
                if path not in besides and not _holds_shards(path):
                    visit(path, (*above, real), unseen)
            elif not (entry.is_file() and is_image(path)):
                if not (unseen or is_note(entry.name)):
                    listing.refused[path] = "cannot be read as an image"
            elif unseen:
                listing.refused[path] = "is a hidden image; to use it, remove the leading dot from its path"
            else:
                listing.images.append(path)

    visit(folder, (), hidden=False)
    return listing


def find(root: Path, *names: str) -> Path | None:
    """The shallowest file or folder under `root` with one of these names; an earlier name wins a tie."""
    wanted = [name.casefold() for name in names]
    level = [root]
    for _ in range(_DEPTH):
        listings = [entries(folder) for folder in level if folder == root or os.access(folder, os.R_OK)]
        for name in wanted:
            found = [
                Path(entry) for listing in listings for entry in listing if entry.name.casefold() == name
            ]
            if len(found) > 1:
                raise UserError(f"Found both {found[0]} and {found[1]}. Give the folder of the one you mean.")
            if found:
                return found[0]
        children = [[Path(entry) for entry in listing if entry.is_dir()] for listing in listings]
        level = [folder for folders in children if len(folders) <= _CROWD for folder in folders]
    return None


def require(root: Path, *names: str, of: str) -> Path:
    if found := find(root, *names):
        return found
    raise UserError(
        f"Found no {' or '.join(names)} under {root}. Give the folder or archive that holds {of}."
    )
