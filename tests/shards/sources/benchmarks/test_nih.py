import shutil
from collections import defaultdict

import pytest

from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.nih import FINDINGS, read_nih
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import content, edit, labelled, picture, put
from tests.trainer.cli.commands import run_in_process

HEADER = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position"
TABLE = "Data_Entry_2017_v2020.csv"
WRITTEN = ["No Finding", "Effusion|Mass", "Pleural_Thickening"]
NAMES = [f"{number // 2:08d}_{number % 2:03d}.png" for number in range(40)]


def nih_tree(root, lists=False):
    """Twenty patients with two images each. The lists give the last five to the test split."""
    rows = [
        f"{name},{WRITTEN[at % 3]},{at % 2},{at // 2},{30 + at},{'FM'[at // 2 % 2]},{['PA', 'AP'][at % 2]}"
        for at, name in enumerate(NAMES)
    ]
    put(root / TABLE, [HEADER, *rows])
    for at, name in enumerate(NAMES):
        put(root / f"images_00{at % 2}/images" / name, picture(at, "PNG", "L"))
    if lists:
        put(root / "train_val_list.txt", NAMES[:30])
        put(root / "test_list.txt", NAMES[30:])
    return root


def read(root, **options):
    return read_nih(root, TableOptions(**options), unpack=None)


def patients(source):
    by_split = defaultdict(set)
    for sample in source.samples:
        by_split[sample.split].add(int(sample.columns["group"]))
    assert sum(map(len, by_split.values())) == len(set().union(*by_split.values()))
    return by_split


def test_findings_are_concepts_and_any_of_them_is_the_label(tmp_path):
    source = read(nih_tree(tmp_path))
    assert source.classes == ["No Finding", "Finding"]
    assert {name: (label, concepts) for name, (label, _, concepts) in labelled(source).items()} == {
        name: (source.classes[at % 3 > 0], [finding in WRITTEN[at % 3].split("|") for finding in FINDINGS])
        for at, name in enumerate(NAMES)
    }
    assert source.samples[3].columns == {"group": "1", "sex": "male", "age": "33", "view": "ap"}
    assert [len(patients(source)[split]) for split in ("train", "val", "test")] == [14, 2, 4]


def test_the_official_lists_give_the_test_split(tmp_path):
    by_split = patients(read(nih_tree(tmp_path, lists=True)))
    assert (by_split["test"], by_split["train"] | by_split["val"]) == (set(range(15, 20)), set(range(15)))
    with pytest.raises(UserError, match="Leave out --test-fraction"):
        read(tmp_path, test_fraction=0.3)
    (tmp_path / "test_list.txt").unlink()
    with pytest.raises(UserError, match=r"no test_list\.txt"):
        read(tmp_path)


def test_ages_of_the_first_table(tmp_path):
    table = nih_tree(tmp_path) / TABLE
    for old, new in (",30,", ",058Y,"), (",31,", ",013M,"), (",32,", ",411Y,"):
        edit(table, old, new)
    assert [sample.columns["age"] for sample in read(tmp_path).samples[:3]] == ["58", "1", ""]


def test_bad_rows_and_leaked_patients_are_reported(tmp_path):
    edit(nih_tree(tmp_path, lists=True) / TABLE, "Effusion|Mass", "Effusion|No Finding")
    edit(tmp_path / TABLE, ",0,3,36,", ",0,19,36,")
    edit(tmp_path / "train_val_list.txt", f"{NAMES[4]}\n", "")
    (tmp_path / "images_000/images" / NAMES[2]).unlink()
    source = read(tmp_path)
    expected = ["nor known findings", "is missing", "on 0 of the two lists", "19 is also in the test split"]
    assert all(part in problem for part, problem in zip(expected, source.problems, strict=True))
    assert len(source.samples) == 36


def test_two_sets_of_images_are_not_guessed_between(tmp_path):
    clean = content(read(nih_tree(tmp_path)))
    put(tmp_path / "copy" / NAMES[0], picture(0, "PNG", "L"))
    assert content(read(tmp_path)) == clean
    put(tmp_path / "copy" / NAMES[0], picture(99, "PNG"))
    with pytest.raises(UserError, match="Found both"):
        read(tmp_path)


def test_the_images_may_stay_in_their_archives(tmp_path):
    root = nih_tree(tmp_path / "CXR8")
    run_in_process(["shard", "nih", root, "--out", tmp_path / "unpacked"])
    for folder in list(root.glob("images_*")):
        shutil.make_archive(root / "images" / folder.name, "gztar", folder)
        shutil.rmtree(folder)
    run_in_process(["shard", "nih", root, "--out", tmp_path / "packed"])
    assert ShardSet(tmp_path / "packed").manifest == ShardSet(tmp_path / "unpacked").manifest
