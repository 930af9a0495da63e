"""A split's index: the labels, and where each sample lies, so that a reader seeks instead of scanning."""

import io
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.migrations import migrated_records

# A record is all the tar members of one sample, headers included. Its payload is the image or the features.
RECORD = np.dtype(
    [
        ("offset", "<i8"),  # in the shard
        ("size", "<i8"),
        ("crc32", "<u4"),
        ("payload_offset", "<i8"),  # in the record
        ("payload_size", "<i8"),
        ("height", "<i4"),  # upright; 0 for features
        ("width", "<i4"),
        ("plain_jpeg", "?"),  # gray or RGB and stored upright, so any JPEG decoder will do
        ("digest", "<u8"),  # of the image's pixels; 0 if there is none
    ]
)


class Names(Sequence[str]):
    """Strings packed in one buffer: a list would cost 60 bytes more for each, in every forked worker."""

    def __init__(self, text: bytes, ends: NDArray[np.int64]) -> None:
        self.text = text
        self.ends = ends

    @classmethod
    def pack(cls, names: Iterable[str]) -> Self:
        encoded = [name_bytes(name) for name in names]
        return cls(b"".join(encoded), np.cumsum([len(name) for name in encoded], dtype=np.int64))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, at: Any) -> Any:
        chosen = range(len(self))[at]
        if isinstance(chosen, range):
            return [self[position] for position in chosen]
        start = self.ends[chosen - 1] if chosen else 0
        return self.text[start : self.ends[chosen]].decode(errors="surrogatepass")


def name_bytes(name: str) -> bytes:
    return name.encode(errors="surrogatepass")  # a file's name need not be valid UTF-8


@dataclass(frozen=True)
class Index:
    """One row for each sample of a split, in the order of its shards."""

    records: NDArray[np.void]  # (N,) RECORD
    labels: NDArray[np.int64]  # (N,), -1 where unlabelled
    concepts: NDArray[np.float32]  # (N, K), NaN where unknown
    names: Names
    columns: Sequence[Names] = ()  # in the order of the manifest's

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        texts: dict[str, Any] = {}
        columns = {f"column{at}": column for at, column in enumerate(self.columns)}
        for key, names in {"name": self.names, **columns}.items():
            texts |= {f"{key}_text": np.frombuffer(names.text, np.uint8), f"{key}_ends": names.ends}
        arrays = {"records": self.records, "labels": self.labels, "concepts": self.concepts} | texts
        # An npz, but at the fastest level: numpy's takes ten times as long on continuous concepts.
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            keys = [key.removesuffix("_text") for key in arrays if key.endswith("_text")]
            names, *columns = (Names(arrays[f"{key}_text"].tobytes(), arrays[f"{key}_ends"]) for key in keys)
            records = migrated_records(arrays["records"], RECORD)
            return cls(records, arrays["labels"], arrays["concepts"], names, columns)
