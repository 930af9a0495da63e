"""One pass of a split through a network's encoder. Every measure then repeats only `predict`."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.shards.reader import ShardSet
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding
from conceptry.trainer.runs.alignment import Alignment
from conceptry.trainer.runs.data import require_same_inputs
from conceptry.utils.errors import UserError

IN_MEMORY_BYTES = 64 << 20  # a larger array lives in a temporary file
CHUNK_ROWS = 1024
Encoder = Callable[[Tensor], Encoding]  # in place of the network's own


@dataclass(frozen=True)
class EncodedSplit:
    """A split's encodings beside its annotations.

    They are on the CPU, in the split's order, with the model's concept columns and class numbers.
    """

    concept_logits: Tensor  # (N, K)
    side: Tensor  # (N, S)
    concepts: Tensor  # (N, K) true values in the data's units
    known: Tensor  # (N, K) bool
    label: Tensor  # (N,)
    group: Tensor | None = None  # (N,) equal for the samples of one person, if the data says

    def __len__(self) -> int:
        return len(self.label)

    @property
    def annotations(self) -> Annotations:
        return Annotations(self.concepts, self.known, self.label, self.group)

    def chunks(self) -> Iterator[slice]:
        return (slice(start, start + CHUNK_ROWS) for start in range(0, len(self), CHUNK_ROWS))

    def encoding(
        self, concept_rows: slice | Tensor, side_rows: slice | Tensor, device: torch.device
    ) -> Encoding:
        return Encoding(self.concept_logits[concept_rows].to(device), self.side[side_rows].to(device))

    def take(self, rows: Tensor) -> "EncodedSplit":
        return EncodedSplit(**{name: part[rows] for name, part in vars(self).items() if part is not None})


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients; the module is left as it was found."""
    was_training = module.training
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def encode_split(
    network: Network,
    shards: ShardSet,
    name: str,
    loader_options: LoaderOptions,
    ranks: Ranks,
    encode: Encoder | None = None,
) -> EncodedSplit | None:
    """Every rank encodes its share. Rank 0 gets the whole, and the others None."""
    require_same_inputs(network.config, shards.manifest, str(shards.location))
    with closing(evaluation_batches(shards.split(name), loader_options)) as batches:
        encoded = encode_batches(network, shards, len(shards.split(name)), batches, ranks, encode)
    if encoded is None or (group := shards.split(name).group_numbers()) is None:
        return encoded
    return replace(encoded, group=torch.from_numpy(group))


def encode_batches(
    network: Network,
    shards: ShardSet,
    count: int,
    batches: Iterable[Batch],
    ranks: Ranks,
    encode: Encoder | None = None,
) -> EncodedSplit | None:
    """`batches` are this rank's share of `count` samples, in order."""
    align = Alignment.between(shards, network.config.task)

    def own_parts() -> Iterator[list[Tensor]]:
        for batch in map(align, batches):
            encoding = (encode or network.encode)(batch.inputs.to(network.device, non_blocking=True))
            yield [tensor.cpu() for tensor in (*encoding, batch.concepts, batch.known, batch.label)]

    columns: list[Tensor] = []
    filled = 0
    with evaluating(network):
        for part in ranks.collect(own_parts()):
            columns = columns or [allocate((count, *tensor.shape[1:]), tensor.dtype) for tensor in part]
            for column, tensor in zip(columns, part, strict=True):
                column[filled : filled + len(tensor)] = tensor
            filled += len(part[0])
    if not ranks.is_main:
        return None
    assert filled == count
    return EncodedSplit(*columns)


def allocate(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """An empty tensor, which lies in a temporary file if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size <= IN_MEMORY_BYTES:
        return torch.empty(shape, dtype=dtype)
    with tempfile.TemporaryFile() as file:
        try:
            # A mapped file that meets a full disk would end the process with SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise UserError(
                f"Evaluation needs {size / 1e6:,.0f} MB in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        return torch.from_numpy(np.memmap(file, torch.empty(0, dtype=dtype).numpy().dtype, "w+", shape=shape))
