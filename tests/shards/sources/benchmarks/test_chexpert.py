from collections import defaultdict

import pytest

from conceptry.shards.sources.benchmarks.chexpert import read_chexpert
from conceptry.shards.sources.benchmarks.protocols import ChexpertProtocol
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import (
    CHEXPERT_HEADER,
    chexpert_rows,
    chexpert_split,
    chexpert_tree,
    content,
    edit,
    labelled,
)

DEFAULT = ChexpertProtocol()
MEANING = {"absent": 0, "present": 1, "unknown": None}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return chexpert_tree(tmp_path_factory.mktemp("chexpert"))


@pytest.mark.parametrize("uncertain", MEANING)
@pytest.mark.parametrize("blank", ["absent", "unknown"])
def test_uncertain_and_blank_have_separate_recorded_policies(clean, uncertain, blank):
    source = read_chexpert(clean, ChexpertProtocol(uncertain, blank))
    value = {"1.0": 1, "0.0": 0, "-1.0": MEANING[uncertain], "": MEANING[blank]}
    assert {name: (label, concepts) for name, (label, _, concepts) in labelled(source).items()} == {
        name: (
            "No Finding" if row["No Finding"] == "1.0" else "Finding",
            [value[row[c]] for c in CHEXPERT_HEADER[6:]],
        )
        for name, row in (chexpert_rows("train") | chexpert_rows("valid")).items()
    }
    assert [concept.name for concept in source.concepts] == CHEXPERT_HEADER[6:]
    assert (source.protocol["uncertain"], source.protocol["blank"]) == (uncertain, blank)


@pytest.mark.parametrize("seed", range(3))
def test_splits_are_by_patient_and_valid_is_the_test_set(clean, seed):
    source = read_chexpert(clean, ChexpertProtocol(val_fraction=0.3, seed=seed))
    patients = defaultdict(set)
    for sample in source.samples:
        patients[sample.split].add(int(sample.name[7:12]))
    assert patients["test"] == {31, 32, 33, 34}
    assert patients["val"]
    assert sorted([*patients["train"], *patients["val"]]) == list(range(1, 21))


def test_the_frontal_filter(clean):
    names = set(labelled(read_chexpert(clean, ChexpertProtocol(frontal_only=True))))
    assert names == {name for name in chexpert_rows("train") | chexpert_rows("valid") if "frontal" in name}


def stanford(root):
    top = root / "chexpertchestxrays-u20210408"
    first = top / "CheXpert-v1.0 batch 1 (validate & csv)"
    chexpert_split(first / "valid.csv", lambda _: first / "valid", "valid")
    for table in "train.csv", "train_visualCheXbert.csv":
        chexpert_split(
            first / table, lambda p: top / f"CheXpert-v1.0 batch {2 + p % 3} (train {1 + p % 3})", "train"
        )
    return first


LAYOUTS = {
    "inner folder": lambda root: chexpert_tree(root) / "CheXpert-v1.0",
    "small": lambda root: chexpert_tree(root, "CheXpert-v1.0-small"),
    "kaggle": lambda root: chexpert_tree(root, ""),
    "stanford": lambda root: stanford(root).parents[1],
    "stanford's first batch": stanford,
    "chexbert": lambda root: chexpert_tree(
        root, columns=["", *CHEXPERT_HEADER[:5], *CHEXPERT_HEADER[6:], "No Finding"]
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(clean, tmp_path, layout):
    assert content(read_chexpert(LAYOUTS[layout](tmp_path), DEFAULT)) == content(
        read_chexpert(clean, DEFAULT)
    )


def test_a_relabelled_table_is_used_on_request(tmp_path):
    table = stanford(tmp_path) / "train_visualCheXbert.csv"
    table.write_text(table.read_text().replace("-1.0", "1.0"))
    relabelled = read_chexpert(tmp_path, ChexpertProtocol(train_table=table.name))
    assert labelled(relabelled) == labelled(read_chexpert(tmp_path, ChexpertProtocol("present")))


@pytest.mark.parametrize("with_training", [False, True])
def test_chexlocalize_brings_its_own_validation_and_test_sets(tmp_path, with_training):
    home = tmp_path / "chexlocalize/CheXpert"
    chexpert_split(home / "val_labels.csv", lambda _: home / "val", "valid")
    chexpert_split(home / "test_labels.csv", lambda _: home / "test", "test", ["Path", *CHEXPERT_HEADER[5:]])
    tables = {"val": "valid", "test": "test"}
    if with_training:
        chexpert_tree(tmp_path)
        tables["train"] = "train"
    source = read_chexpert(tmp_path, ChexpertProtocol(frontal_only=True))
    assert {s.name: s.split for s in source.samples if s.image.is_file()} == {
        name: split for split, table in tables.items() for name in chexpert_rows(table) if "frontal" in name
    }


def test_bad_rows_and_leaked_patients_are_reported_with_their_rows(tmp_path):
    table = chexpert_tree(tmp_path, "") / "train.csv"
    edit(table, "-1.0", "2.0")
    edit(table, "train/patient00003/study1", "train/study1")
    edit(table, "patient00006", "patient00031")
    table.write_text(table.read_text()[:-20])
    problems = [p.removeprefix(f"{table}, ") for p in read_chexpert(tmp_path, DEFAULT).problems]
    assert [problem.split(":")[0] for problem in problems] == ["row 2", "row 7", "row 42", "row 13"]
    assert "has '2.0'" in problems[0]
    assert "patient00031 is in two splits" in problems[3]


def test_two_releases_in_one_folder_are_not_guessed_between(tmp_path):
    chexpert_tree(chexpert_tree(tmp_path), "CheXpert-v1.0-small")
    with pytest.raises(UserError, match="Found both"):
        read_chexpert(tmp_path, DEFAULT)


def test_a_missing_observation_is_named(tmp_path):
    with pytest.raises(UserError, match="no column 'Support Devices'"):
        read_chexpert(chexpert_tree(tmp_path, columns=CHEXPERT_HEADER[:-1]), DEFAULT)


def test_sex_age_and_view_are_kept_as_nih_spells_them(tmp_path):
    edit(chexpert_tree(tmp_path, "") / "train.csv", "Unknown", "Female")
    first, second = read_chexpert(tmp_path, DEFAULT).samples[:2]
    both = {"group": "patient00001", "age": "60"}
    assert first.columns == both | {"sex": "female", "view": "ap", "plane": "frontal"}
    assert second.columns == both | {"sex": "", "view": "lateral", "plane": "lateral"}
