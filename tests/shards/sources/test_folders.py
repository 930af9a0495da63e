import os
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from conceptry.shards.sources.folders import read_folders
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing.writer import write_shards
from conceptry.utils.errors import UserError
from tests.running import run
from tests.shards.sources.trees import picture, put


def tree(root, *folders, count=10):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for at in range(count):
            Image.fromarray(np.full((4, 4), 10 * number + at, np.uint8)).save(root / folder / f"{at}.PNG")
    return root


def test_class_folders_keep_their_names_and_get_splits(tmp_path, caplog):
    root = tree(tmp_path / "photos", "wrapped/None", "wrapped/train", "wrapped/10", "wrapped/9/deeper")
    (root / "wrapped/empty").mkdir()
    for name in ("9/README.txt", "9/Thumbs.db", "9/._0.PNG", ".DS_Store"):
        (root / "wrapped" / name).write_text("x")
    manifest = write_shards(read_folders(root, TableOptions()), tmp_path / "out", progress=False)
    assert (manifest.classes, manifest.concepts) == (("9", "10", "None", "train"), ())
    assert {name: split.count for name, split in manifest.splits.items()} == {
        "train": 28,
        "val": 4,
        "test": 8,
    }
    assert "are no class: empty." in caplog.text
    with pytest.raises(UserError, match="Add some with `conceptry annotate`"):
        run("digits-cbm", tmp_path / "out", tmp_path / "run")


def test_split_folders_are_kept_and_loose_images_named(tmp_path):
    source = read_folders(tree(tmp_path, "train/a", "train/b", "valid/a", "valid/b", "test"), TableOptions())
    assert {(sample.name[:5], sample.split) for sample in source.samples} == {
        ("train", "train"),
        ("valid", "val"),
    }
    assert len(source.problems) == 10
    assert source.problems[0].endswith("test/0.PNG is in no class's folder")


@pytest.mark.parametrize(
    ("folders", "message"),
    [([""], "images in 0 class folder"), (["train/Cat", "test/cat"], "'Cat' and 'cat' could be one class")],
)
def test_what_is_no_set_of_classes(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        read_folders(tree(tmp_path, *folders), TableOptions())


def read(root, with_table=False, **answers):
    if with_table:
        return read_own_images(put(root / "t.csv", ["class,a", "cats,1", "dogs,0"]), TableOptions(**answers))
    return read_folders(root, TableOptions(**answers))


@pytest.mark.parametrize("with_table", [False, True])
def test_what_pillow_reads_is_read_under_any_name(tmp_path, with_table):
    root = tree(tmp_path / "set", "cats", "dogs")
    forms = {"a.avif": "AVIF", "b.jfif": "JPEG", "c": "PNG", "d.dat": "BMP", "deep/e.txt": "PNG"}
    for number, (name, form) in enumerate(forms.items()):
        put(root / "cats" / name, picture(number, form))
    (root / "dogs/linked").symlink_to(tree(tmp_path / "elsewhere", "", count=1))
    for _ in range(2):  # the second time, the shards lie among the classes
        manifest = write_shards(read(root, with_table), root / "shards", progress=False)
        assert (manifest.classes, sum(split.count for split in manifest.splits.values())) == (
            ("cats", "dogs"),
            26,
        )


@pytest.mark.parametrize("with_table", [False, True])
def test_all_else_is_refused_by_name(tmp_path, with_table):
    tree(tmp_path, "cats", "dogs")
    put(tmp_path / "cats/a.heic", b"ftypheic")
    for name in ("cats/.b.png", "cats/.more/c.png", ".birds/d.png", "e.png", "cats/.ipynb_checkpoints/0.png"):
        put(tmp_path / name, picture(0, "PNG"))
    np.save(tmp_path / "dogs/mask.npy", np.zeros((4, 4), np.uint8))
    (tmp_path / "dogs/up").symlink_to(tmp_path)
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "dogs/pipe")
    put(tmp_path / "download.zip", b"not in a class")
    source = read(tmp_path, with_table)
    assert {problem.split()[0].removeprefix(f"{tmp_path}/") for problem in source.problems} == {
        *("cats/a.heic", "cats/.b.png", "cats/.more/c.png", ".birds/d.png", "e.png"),
        *("dogs/mask.npy", "dogs/up", "dogs/pipe", "unmounted"),
    }
    assert len(source.samples) == 20


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_a_class_that_cannot_be_listed_is_named(tmp_path):
    (tree(tmp_path, "cats", "dogs", "birds") / "birds").chmod(0)
    problems = read(tmp_path).problems
    (tmp_path / "birds").chmod(0o700)
    assert problems == [f"{tmp_path / 'birds'} cannot be listed (Permission denied)"]


