"""MkDocs' hooks that bring into the site whatever the manual links to outside docs/.

The pages link to files where they lie in the repository, so that they also work as plain files. In the site
those files lie under repository/, and a folder or a source file has a page that shows it.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS, OUTSIDE = ROOT / "docs", Path("repository")
TOP_PAGES = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")
LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml", ".yml": "yaml", ".cfg": "ini", ".txt": "text"}
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")  # a path, and so no URL
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def place_in_site(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS) / ("index.md" if path == DOCS else "")
    place = OUTSIDE / path.relative_to(ROOT)
    return Path(f"{place}.md") if path.is_dir() or path.suffix in LANGUAGES else place


def page_for(path):
    """The Markdown that shows a file or a folder, or None for a file that is only copied."""
    if path.suffix == ".md":
        return path.read_text()
    title = f"{NOT_SEARCHED}# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if not child.name.startswith((".", "__")))
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    if path.suffix in LANGUAGES:
        return f"{title}````{LANGUAGES[path.suffix]}\n{path.read_text()}\n````\n"
    return None


def relinked(text, path, waiting):
    """The page of `path`, with the site's links. What they lead to is added to `waiting`."""

    def replaced(link):
        target = Path(os.path.normpath(path.parent / link[0]))
        if not (target.exists() and target.is_relative_to(ROOT)):
            return link[0]  # MkDocs reports it
        waiting.append(target)
        return os.path.relpath(place_in_site(target), place_in_site(path).parent)

    return text if path.suffix in LANGUAGES else LINK.sub(replaced, text)


def on_files(files, config):
    waiting = [ROOT / name for name in TOP_PAGES]
    for file in files.documentation_pages():
        file.content_string = relinked(file.content_string, DOCS / file.src_uri, waiting)
    while waiting:
        path = waiting.pop()
        if path.is_relative_to(DOCS) or (place := str(place_in_site(path))) in files.src_uris:
            continue
        text = page_for(path)
        content = path.read_bytes() if text is None else relinked(text, path, waiting)
        files.append(File.generated(config, place, content=content))


def on_page_content(html, **_):
    """In a table, GitHub wants a bar escaped even inside code, where MkDocs would show the backslash."""
    return re.sub(r"<td>.*?</td>", lambda cell: cell[0].replace("\\|", "|"), html)
