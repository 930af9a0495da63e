"""Knows the images of shards of format 1, which store no digests of their pixels."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from conceptry.shards.format.tars import Payload
from conceptry.shards.images.encoding import stored_digest
from conceptry.shards.reader import Split


class UndigestedImages:
    """The samples that have no digest. Their images are decoded once, when the first copy is sought."""

    def __init__(self, stored: Split) -> None:
        self._stored = stored
        self._ids = np.flatnonzero(stored.records["digest"] == 0)
        self.comparable = not (len(self._ids) and stored.manifest.features)  # features show no pixels

    def copies_of(self, payload: Payload) -> list[int]:
        """Compares what would be stored with what is, since both may have been shrunk."""
        return self._by_digest.get(stored_digest(payload.data), []) if len(self._ids) else []

    @cached_property
    def _by_digest(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for at in self._ids.tolist():
            (data,) = self._stored.payloads(np.array([at]))
            found[stored_digest(data)].append(at)
        return found
