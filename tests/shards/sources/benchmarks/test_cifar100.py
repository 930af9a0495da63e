import pickle

import numpy as np
import pytest

from conceptry.shards.sources.benchmarks.cifar100 import CLASSES, read_cifar100
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import labelled, picture, put

PUBLISHED_COARSE = """
4 1 14 8 0 6 7 7 18 3 3 14 9 18 7 11 3 9 7 11 6 11 5 10 7 6 13 15 3 15 0 11 1 10 12 14 16 9 11 5 5 19 8 8
15 13 14 17 18 10 16 4 17 4 2 0 17 4 18 17 10 3 2 12 12 16 12 1 9 19 2 10 0 1 16 12 9 13 15 13 16 19 2 4
6 19 5 5 8 19 18 1 2 15 6 0 17 8 14 13
"""
FINE = {"train": [0, 99] * 10, "test": [99, 0]}
FIRST = {"train": 0, "test": 20}  # so that no test image is a training image
COARSE = {0: 4, 99: 13}


def planes(row):
    return bytes((row + 80 * c + 3 * y + x) % 256 for c in range(3) for y in range(32) for x in range(32))


def binary_form(folder):
    for split, labels in FINE.items():
        put(
            folder / f"{split}.bin",
            b"".join(bytes([COARSE[f], f]) + planes(at) for at, f in enumerate(labels, FIRST[split])),
        )
    return folder


def test_the_binary_form(tmp_path):
    put(binary_form(tmp_path / "cifar-100-binary") / "fine_label_names.txt", [*CLASSES[:-1], "grub", ""])
    source = read_cifar100(tmp_path)
    sample = source.samples[1]
    assert source.classes[sample.label] == "grub"
    assert sample.concepts.tolist() == [at == 13 for at in range(20)]
    assert sample.image[2, 5].tolist() == [12, 92, 172]
    assert sorted(s.label for s in source.samples if s.split == "val") == [0, 99]
    assert [s.split for s in source.samples[20:]] == ["test", "test"]
    assert len({concept.group for concept in source.concepts}) == 1


@pytest.mark.parametrize(("folder", "key", "protocol"), [("cifar-100-python", str.encode, 2), ("", str, 5)])
def test_the_python_form_equals_the_binary_form(tmp_path, folder, key, protocol):
    for split, labels in FINE.items():
        data = np.array([list(planes(FIRST[split] + at)) for at in range(len(labels))], np.uint8)
        batch = {"data": data, "fine_labels": labels, "coarse_labels": [COARSE[f] for f in labels]}
        put(tmp_path / "p" / folder / split, pickle.dumps({key(k): v for k, v in batch.items()}, protocol))
    put(tmp_path / "p" / folder / "meta", pickle.dumps({key("fine_label_names"): list(map(key, CLASSES))}))
    python, binary = read_cifar100(tmp_path / "p"), read_cifar100(binary_form(tmp_path / "b"))
    assert labelled(python) == labelled(binary)
    assert np.array_equal([s.image for s in python.samples], [s.image for s in binary.samples])


def test_image_folders_get_the_published_superclasses(tmp_path):
    for name in CLASSES:
        put(tmp_path / f"train/{name}/{name}_s_1.png", picture(0, "PNG"))
    put(tmp_path / "test/apple/apple_s_2.png", picture(1, "PNG"))
    source = read_cifar100(tmp_path, val_fraction=0)
    assert [str(s.concepts.argmax()) for s in source.samples[:100]] == PUBLISHED_COARSE.split()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train.bin", bytes(3073 * 2), "3,074-byte records"),
        ("test.bin", bytes([50, 3]) + bytes(3072), "record 1: .* superclass 50"),
        ("fine_label_names.txt", ["apple"], "has 1 fine_label_names"),
    ],
    ids=["cifar10", "labels", "names"],
)
def test_other_data_is_refused(tmp_path, file, content, message):
    put(binary_form(tmp_path) / file, content)
    with pytest.raises(UserError, match=message):
        read_cifar100(tmp_path)


def test_a_pickle_of_something_else_is_refused(tmp_path):
    for split in FINE:
        put(tmp_path / split, pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [1]}))
    with pytest.raises(UserError, match="coarse_labels"):
        read_cifar100(tmp_path)
