"""Makes a source of shards that exist, whose images or features are then copied as they are."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conceptry.shards.format.manifest import Manifest
from conceptry.shards.format.source import Source
from conceptry.shards.format.tars import Payload
from conceptry.shards.images import pixels
from conceptry.shards.reader import Split
from conceptry.shards.writing.encoded import EncodedSource


def derived(manifest: Manifest, source: Source, **changes: Any) -> EncodedSource:
    """`source` has the payloads of `manifest`'s shards."""
    protocol = manifest.protocol | {"relabelled_from": manifest.fingerprint}
    kept = {key: getattr(manifest, key) for key in ("max_side", "pixel_range", "float_pixels", "annotator")}
    source = replace(source, protocol=protocol, ordinal=source.ordinal or manifest.ordinal)
    return EncodedSource(**vars(source), features=manifest.features, inherited=kept | changes)


@dataclass(frozen=True, slots=True)
class StoredImage:
    """Stands for an image in a `Sample`. It gives the payload that a split holds."""

    split: Split
    at: int

    def __call__(self) -> Any:
        (data,) = self.split.payloads(np.array([self.at]))
        described = self.split.records[["height", "width", "plain_jpeg", "digest"]][self.at].tolist()
        return Payload(pixels.extension_of(data), data, *described)

    @property
    def stamp(self) -> str:
        shard = self.split.shards[self.split.shard_numbers[self.at]]
        return f"{shard.sha256} {self.split.records['offset'][self.at]}"
