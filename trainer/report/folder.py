"""A report's folder, and which of its files conceptry wrote."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from conceptry.trainer.migrations.report import is_unsealed_report
from conceptry.utils.outputs import Outputs, digest_of, is_unchanged

PAGE_NAME, EXAMPLES_NAME = "report.html", "examples.html"
# What nearly every report has. The other names are known only after the audits.
_CERTAIN = [f"tables/{table}.{suffix}" for table in ("audit", "cost") for suffix in ("csv", "tex", "md")]
_DOWNLOAD = re.compile(rb'<a download="([\w-]+\.(\w+))" href="data:[^,"]*,([^"]*)"')


class ReportFolder:
    """Making it refuses, before any work, a folder whose files the report may not replace."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self._earlier = _vouched(path)
        names = [PAGE_NAME, EXAMPLES_NAME, *_CERTAIN]
        self._outputs = Outputs(path, names, overwrite=overwrite, vouched=self._earlier)

    def write(self, files: Mapping[str, bytes]) -> None:
        """The files of an earlier report that this one lacks are removed, unless they have been changed."""
        self._outputs.check(files)
        with self._outputs.writing(obsolete=filter(self._outputs.is_ours, self._earlier)):
            for name, content in files.items():
                self._outputs.write(name, content)


def _vouched(folder: Path) -> dict[str, str]:
    """A page has a seal, and the report's holds a copy of each table and figure."""
    digests = {}
    for name in (PAGE_NAME, EXAMPLES_NAME):
        with suppress(OSError, ValueError):
            page = (folder / name).read_bytes()
            unchanged = is_unchanged(page)
            if unchanged or (unchanged is None and is_unsealed_report(page)):
                digests[name] = digest_of(page)
            for file, suffix, copy in _DOWNLOAD.findall(page):
                kind = "figures" if suffix == b"pdf" else "tables"
                digests[f"{kind}/{file.decode()}"] = digest_of(base64.b64decode(copy))
    return digests
