"""Makes a source of shards that exist, whose images or features are then copied as they are."""

from dataclasses import replace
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


def stored_payload(split: Split, at: int) -> Payload:
    (data,) = split.payloads(np.array([at]))
    height, width, plain, digest = split.records[["height", "width", "plain_jpeg", "digest"]][at].tolist()
    return Payload(pixels.extension_of(data), data, height, width, plain, digest)
