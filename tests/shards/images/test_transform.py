import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from conceptry.shards.images.settings import Augmentation
from conceptry.shards.images.transform import Box, augment, draw, moved_box, random_boxes

COUNT = 200


def augmented(dtype=torch.uint8, **settings):
    images = torch.randint(1, 256, (COUNT, 3, 10, 10), generator=torch.Generator().manual_seed(0)).to(dtype)
    result, draws = images.clone(), draw(0, 0, np.arange(COUNT))
    augment(result, Augmentation(**settings), draws)
    return images, result, draws


@pytest.mark.parametrize("size", [(375, 500), (100, 400), (10, 900), (1, 1)])
def test_random_crops_are_distributed_as_torchvisions(size):
    ours = np.array(random_boxes(np.tile(size, (600, 1)), 0.2, draw(0, 0, np.arange(600))))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        image = torch.empty(1, *size)
        theirs = np.array([v2.RandomResizedCrop.get_params(image, [0.2, 1], [3 / 4, 4 / 3]) for _ in ours])
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, :2] + ours[:, 2:] <= size).all()
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001


def test_about_half_are_mirrored():
    images, result, _ = augmented(flip=True)
    mirrored = (result == images.flip(3)).flatten(1).all(1)
    assert torch.equal(result[~mirrored], images[~mirrored])
    assert 75 < mirrored.sum() < 125


def test_the_two_flips_are_independent():
    images, result, _ = augmented(flip=True, vertical_flip=True)
    counts = [(result == images.flip(axes)).flatten(1).all(1).sum() for axes in ([], [2], [3], [2, 3])]
    assert sum(counts) == COUNT
    assert min(counts) > 30


def test_a_moved_crop_reaches_every_place():
    boxes = {moved_box(Box(1, 2, 8, 8), [10, 12], corner) for corner in draw(0, 0, np.arange(COUNT)).corner}
    assert boxes == {(top, left, 8, 8) for top in range(3) for left in range(5)}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_jitter_agrees_with_float64(dtype):
    images, result, draws = augmented(dtype, color_jitter=0.4)
    brightness, saturation = (0.6 + 0.8 * draws.colour).T[:, :, None, None, None]
    limits = (0, 255) if dtype == torch.uint8 else (-np.inf, np.inf)
    bright = (images.numpy() * brightness).clip(*limits)
    gray = np.einsum("bchw,c->bhw", bright, [0.299, 0.587, 0.114])[:, None]
    expected = (gray + saturation * (bright - gray)).clip(*limits)
    assert np.abs(result.numpy() - expected).max() < (0.501 if dtype == torch.uint8 else 1e-3)


def test_shifts_cover_their_range_and_fill_with_black():
    images, result, _ = augmented(shift=0.2)
    padded = np.pad(images, ((0, 0), (0, 0), (2, 2), (2, 2)))
    matches = np.array(
        [
            (padded[:, :, y : y + 10, x : x + 10] == result.numpy()).all((1, 2, 3))
            for y in range(5)
            for x in range(5)
        ]
    )
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()
