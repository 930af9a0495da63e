import io
import zlib
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image

from conceptry.shards.sources.benchmarks.cifar100 import read_cifar100
from conceptry.shards.sources.feature_table import read_own_features
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing import split_writer
from conceptry.utils.errors import UserError
from tests.shards.data import encoded, noise, smooth, write
from tests.shards.sources.trees import picture, put


def table_of(root, images, **columns):
    columns = {"label": lambda n: n // 2 % 2, "a": lambda n: n % 2} | columns
    for n, image in enumerate(images):
        put(root / f"{n}.img", image)
    rows = (",".join([f"{n}.img", *(str(cell(n)) for cell in columns.values())]) for n in range(len(images)))
    return put(root / "t.csv", [",".join(["image", *columns]), *rows])


def splits_by(shards, key):
    """The splits of the samples that share a key, which is a function of their number."""
    found = defaultdict(set)
    for split in shards.splits:
        for name in shards.split(split).names:
            found[key(int(name.removesuffix(".img").removeprefix("row-")))].add(split)
    return found


def is_whole(shards, key):
    return all(len(splits) == 1 for splits in splits_by(shards, key).values())


def test_images_that_were_saved_twice_stay_in_one_drawn_split(tmp_path, monkeypatch):
    monkeypatch.setattr(split_writer, "SHARD_SAMPLES", 16)
    images, labels = (
        [picture(n // 2, "PNG") for n in range(200)],
        np.random.default_rng(0).integers(0, 2, 100),
    )
    source = read_own_images(table_of(tmp_path, images, label=lambda n: labels[n // 2]), TableOptions())
    shards = write(source, tmp_path / "out")
    shards.verify()
    assert is_whole(shards, lambda n: n // 2)
    assert (shards.manifest.identical_images, shards.manifest.identical_across_splits) == (100, 0)
    for name, size in (("train", 140), ("val", 20), ("test", 40)):
        split = shards.split(name)
        numbers = [int(name.removesuffix(".img")) for name in split.names]
        assert abs(len(split) - size) <= 2
        assert abs(split.labels.mean() - labels.mean()) < 0.15
        assert split.payloads(np.arange(len(split))) == [images[n] for n in numbers]
        assert split.labels.tolist() == [labels[n // 2] for n in numbers]
    assert len(list((tmp_path / "out").iterdir())) == 1 + len(shards.manifest.files())


@pytest.mark.parametrize(("original", "mode", "copy"), [("JPEG", "RGB", "PNG"), ("PNG", "L", "BMP")])
def test_a_copy_in_another_format_is_identical_too(tmp_path, original, mode, copy):
    images = []
    for n in range(20):
        images.append(encoded(smooth(n, 64, 80).convert(mode), original))
        images.append(encoded(Image.open(io.BytesIO(images[-1])).convert("RGB"), copy))
    shards = write(read_own_images(table_of(tmp_path, images), TableOptions()), tmp_path / "out", max_side=40)
    assert is_whole(shards, lambda n: n // 2)
    assert len(set(shards.everything().records["digest"].tolist())) == 20


def test_identical_images_join_their_groups(tmp_path):
    # Of every three groups, the first shares an image with the second, and that one with the third.
    images = [picture(n // 6 * 4 + (n % 6 + 1) // 2, "PNG") for n in range(90)]
    source = read_own_images(table_of(tmp_path, images, group=lambda n: n // 2), TableOptions())
    shards = write(source, tmp_path / "out")
    assert (is_whole(shards, lambda n: n // 6), len(shards.splits)) == (True, 3)


def test_other_samples_keep_the_split_that_was_drawn_for_them(tmp_path):
    images = [picture(max(n, 9), "PNG") for n in range(60)]
    source = read_own_images(table_of(tmp_path, images), TableOptions())
    found = splits_by(write(source, tmp_path / "out"), lambda n: f"{n}.img")
    moved = {sample.name for sample in source.samples if {sample.split} != found[sample.name]}
    assert set() < moved <= {f"{n}.img" for n in range(10)}


def test_given_splits_stay_and_only_drawn_ones_are_mended(tmp_path):
    images = [picture(n % 20, "PNG") for n in range(60)]
    table = table_of(tmp_path, images, split=lambda n: "train" if n < 40 else "test")
    before = write(read_own_images(table, TableOptions(val_fraction=0)), tmp_path / "before")
    table = put(tmp_path / "b.csv", ["image,a", "0.img,1"])
    after = write(read_relabelled(before, [table], TableOptions(val_fraction=0.3)), tmp_path / "after")
    assert is_whole(after, lambda n: (n % 20, n < 40))
    assert (len(after.split("test")), len(after.split("val"))) == (20, 12)


def test_identical_embeddings_stay_together(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(20, 4)).repeat(2, 0))
    table = put(tmp_path / "t.csv", ["label,a", *(f"{n // 2 % 2},{n % 2}" for n in range(40))])
    shards = write(read_own_features([table], [tmp_path / "x.npy"], TableOptions()), tmp_path / "out")
    assert is_whole(shards, lambda n: n // 2)


def test_a_benchmarks_validation_split_has_no_copy_of_a_training_image(tmp_path):
    for split, numbers in (("train", [*range(20)] * 2), ("test", [20])):
        put(tmp_path / f"{split}.bin", b"".join(bytes([4, 0]) + noise(n, 32, 32).tobytes() for n in numbers))
    shards = write(read_cifar100(tmp_path), tmp_path / "out")
    assert set(Counter(shards.split("val").records["digest"].tolist()).values()) == {2}


def test_copies_of_one_image_cannot_fill_three_splits(tmp_path):
    source = read_own_images(table_of(tmp_path, [picture(0)] * 20), TableOptions())
    with pytest.raises(UserError, match="too few different images"):
        write(source, tmp_path / "out")


def test_huge_metadata_does_not_stop_the_comparison_of_formats(tmp_path):
    images = [encoded(smooth(n, 16, 16).convert("RGB" if n % 2 else "L"), "PNG") for n in range(20)]
    chunk = b"zTXtname\0\0" + zlib.compress(bytes(2_000_000))
    note = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    images[0] = images[0][:-12] + note + images[0][-12:]  # before the closing chunk
    shards = write(read_own_images(table_of(tmp_path, images), TableOptions()), tmp_path / "out")
    assert len(shards.everything()) == 20
