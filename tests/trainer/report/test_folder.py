"""What a report replaces, and what it gives away."""

import base64
import json
import re
import shutil

import pytest

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.evaluation.results import Subgroup
from conceptry.trainer.report.folder import ReportFolder
from conceptry.trainer.report.page import write_report
from conceptry.trainer.report.subgroups import _exposes_individuals
from conceptry.utils.errors import UserError
from tests.trainer.cli.commands import run_in_process
from tests.trainer.report.making import galleries, page_text, read_table, short_run, undrawn
from tests.utils.killing import contents


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("dr-who")


@pytest.fixture(scope="module")
def report(awkward, root):
    """Of two runs that started from runs of one name, and of a trial whose error names a sample."""
    first = short_run("digits-codebook", awkward, root / "a/start", {"train.epochs": 1}).path
    for name, start in (("0", first), ("1", shutil.copytree(first, root / "b/start"))):
        keys = {"train.epochs": 1, "train.init_from": str(start)}
        short_run("digits-codebook", awkward, root / "search/trials" / name, keys)
    (root / "search/results.csv").write_text(
        "trial,status,reason,seed,setting,train.init_from\n"
        f"0,completed,,0,0,{first}\n1,completed,,0,1,{start}\n2,failed,{root}/ann-smith.png is damaged,0,2,"
    )
    record = {"keys": ["train.init_from"], "objectives": [{"metric": "task_accuracy", "mode": "max"}]}
    record |= {"constraints": [], "best": ["0"], "pareto": ["0"], "definition": {"search.seeds": [0]}}
    (root / "search/search.json").write_text(json.dumps(record | {"format_version": 2}))
    return write_report([root / "search"])


@pytest.fixture
def moved(report, tmp_path):
    return shutil.copytree(report.page.parent, tmp_path / "moved")


def test_only_the_examples_hold_samples_paths_and_the_book(report, root, awkward):
    files = contents(report.page.parent)
    examples, gallery = files.pop("examples.html"), galleries(report)[0]
    embedded = re.findall(rb';base64,([^"]*)"', files["report.html"])
    public = b"\n".join([*filter(None, files.values()), *map(base64.b64decode, embedded)])
    sample = gallery["examples"][0]
    assert sample["name"] in list(ShardSet(awkward).split("test").names)
    for private in (root.name, "ann-smith", sample["name"], sample["image"], "application/json"):
        assert private.encode() in examples
        assert private.encode() not in public
    assert "2 Its status is failed." in page_text(report.page)


def test_files_of_one_name_are_still_told_apart(report):
    labels = {row["Model"] for row in read_table(report, "audit")[:2]}
    assert [bool(re.fullmatch(r"codebook, init_from=start \(\w{6}\)", label)) for label in labels] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("column", "value", "samples", "individuals", "subgroups", "exposes"),
    [
        ("site", "north", 50, 5, 30, False),
        ("site", "north", 50, 4, 2, True),
        ("age", "97", 4, None, 2, True),
        ("Patient_ID", "P07", 50, None, 4, True),
        ("patient_id", "P07", 50, 6, 30, True),  # the shards' groups are this patient's six lesions
        ("patient_sex", "female", 50, 6, 2, False),
        ("site_id", "3", 50, 6, 4, False),
        ("chart", "4711", 50, None, 21, True),
        ("label", "wren", 30, None, 200, False),
        ("fluid", "yes", 30, None, 2, False),
        ("scanner", "/mnt/clinic/a", 50, 9, 2, True),
    ],
)
def test_which_subgroups_are_withheld(column, value, samples, individuals, subgroups, exposes):
    subgroup = Subgroup(value=value, samples=samples, individuals=individuals, interval=(0, 1))
    assert _exposes_individuals(column, subgroup, subgroups) == exposes


@undrawn()
def test_a_users_own_table_is_refused_before_any_work(report, root, tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/cost.tex").write_text("mine")
    run_in_process(["report", root / "a/start", "--out", tmp_path], status=2)
    assert contents(tmp_path) == {"tables": None, "tables/cost.tex": b"mine"}
    assert not (root / "a/start/audits").exists()
    conceptry.report(root / "search/trials/0", out=tmp_path, overwrite=True)
    assert "booktabs" in (tmp_path / "tables/cost.tex").read_text()


def test_the_demo_refuses_before_it_trains(tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/report.html").write_text("mine")
    run_in_process(["demo", "--out", tmp_path], status=2)
    assert contents(tmp_path) == {"report": None, "report/report.html": b"mine"}


@pytest.mark.parametrize("name", ["report.html", "examples.html", "figures/interventions.pdf"])
def test_an_edited_file_of_a_report_is_the_users(moved, name):
    files = {name: data for name, data in contents(moved).items() if data}
    (moved / name).write_bytes(files[name] + b"\n% mine")
    before = contents(moved)
    with pytest.raises(UserError, match=f"{name} would be overwritten"):
        ReportFolder(moved).write(files)
    assert contents(moved) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_moved_report_is_replaced_but_for_an_edited_table_that_the_new_one_lacks(moved, overwrite):
    (moved / "tables/differences.tex").write_text("mine")
    ReportFolder(moved, overwrite).write({"report.html": b"new"})
    left = {name: data for name, data in contents(moved).items() if data}
    assert left == {"report.html": b"new", "tables/differences.tex": b"mine"}


def test_a_report_from_before_seals_is_known(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/cost.csv").write_text("a,b")
    (tmp_path / "report.html").write_text(
        '<p class="brand">conceptry report</p><a download="cost.csv" href="data:text/csv;base64,YSxi">'
        "<footer>Made by conceptry</footer><script>\n</script>\n</body>\n</html>"
    )
    ReportFolder(tmp_path).write({"report.html": b"new"})
    assert contents(tmp_path) == {"report.html": b"new", "tables": None}


@undrawn()
def test_the_report_says_how_many_images_were_left_out_as_trained_on(report, root, tmp_path):
    run = shutil.copytree(root / "search/trials/0", tmp_path / "run")
    audit = json.loads((run / "audits/test.json").read_text())
    (run / "audits/test.json").write_text(json.dumps(audit | {"left_out": 7}))
    assert f"7 of {audit['samples'] + 7} images are left out" in page_text(write_report([run]).page)