@pytest.mark.parametrize("with_table", [False, True])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("training_set/training_set/{}", "test_set/test_set/{}"),
        ("seg_train/{}", "seg_test/{}"),
        ("TrainImages/{}", "Testing/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_folders_are_no_classes(tmp_path, train, test, with_table):
    tree(tmp_path, *(folder.format(name) for folder in (train, test) for name in ("cats", "dogs")))
    source = read(tmp_path, with_table)
    assert (source.classes, source.problems) == (["cats", "dogs"], [])
    assert Counter(("test" in s.name.lower(), s.split) for s in source.samples) == {
        (False, "train"): 18,
        (False, "val"): 2,
        (True, "test"): 20,
    }


def test_classes_may_be_called_like_splits(tmp_path):
    source = read(tree(tmp_path, "bullet_train/a", "test_tube/b", "valid", "invalid"))
    assert source.classes == ["bullet_train", "invalid", "test_tube", "valid"]
    assert Counter(sample.split for sample in source.samples) == {"train": 28, "val": 4, "test": 8}


def test_a_folder_that_only_validation_has_is_no_class(tmp_path):
    source = read(tree(tmp_path, "train/n01/images", "train/n02/images", "val/images"))
    assert source.classes == ["n01", "n02"]
    with pytest.raises(UserError, match=r"val/images/0\.PNG is in the folder 'images', which is no class"):
        write_shards(source, tmp_path / "out", progress=False)


@pytest.mark.parametrize(
    ("folders", "question", "answer", "classes"),
    [
        (["train", "test"], "named as splits", {"split_names": "ignore"}, ["test", "train"]),
        (
            ["a/cats", "a/dogs", "b/cats", "b/dogs"],
            "either could be",
            {"subfolders": "class"},
            ["cats", "dogs"],
        ),
        (["a/40x", "a/100x", "b/40x", "b/100x"], "either could be", {"subfolders": "ignore"}, ["a", "b"]),
    ],
)
def test_a_doubt_about_the_classes_is_a_question(tmp_path, folders, question, answer, classes):
    with pytest.raises(UserError, match=question):
        read(tree(tmp_path, *folders))
    assert read(tmp_path, **answer).classes == classes


def test_the_test_folder_alone_is_not_drawn_over(tmp_path):
    tree(tmp_path, "test/cats", "test/dogs")
    assert (
        len({sample.split for sample in read(tmp_path / "test").samples}) == 3
    )  # just a place to try things
    tree(tmp_path, "train/cats")
    with pytest.raises(UserError, match="--split test"):
        read(tmp_path / "test")
    assert {sample.split for sample in read(tmp_path / "test", split="test").samples} == {"test"}


def test_a_folder_for_each_person_is_a_question(tmp_path):
    tree(tmp_path, *(f"{['cats', 'dogs'][n % 2]}/P{n:02}" for n in range(12)), count=3)
    with pytest.raises(UserError, match=r"12 folders.*--subfolders group"):
        read(tmp_path)
    for answer, whole in (("group", True), ("ignore", False)):
        samples = read(tmp_path, subfolders=answer).samples
        assert (len({(sample.name[:8], sample.split) for sample in samples}) == 12) == whole
