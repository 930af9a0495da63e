import shutil
from collections import Counter

import pytest

from conceptry.shards.sources.benchmarks.celeba import read_celeba
from conceptry.shards.sources.benchmarks.protocols import CelebaProtocol
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import CELEBA_NAMES, celeba_has, celeba_tree, content, edit, labelled, put

SHOWN, HIDDEN = [2, 19, 20, 21, 31, 36], [18, 33]
IMAGES = range(1, 121)
OFFICIAL = CelebaProtocol(split="official")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return celeba_tree(tmp_path_factory.mktemp("celeba"))


def bits(image):
    return "".join(str(int(celeba_has(image, attribute))) for attribute in SHOWN + HIDDEN)


def test_the_default_task_ranks_and_numbers_over_all_images_then_draws_a_twelfth(clean):
    source = read_celeba(clean, CelebaProtocol())
    assert [concept.name for concept in source.concepts] == [CELEBA_NAMES[at] for at in SHOWN]
    assert source.classes == sorted({bits(image) for image in IMAGES})
    assert Counter(sample.split for sample in source.samples) == {"train": 7, "val": 1, "test": 2}
    for name, (label, _, concepts) in labelled(source).items():
        assert label == bits(int(name[:6]))
        assert concepts == [int(bit) for bit in label[:6]]
    assert labelled(source).keys() != labelled(read_celeba(clean, CelebaProtocol(seed=1))).keys()


def test_any_attribute_can_be_the_target_on_the_official_partition(clean):
    assert labelled(read_celeba(clean, CelebaProtocol(target="young"))) == {
        f"{image:06d}.jpg": (
            "Young" if celeba_has(image, 39) else "Not_Young",
            "train" if image <= 80 else "val" if image <= 100 else "test",
            [celeba_has(image, attribute) for attribute in range(39)],
        )
        for image in IMAGES
    }
    with pytest.raises(UserError, match="Did you mean 'Young'"):
        read_celeba(clean, CelebaProtocol(target="Yuong"))


@pytest.mark.parametrize("layout", ["official", "raw", "kaggle"])
def test_every_layout_gives_the_same_samples(clean, tmp_path, layout):
    celeba_tree(tmp_path, layout)
    if layout == "official":
        images = tmp_path / "Img/img_align_celeba"
        shutil.make_archive(images, "zip", images.parent, images.name)
        shutil.rmtree(images)
    assert content(read_celeba(tmp_path, OFFICIAL)) == content(read_celeba(clean, OFFICIAL))


def test_a_short_table_and_bad_rows_are_reported_together(tmp_path):
    path = celeba_tree(tmp_path) / "celeba/list_attr_celeba.txt"
    lines = path.read_text().splitlines()[:30]
    lines[4], lines[-1] = lines[4].replace("-1", "0", 1), " ".join(lines[-1].split()[:15])
    put(path, lines)
    edit(path.with_name("list_eval_partition.txt"), "000007.jpg 0\n", "")
    source = read_celeba(tmp_path, OFFICIAL)
    expected = ["announces 120 rows, but 28", "row 5: column", "row 30: has 15 cells", "row 9: "]
    assert all(part in problem for part, problem in zip(expected, source.problems, strict=True))
    assert len(source.samples) == 25


def test_a_download_that_is_a_web_page_is_named(tmp_path):
    put(tmp_path / "list_attr_celeba.txt", ["<!DOCTYPE html><html>Quota exceeded</html>"])
    with pytest.raises(UserError, match="is a web page"):
        read_celeba(tmp_path, OFFICIAL)


def test_the_official_partition_stores_each_person_for_folds(tmp_path):
    put(celeba_tree(tmp_path) / "celeba/identity_CelebA.txt", [f"{n:06d}.jpg {(n - 1) // 4}" for n in IMAGES])
    groups = [sample.columns["group"] for sample in read_celeba(tmp_path, OFFICIAL).samples]
    assert groups == [str(n // 4) for n in range(120)]
