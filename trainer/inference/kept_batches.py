"""The finished batches of a table of predictions, kept on disk so that a stopped job can go on."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from conceptry.shards.writing.folder import output_folder
from conceptry.trainer.backbones.backbone import precision_on
from conceptry.trainer.distributed.devices import versions
from conceptry.trainer.inference.inputs import Named, Unreadable
from conceptry.trainer.inference.interventions import Interventions
from conceptry.trainer.network.network import Network
from conceptry.trainer.network.registry import plug_in_of
from conceptry.trainer.runs.extractor import weights_digest
from conceptry.utils.errors import UserError
from conceptry.utils.files import unwritten
from conceptry.utils.outputs import digest_of

_BATCH_FILE = re.compile(r"[0-9a-f]{64}\.json")


class Rows(NamedTuple):
    """A batch's lines of the table, and those of its images that got no answer."""

    text: str
    faults: list[Unreadable]


class KeptBatches:
    """A hidden folder beside the table, with a file for each batch.

    A file is named by a digest of all that its rows depend on: the model, the images and the concepts that
    are set. Whatever changes one of those asks for another name, so stale rows are never found.
    """

    def __init__(self, table: Path, network: Network, interventions: Interventions) -> None:
        self.folder, self._interventions = table.with_name(f".{table.name}.batches"), interventions
        plug_in, backbone = plug_in_of(network.config.model.name), network.backbone
        model = [
            network.config.model_dump_json(),
            weights_digest(network),
            plug_in and plug_in.digests,
            backbone and precision_on(network.device, backbone.precision),
            versions(),
        ]
        self._model = digest_of(json.dumps(model).encode())

    def key(self, batch: Sequence[Named]) -> str:
        shared, by_image = self._interventions.shared, self._interventions.by_image
        images = [(name, _state(image), sorted(by_image.get(name, shared).items())) for name, image in batch]
        return digest_of(json.dumps([self._model, images]).encode())

    def get(self, key: str) -> Rows | None:
        """None also for a file that a kill or a crash cut short, which is no whole JSON."""
        try:
            text, faults = json.loads((self.folder / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None
        return Rows(text, [Unreadable(*fault) for fault in faults])

    def require(self, key: str) -> Rows:
        if (rows := self.get(key)) is None:
            raise UserError(f"Rank 0 cannot read another rank's rows. All ranks must see {self.folder}.")
        return rows

    def put(self, key: str, rows: Rows) -> None:
        path = self.folder / f"{key}.json"
        try:
            path.write_text(json.dumps([rows.text, [(fault.image, fault.error) for fault in rows.faults]]))
        except OSError as error:
            raise unwritten(path, error) from error

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other jobs out. The folder goes once the work within has succeeded, or if it is empty."""
        with output_folder(self.folder):
            yield
            for path in self.folder.iterdir():
                if _BATCH_FILE.fullmatch(path.name):
                    path.unlink()
        with suppress(OSError):
            self.folder.rmdir()


def _state(image: object) -> object:
    """Copying can keep a file's size and time of modification, but not the time of its last change."""
    if isinstance(image, Unreadable):
        return image.error
    try:
        status = Path(str(image)).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
