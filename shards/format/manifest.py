"""`manifest.json`: what a folder of shards holds. It is written last, so its presence means whole."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from conceptry.shards.format.migrations import migrated_manifest
from conceptry.shards.format.source import Concept
from conceptry.shards.images.settings import Preprocessing
from conceptry.utils.errors import DamagedFile, UserError
from conceptry.utils.files import check_version
from conceptry.utils.frozen import Frozen

FORMAT_VERSION = 3
MANIFEST_NAME = "manifest.json"
SPLITS = ("train", "val", "test")
OWN_FEATURES = "own embeddings"


class StoredFile(Frozen):
    """A file of the folder, with its size in bytes and its digest."""

    name: str = Field(pattern=r"^\w[\w.-]*$")  # no path, so that a manifest cannot point outside its folder
    size: int = Field(ge=1)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class ShardInfo(StoredFile):
    """A tar file, and how many samples it holds."""

    count: int = Field(ge=1)


class SplitInfo(Frozen):
    """The files of one split."""

    count: int = Field(ge=1)
    shards: tuple[ShardInfo, ...]
    index: StoredFile

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if sum(shard.count for shard in self.shards) != self.count:
            raise ValueError("the shards' counts do not add up to the split's")
        return self


class FeatureInfo(Frozen):
    """What cached features were made from, and by which backbone."""

    width: int = Field(ge=1)
    mean: list[float]  # for each dimension, over the training split
    std: list[float]  # 0 where a dimension is constant
    extractor: dict[str, JsonValue]
    preprocessing: Preprocessing
    source_path: str
    source_fingerprint: str

    @property
    def own(self) -> bool:
        """The user's embeddings, with no images or backbone behind them."""
        return self.extractor.get("name") == OWN_FEATURES

    @property
    def origin(self) -> str:
        made = f"{self.extractor.get('name')} at {self.preprocessing.image_size} px"
        return f"{OWN_FEATURES} of width {self.width}" if self.own else made


class Agreement(Frozen):
    """Of a phrase with the user's own labels."""

    samples: int
    positives: int
    auroc: float | None
    accuracy: float | None  # of the calibrated answers; None if the labels are too few to calibrate


class Annotator(Frozen):
    """The model that scored phrases as concepts."""

    model: str
    phrases: dict[str, str]  # by concept
    dropped: dict[str, str]  # a phrase, and why
    agreement: dict[str, Agreement]  # by concept
    recipe: str  # a digest of all that was asked for


class Manifest(Frozen):
    """The data set's names, files and origin. Its `fingerprint` identifies its content."""

    format_version: int = FORMAT_VERSION
    source: str
    protocol: dict[str, JsonValue]
    concepts: tuple[Concept, ...]
    classes: tuple[str, ...]
    ordinal: bool = False  # the classes rise in order
    splits: dict[str, SplitInfo]
    skipped: int = 0  # bad samples left out on request
    identical_images: int = 0  # samples whose image equals an earlier one's, under another name
    identical_across_splits: int = 0  # those among them whose twin is in another split
    float_pixels: bool = False  # batches are float32 instead of uint8
    seed: int = 0
    max_side: int | None = None
    pixel_range: tuple[float, float] | None = None  # the values that became black and white
    columns: tuple[str, ...] = ()  # of text, stored with each sample
    fingerprint: str
    features: FeatureInfo | None = None
    annotator: Annotator | None = None

    def labelled_by(self, concepts: Iterable[Concept]) -> str | None:
        """The model that labelled any of these."""
        by = self.annotator
        return by.model if by and any(concept.name in by.phrases for concept in concepts) else None

    def files(self) -> list[StoredFile]:
        return [file for split in self.splits.values() for file in (split.index, *split.shards)]

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
        remedy = "Copy the folder again, or make it with `conceptry shard`."
        try:
            document = json.loads(data)
        except ValueError as error:
            raise UserError(f"{where} is not valid JSON ({error}). {remedy}") from None
        try:
            check_version(document, FORMAT_VERSION, where)
        except DamagedFile:
            raise UserError(f"{where} is not a manifest of conceptry's shards. {remedy}") from None
        try:
            return cls.model_validate(migrated_manifest(document))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"{where} is damaged at '{key}': {first['msg']}. {remedy}") from None


def fingerprint_of(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
