import pickle
import shutil
from collections import Counter

import pytest

from conceptry.shards.sources.benchmarks.cub import read_cub, read_travelingbirds
from conceptry.shards.sources.benchmarks.protocols import CubProtocol
from conceptry.utils.errors import UserError
from tests.shards.sources import trees
from tests.shards.sources.trees import CUB_IDS, cub_answer, cub_class, cub_name, edit, labelled, picture, put

# The published positions, which count from 0, as the files' ids.
KEPT = [
    int(position) + 1
    for position in [
        "1",
        "4",
        "6",
        "7",
        "10",
        "14",
        "15",
        "20",
        "21",
        "23",
        "25",
        "29",
        "30",
        "35",
        "36",
        "38",
        "40",
        "44",
        "45",
        "50",
        "51",
        "53",
        "54",
        "56",
        "57",
        "59",
        "63",
        "64",
        "69",
        "70",
        "72",
        "75",
        "80",
        "84",
        "90",
        "91",
        "93",
        "99",
        "101",
        "106",
        "110",
        "111",
        "116",
        "117",
        "119",
        "125",
        "126",
        "131",
        "132",
        "134",
        "145",
        "149",
        "151",
        "152",
        "153",
        "157",
        "158",
        "163",
        "164",
        "168",
        "172",
        "178",
        "179",
        "181",
        "183",
        "187",
        "188",
        "193",
        "194",
        "196",
        "198",
        "202",
        "203",
        "208",
        "209",
        "211",
        "212",
        "213",
        "218",
        "220",
        "221",
        "225",
        "235",
        "236",
        "238",
        "239",
        "240",
        "242",
        "243",
        "244",
        "249",
        "253",
        "254",
        "259",
        "260",
        "262",
        "268",
        "274",
        "277",
        "283",
        "289",
        "292",
        "293",
        "294",
        "298",
        "299",
        "304",
        "305",
        "308",
        "309",
        "310",
        "311",
    ]
]


@pytest.fixture
def root(tmp_path):
    return trees.cub_tree(tmp_path / "download")


def test_the_vote_counts_visible_training_answers_and_a_tie_gives_one(root):
    source = read_cub(root, CubProtocol())
    samples = labelled(source)
    assert Counter(split for _, split, _ in samples.values()) == {"train": 12, "val": 3, "test": 9}
    outcomes = set()
    for image in CUB_IDS:
        voters = [
            i for i in CUB_IDS if cub_class(i) == cub_class(image) and samples[cub_name(i)][1] == "train"
        ]
        expected = []
        for attribute in KEPT:
            votes = [cub_answer(i, attribute)[0] for i in voters if cub_answer(i, attribute) != (0, 1)]
            expected.append(float(votes.count(1) >= votes.count(0)))
            outcomes.add(
                "tie" if votes and votes.count(1) == votes.count(0) else expected[-1] if votes else "none"
            )
        name, split, concepts = samples[cub_name(image)]
        assert (name, concepts) == (trees.CUB_CLASSES[cub_class(image)], expected)
        assert (split == "test") != trees.cub_is_training(image)
    assert outcomes == {0, 1, "tie", "none"}
    assert [(c.name, c.group) for c in source.concepts] == [
        (f"has_part{a // 12}::value{a}", f"has_part{a // 12}") for a in KEPT
    ]


SOFT = {(1, 1): 0, (1, 2): 0.5, (1, 3): 0.75, (1, 4): 1, (0, 1): 0, (0, 2): 0.5, (0, 3): 0.25, (0, 4): 0}


@pytest.mark.parametrize(
    ("labelling", "value"),
    [
        ("class", lambda image, a: trees.cub_percent(cub_class(image), a) >= 50),
        ("image", lambda image, a: None if cub_answer(image, a) == (0, 1) else cub_answer(image, a)[0]),
        ("soft", lambda image, a: SOFT[cub_answer(image, a)]),
    ],
)
def test_other_labellings(root, labelling, value):
    samples = labelled(read_cub(root, CubProtocol(labelling)))
    assert all(samples[cub_name(image)][2] == [value(image, a) for a in KEPT] for image in CUB_IDS)


@pytest.mark.parametrize("place", ["", "CUB_200_2011", "CUB_200_2011/attributes"])
@pytest.mark.parametrize("given", ["..", "CUB_200_2011"])
def test_mirrors_and_edited_copies_read_alike(root, place, given):
    clean = trees.content(read_cub(root, CubProtocol()))
    with (root / "attributes.txt").open("a") as file:
        file.write("313 has_extra::thing\nnotes\n")
    (root / "attributes.txt").rename(root / place / "attributes.txt")
    for path in root.rglob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    put(root / "CUB_200_2011/images" / cub_name(2).replace(".jpg", "_rgb.jpg"), picture(0))
    assert trees.content(read_cub(root / given, CubProtocol())) == clean


