"""The loader's crop and scaling as two matrix products, so that an exported program can hold them.

On bytes, torch scales the rows and then the columns, with weights in fixed point, and rounds after each.
This repeats that to the bit.
"""

import torch
from torch import Tensor, nn

from conceptry.shards.images.settings import Preprocessing


class Resize(nn.Module):
    """(B, H, W, 3) pixels of any size, as uint8 or as floats, to (B, 3, S, S) floats with 1 for white."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        # A tensor, because ONNX would keep a Python number in float32.
        self.fraction = nn.Buffer(torch.tensor(preprocessing.crop_fraction, dtype=torch.float64))

    def forward(self, images: Tensor) -> Tensor:
        exact, values = images.dtype == torch.uint8, images.permute(0, 3, 1, 2).double()
        rows, columns = (torch.arange(size).double() for size in images.shape[1:3])
        side = (rows[-1].minimum(columns[-1]).add(1) * self.fraction).round().clamp(min=1)
        for places in (columns, rows):
            weights = self._weights(places, side)
            values = _in_fixed_point(values, weights) if exact else values @ weights
            values = values.transpose(2, 3)
        return values.float() / (255 if exact else 1)

    def _weights(self, places: Tensor, side: Tensor) -> Tensor:
        """(length, S) for one axis."""
        size, length = self.preprocessing.image_size, places[-1] + 1
        targets, places = torch.arange(size).double(), places[:, None]
        kept = {"crop": side, "squash": length, "pad": length.clamp(max=size)}[self.preprocessing.resize]
        places = places - ((length - kept) / 2).floor()
        inside, scale = ((places >= 0) & (places < kept)).double(), kept / size
        if self.preprocessing.resize == "pad":
            return inside * (places == targets - ((size - kept) / 2).floor()).double()
        gaps = ((places - scale * (targets + 0.5) + 0.5) / scale.clamp(min=1)).abs()
        if self.preprocessing.interpolation == "bilinear":
            weights = (1 - gaps).clamp(min=0)
        else:
            near, far = (1.5 * gaps - 2.5) * gaps * gaps + 1, -0.5 * (((gaps - 5) * gaps + 8) * gaps - 4)
            weights = near.where(gaps < 1, far * (gaps < 2).double())
        return weights * inside / (weights * inside).sum(0)


def _in_fixed_point(values: Tensor, weights: Tensor) -> Tensor:
    """With as many bits after the point as leave the largest weight an int16."""
    units = torch.tensor([2.0**bits for bits in range(23)], dtype=torch.float64)
    unit = (units * (weights.max() * units + 0.5 < 2**15).double()).max()
    whole = (weights.abs() * unit + 0.5).floor() * weights.sign()
    return (values @ whole / unit + 0.5).floor().clamp(0, 255)
