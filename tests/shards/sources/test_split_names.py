from collections import Counter

import pytest

from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import put

DRAWN = {"train": 28, "val": 4, "test": 8}


def splits(root, path_of, table="t.csv", classes=("cat", "dog"), **answers):
    """Of 40 images, in order."""
    names = [path_of(n) for n in range(40)]
    for name in names:
        put(root / name, b"")
    rows = [f"{name},{classes[n % 2]},{n % 3 // 2}" for n, name in enumerate(names)]
    source = read_own_images(put(root / table, ["image,label,a", *rows]), TableOptions(**answers))
    split_of = {sample.name: sample.split for sample in source.samples}
    return [split_of[name] for name in names]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/{}.png", "test/{}.png"),
        ("data/Training/x/{}.png", "data/Testing/x/{}.png"),
        ("training_set/{}.png", "test_set/{}.png"),
        ("img_train_{}.png", "img_test_{}.png"),
        ("train2017/{}.png", "ISIC_Test_Input/{}.png"),
    ],
)
def test_paths_that_all_name_a_split_are_followed(tmp_path, train, test):
    def path_of(n):
        return (train if n < 20 else test).format(n)

    found = splits(tmp_path, path_of)
    assert (Counter(found[:20]), set(found[20:])) == ({"train": 18, "val": 2}, {"test"})
    assert Counter(splits(tmp_path, path_of, split_names="ignore")) == DRAWN


@pytest.mark.parametrize(
    ("path_of", "table", "answer", "tested"),
    [
        (lambda n: f"{'test' if n < 10 else 'images'}/{n}.png", "t.csv", {"split_names": "use"}, 10),
        (lambda n: f"img_{'test_' * (n < 10)}{n}.png", "t.csv", {"split_names": "use"}, 10),
        (lambda n: f"Testing/{n}.png", "t.csv", {"split": "test"}, 40),
        (lambda n: f"{n}.png", "test.csv", {"split": "test"}, 40),
        (lambda n: f"{n}.png", "labels_test.csv", {"split_names": "use"}, 40),
    ],
)
def test_any_other_sign_of_a_split_is_a_question(tmp_path, path_of, table, answer, tested):
    with pytest.raises(UserError, match="--split-names ignore to draw splits anyway"):
        splits(tmp_path, path_of, table)
    found = splits(tmp_path, path_of, table, **answer)
    assert [split == "test" for split in found] == [n < tested for n in range(40)]
    assert Counter(splits(tmp_path, path_of, table, split_names="ignore")) == DRAWN


def test_a_folder_beside_train_is_not_drawn_over(tmp_path):
    with pytest.raises(UserError, match="names the split train"):
        splits(tmp_path, lambda n: f"{'train' if n < 30 else 'holdout'}/{n}.png")


@pytest.mark.parametrize(
    ("path_of", "table", "classes"),
    [
        (lambda n: f"train/{n}.png", "train.csv", ("cat", "dog")),
        (lambda n: f"{['train', 'test_tube'][n % 2]}/{n}.png", "t.csv", ("train", "test tube")),
        (lambda n: f"{['train', 'bus'][n % 2]}/{n}.png", "t.csv", ("0", "1")),
        (lambda n: f"{n}.png" if n else "blood_test.png", "latest.csv", ("cat", "dog")),
    ],
)
def test_names_that_hold_nothing_out_raise_no_alarm(tmp_path, path_of, table, classes):
    assert Counter(splits(tmp_path, path_of, table, classes)) == DRAWN