@pytest.mark.parametrize("labelling", ["vote", "image", "soft"])
def test_partial_answers_point_to_the_class_file(root, labelling):
    path = root / "CUB_200_2011/attributes/image_attribute_labels.txt"
    put(path, path.read_text().splitlines()[: 312 * 4])
    with pytest.raises(UserError, match=r"answers for only 4 images.*--concepts class"):
        read_cub(root, CubProtocol(labelling))
    assert len(read_cub(root, CubProtocol("class")).samples) == 24


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("CUB_200_2011/attributes/image_attribute_labels.txt", "\n1 3 ", "\n1 x ", "line 3: 'x'"),
        ("CUB_200_2011/attributes/image_attribute_labels.txt", "\n1 3 ", "\n1 313 ", "line 3: expected"),
        ("CUB_200_2011/attributes/image_attribute_labels.txt", "\n1 3 ", "\n1 4 ", "more than once"),
        ("CUB_200_2011/images.txt", "\n2 ", "\n1 ", "line 2: id 1 is also on line 1"),
        ("attributes.txt", "\n5 has_part0::value5", "", "no attribute 5"),
    ],
)
def test_damaged_lists_are_refused(root, file, old, new, message):
    edit(root / file, old, new)
    with pytest.raises(UserError, match=message):
        read_cub(root, CubProtocol("image"))


def test_lists_that_disagree_are_reported_together(root):
    edit(root / "CUB_200_2011/image_class_labels.txt", "\n4 1", "\n4 9")
    edit(root / "CUB_200_2011/train_test_split.txt", "\n5 1", "")
    edit(root / "CUB_200_2011/images.txt", f"24 {cub_name(24)}\n", "")
    source = read_cub(root, CubProtocol())
    assert len(source.samples) == 21
    assert [problem.partition("CUB_200_2011/")[2] for problem in source.problems] == [
        "image_class_labels.txt, line 4: class 9 is not in classes.txt",
        "images.txt, line 5: image 5 is not in train_test_split.txt",
        "image_class_labels.txt, line 24: image 24 is not in images.txt",
    ]


def test_the_papers_split_comes_from_ids_or_pickles(root, tmp_path):
    val = [1, 2, 11]
    train = [i for i in CUB_IDS if trees.cub_is_training(i) and i not in val]
    splits = {"val": val, "train": train, "test": [i for i in CUB_IDS if not trees.cub_is_training(i)]}
    for split, ids in splits.items():
        paths = ["/elsewhere/images/" + cub_name(i).replace("/", "\\" if i % 2 else "/") for i in ids]
        records = [{"id": i, "img_path": path, "class_label": 0} for i, path in zip(ids, paths, strict=True)]
        put(tmp_path / f"CUB_processed/class_attr_data_10/{split}.pkl", pickle.dumps(records))
    pairs = [f"{i},{split}" for split, ids in splits.items() for i in ids]
    for given in tmp_path / "CUB_processed", put(tmp_path / "ids.txt", val), put(tmp_path / "all.csv", pairs):
        samples = labelled(read_cub(root, CubProtocol(split_from=given)))
        assert {s: [i for i in CUB_IDS if samples[cub_name(i)][1] == s] for s in splits} == splits


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([1, 8], "line 2: image 8 is listed for val"),
        ([0], "'0' is not in"),
        (["1 train", 1], "both"),
        ([], "some"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(root, tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        read_cub(root, CubProtocol(split_from=put(tmp_path / "ids.txt", lines)))


@pytest.mark.parametrize("given", ["", "AdversarialData", "AdversarialData/CUB_fixed"])
def test_no_test_bird_travels_into_training(tmp_path, given):
    root = trees.travelingbirds_tree(tmp_path)
    source = read_travelingbirds(root / given, root, CubProtocol())
    assert labelled(source) == labelled(read_cub(root, CubProtocol()))
    assert {sample.name: sample.image.read_bytes() for sample in source.samples} == {
        cub_name(i): picture(i + (100 if trees.cub_is_training(i) else 200)) for i in CUB_IDS
    }


def test_travelingbirds_asks_for_cubs_labels(tmp_path):
    shutil.rmtree(trees.travelingbirds_tree(tmp_path) / "CUB_200_2011")
    with pytest.raises(UserError, match="--cub"):
        read_travelingbirds(tmp_path, tmp_path, CubProtocol())
