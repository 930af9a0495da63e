import ctypes
import math

import pytest
import torch
from scipy import stats

from conceptry.trainer.kernels import normal_noise
from conceptry.trainer.kernels.philox import philox
from tests.trainer.kernels.emulator import host_library

# Counter, key and output of Philox4x32-10, from the known-answer file of Random123 (D. E. Shaw Research).
PUBLISHED = [
    ((0, 0, 0, 0), 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, 2**64 - 1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        0x299F31D0_A4093822,
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "expected"), PUBLISHED)
def test_philox_matches_its_published_vectors(counter, key, expected):
    assert philox(counter, key) == expected
    assert tuple(map(int, philox(tuple(torch.tensor(counter)), key))) == expected
    words = (ctypes.c_uint32 * 4)(*counter)
    host_library().philox_words(words, ctypes.c_uint64(key))
    assert tuple(words) == expected


def test_noise_follows_the_documented_layout():
    """Resumed runs depend on this layout, so it is spelled out again in plain integers."""
    key = philox((5, 1, 0, 0), 2**62 + 3)
    words = philox((2, 6, 9, 4), key[0] + (key[1] << 32))
    expected = []
    for first, second in (words[:2], words[2:]):
        radius = math.sqrt(-2 * math.log((first // 2**9 + 0.5) / 2**23))
        angle = 2 * math.pi * (second // 2**8) / 2**24
        expected += [radius * math.cos(angle), radius * math.sin(angle)]
    noise = normal_noise(2**62 + 3, 2**32 + 5, torch.tensor([4 * 2**32 + 9]), 12, stream=6)
    assert noise[0, 8:].tolist() == pytest.approx(expected, abs=3e-6)


def test_noise_is_standard_normal_with_independent_columns():
    noise = normal_noise(1, 2, torch.arange(40_000), 7)
    assert stats.kstest(noise.flatten().numpy(), "norm").pvalue > 1e-3
    for values in (noise, noise.square()):
        assert (values.T.corrcoef() - torch.eye(7)).abs().max() < 4.5 / 40_000**0.5


def test_every_part_of_the_address_gives_a_stream_of_its_own():
    ids = torch.arange(2000)
    addresses = [(0, 1, ids, 0), (1, 0, ids, 0), (2**32, 1, ids, 0), (0, 2**32 + 1, ids, 0), (0, 1, ids, 1)]
    addresses += [(0, 1, ids + 1, 0), (0, 1, ids + 2**32, 0)]
    draws = torch.stack(
        [normal_noise(seed, step, i, 5, stream).flatten() for seed, step, i, stream in addresses]
    )
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 4.5 / 10_000**0.5


@pytest.mark.parametrize(("seed", "step"), [(-1, 0), (0, -1), (2**64, 0)])
def test_a_seed_or_step_out_of_range_is_refused(seed, step):
    with pytest.raises(ValueError, match="seed and step"):
        normal_noise(seed, step, torch.arange(2), 4)
