"""Annotated data as it comes: several tables, words, lists, gaps, folds and embeddings."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.wbcatt import read_wbcatt
from conceptry.shards.sources.feature_table import read_own_features
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.summary import summarise
from conceptry.shards.tables import table as tables
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.data import write
from tests.shards.sources.trees import picture, put
from tests.shards.tables.saving import save_csv

DEFAULT = TableOptions()
SPLITS = {"train": range(12), "val": range(12, 16), "test": range(16, 20)}
SHAPES = ["round", "light band", "irregular"]


@pytest.fixture
def root(tmp_path):
    for n in range(20):
        put(tmp_path / f"PBC_dataset_normal_DIB/{n:02}.jpg", picture(n))
    return tmp_path


def rows(numbers=range(20), **columns):
    columns = {
        "image": lambda n: f"PBC_dataset_normal_DIB/{n:02}.jpg",
        "label": lambda n: ["cat", "dog"][n % 2],
        "shape": lambda n: SHAPES[n % 3],
    } | columns
    columns = {name: cell for name, cell in columns.items() if cell}
    return [list(columns), *([str(cell(n)) for cell in columns.values()] for n in numbers)]


def read(root, options=DEFAULT, **columns):
    return read_own_images(save_csv(root / "labels.csv", rows(**columns)), options)


def said(source):
    """Each sample's split, class and the concepts that it has, by the number in its name."""
    return {
        int(s.name[-6:-4]): (
            s.split,
            None if s.label is None else source.classes[s.label],
            [concept.name for concept, value in zip(source.concepts, s.concepts, strict=True) if value == 1],
        )
        for s in source.samples
    }


EXPECTED = {
    n: (split, ["cat", "dog"][n % 2], [f"shape::{SHAPES[n % 3].replace(' ', '_')}"])
    for split, numbers in SPLITS.items()
    for n in numbers
}


def test_wbcatts_tables_read_alike_however_each_was_saved(root):
    columns = {
        "image": None,
        "path": lambda n: f"PBC_dataset_normal_DIB/{n:02}.jpg",
        "img_name": lambda n: f"{n}.jpg",
    }
    train, val, test = (rows(numbers, **columns) for numbers in SPLITS.values())
    paths = [
        save_csv(root / "pbc_attr_v1_train.csv", [["Cells"], [], *train], ";", "utf-16"),
        save_csv(root / "pbc_attr_v1_val.csv", [row[::-1] for row in val], "\t"),
        save_csv(
            root / "pbc_attr_v1_test.csv", [[c if "/" in c else c.upper() for c in row] for row in test]
        ),
    ]
    assert said(read_wbcatt(root)) == EXPECTED
    assert said(read_own_images(root, TableOptions({"path": "image"}, ["img_name"]))) == EXPECTED
    for options in (DEFAULT, TableOptions({"img_name": "image"})):
        with pytest.raises(UserError, match="'path' are files that exist: pass --rename path=image"):
            read_own_images(paths, options)


@pytest.mark.parametrize(("name", "message"), [("more", "none in its name"), ("train_val", "mentions both")])
def test_a_table_whose_split_is_unclear_is_named(root, name, message):
    paths = [
        save_csv(root / f"{stem}.csv", rows(SPLITS[part]))
        for stem, part in (("train", "train"), (name, "val"))
    ]
    with pytest.raises(UserError, match=message):
        read_own_images(paths, DEFAULT)


@pytest.mark.parametrize("form", ["csv", "jsonl", "by folder", "parquet"])
def test_the_layouts_of_hugging_face(tmp_path, form):
    for split, numbers in SPLITS.items():
        records = [
            {
                "file_name": f"{['cat', 'dog'][n % 2]}/{n:02}.jpg",
                "label": ["cat", "dog"][n % 2],
                "shape": SHAPES[n % 3],
            }
            for n in numbers
        ]
        if form == "parquet":
            images = [{"bytes": picture(n), "path": None} for n in numbers]
            table = pa.table(
                {"img": images, "label": [n % 2 for n in numbers], "shape": [r["shape"] for r in records]}
            )
            info = json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})
            parquet.write_table(
                table.replace_schema_metadata({"huggingface": info}),
                put(tmp_path / f"set/data/{split}-00000.parquet", b""),
            )
            continue
        for n, record in zip(numbers, records, strict=True):
            put(tmp_path / "set" / split / record["file_name"], picture(n))
            if form == "by folder":
                del record["label"]
        if form == "csv":
            save_csv(tmp_path / f"set/{split}/metadata.csv", [records[0], *(r.values() for r in records)])
        else:
            put(tmp_path / f"set/{split}/metadata.jsonl", map(json.dumps, records))
    source = read_own_images(tmp_path / "set", DEFAULT, scratch=tmp_path / "scratch")
    found = {
        s.image.read_bytes(): (s.split, source.classes[s.label], [source.concepts[s.concepts.argmax()].name])
        for s in source.samples
    }
    assert found == {picture(n): annotation for n, annotation in EXPECTED.items()}
    assert len({s.name for s in source.samples}) == 20


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        (lambda n: [n % 2, 0, 1], ["concept_0", "concept_2"]),
        (lambda n: list(np.array([n % 2, 0, 1])), ["concept_0", "concept_2"]),
        (lambda n: np.array([n % 2, 0, 1.0]), ["concept_0", "concept_2"]),
        (lambda n: ["has wings", "red"][1 - n % 2 :], ["has_wings", "red"]),
        (lambda n: {"wings": bool(n % 2), "tail": None if n == 3 else False, "red": True}, ["wings", "red"]),
    ],
)
def test_a_list_gives_a_concept_for_each_item(root, cell, names):
    found = said(read(root, shape=None, concepts=cell))
    assert (found[1][2], found[2][2]) == (names, names[1:])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"concepts": lambda n: [1] * (2 + n // 19)}, "row 21.*has 3 items"),
        ({"shape": None, "concepts": lambda n: "[]"}, "no concepts"),
        ({"marks": lambda n: [n % 2 * 7, 1]}, "--graded marks,"),
        ({"tags": lambda n: ["red", "red,round", "round"][n % 3]}, "--categorical tags"),
        ({"gene": lambda n: ["AA", "Aa", "aa", "Bb"][n % 4]}, "AA and Aa and aa"),
        ({"label": lambda n: ["1 0", "0 1"][n % 2]}, "is a list"),
        ({"concepts": lambda n: "[0 1 ... 1 0]"}, "not a whole, flat list"),
        ({"label": lambda n: np.eye(3, dtype=int)[n % 3]}, "is a list"),
        ({"label": lambda n: n % 4 - 1}, "row 2: the label is -1.*--label-minus-one"),
        ({"label": lambda n: "Aab"[n % 3]}, "'A' and 'a'.*--letter-case"),
        ({"label": lambda n: ["AaBb", "aabb", "AABB"][n % 3]}, "'AABB' and 'AaBb'.*--letter-case"),
        ({"label": lambda n: ["Polish", "polish", "dog"][n % 3]}, "'Polish' and 'polish'.*--letter-case"),
        ({"gene": lambda n: ["AaBb", "aabb", "AABB", "aaBB", "ccdd"][n % 5]}, "AABB and AaBb"),
        ({"label": lambda n: ["Mg", "Na", "Ca"][n % 3]}, "--not-missing Na or --missing Na"),
        ({"label": lambda n: ["EU", "NA", "AS"][n % 3]}, "--not-missing NA"),
        ({"label": lambda n: ["cat", "None", "dog"][n % 3]}, "--missing None"),
        ({"group": lambda n: ["Li", "Na", "Bo", "Ed"][n % 4]}, "'group' has 'Na'"),
        ({"ion": lambda n: ["Mg", "Na", "Ca"][n % 3]}, "'ion' has 'Na'"),
        ({"tooth": lambda n: ["present", "missing"][n % 2]}, "--not-missing missing"),
        ({"lesion_id": lambda n: f"HAM_{n // 2}"}, "--rename lesion_id=group"),
        ({"lesion_id": lambda n: n // 2}, "--rename lesion_id=group"),
    ],
)
def test_a_doubt_stops_it_with_the_remedy(root, columns, message):
    with pytest.raises(UserError, match=message):
        read(root, **columns)


@pytest.mark.parametrize(
    ("labels", "answers", "classes", "unlabelled"),
    [
        (["-1", "1"], {}, ["1", "-1"], 0),
        (["0", "1", "2", "-1"], {"label_minus_one": "unlabelled"}, ["0", "1", "2"], 5),
        (["0", "1", "2", "-1"], {"label_minus_one": "class"}, ["0", "1", "2", "-1"], 0),
        (["a", "b", "", "NA"], {}, ["a", "b"], 10),
        (["A", "a"], {"letter_case": "keep"}, ["A", "a"], 0),
        (["Cat", "cat", "dog"], {"letter_case": "ignore"}, ["cat", "dog"], 0),
        (["AaBb", "aabb", "AABB"], {"letter_case": "keep"}, ["AABB", "AaBb", "aabb"], 0),
        (["Mg", "Na", "Ca", "NA"], {"not_missing": ["Na"]}, ["ca", "mg", "na"], 5),
        (["Mg", "Na", "Ca", "Ca"], {"missing": ["Na"]}, ["ca", "mg"], 5),
        (["cat", "dog", "None", "null"], {"missing": ["None"]}, ["cat", "dog"], 10),
        (["None", "Mild", "Severe", "nan"], {}, ["mild", "none", "severe"], 5),
        (["yes", "no", "no", "NA"], {}, ["0", "1"], 5),
    ],
)
def test_classes_and_unlabelled_samples(root, labels, answers, classes, unlabelled):
    source = read(root, TableOptions(**answers), label=lambda n: labels[n % len(labels)])
    assert source.classes == classes
    assert [s.split for s in source.samples if s.label is None] == ["train"] * unlabelled


def test_kept_columns_and_folds_are_stored_and_are_no_concepts(root):
    columns = {
        "Site": lambda n: ["Oslo", "Lima"][n % 2],
        "fold": lambda n: n % 4,
        "wet": lambda n: "1?0"[n % 3],
    }
    shards = write(read(root, TableOptions(keep=["site"]), **columns), root / "out")
    everything, summary = shards.everything(), summarise(shards)
    for name, site, fold in zip(everything.names, *everything.columns.values(), strict=True):
        assert (site, fold) == (["oslo", "lima"][(n := int(name[-6:-4])) % 2], str(n % 4))
    assert (summary["splits"], set(shards.split("val").columns["fold"])) == ({"train": 15, "val": 5}, {"0"})
    shape, wet = summary["attributes"]
    assert (shape["kind"], list(shape["values"])) == ("categorical", ["irregular", "light_band", "round"])
    assert wet["unknown_rates"] == pytest.approx({"train": 5 / 15, "val": 2 / 5})


def test_a_test_split_may_stand_alone(root):
    assert write(read(root, TableOptions(split="test")), root / "out").splits == ("test",)


def test_own_embeddings_go_with_their_rows(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(20, 6))
    np.save(tmp_path / "x.npy", vectors)
    table = save_csv(tmp_path / "a.csv", rows(image=None))
    shards = write(read_own_features([table], [tmp_path / "x.npy"], DEFAULT), tmp_path / "out")
    train = shards.split("train")
    numbers = [int(name.removeprefix("row-")) for name in train.names]
    stored = [np.frombuffer(data[-24:], np.float32) for data in train.payloads(np.arange(len(train)))]
    assert np.array_equal(stored, vectors[numbers].astype(np.float32))
    assert train.labels.tolist() == [n % 2 for n in numbers]
    assert shards.manifest.features.std == pytest.approx(vectors[numbers].std(0), abs=1e-6)
    for array, message in ((vectors[:19], "20 rows.*has 19"), (np.array([{}] * 20), "numpy.save")):
        np.save(tmp_path / "x.npy", array)
        with pytest.raises(UserError, match=message):
            read_own_features([table], [tmp_path / "x.npy"], DEFAULT)


def test_relabelling_changes_what_the_table_gives_and_decodes_nothing(root, monkeypatch):
    split_of = {n: split for n, (split, *_) in EXPECTED.items()}
    before = write(read(root, split=split_of.get, wet=lambda n: n % 2, old=lambda n: 1), root / "before")
    changes = [["image", "label", "split", "shape", "new"]]
    changes += [[f"{n:02}.JPG", ["Bird", ""][n % 2], "val", ["round", "oval"][n % 2], "1"] for n in range(4)]
    monkeypatch.setattr("conceptry.shards.images.pixels.upright", None)
    options = TableOptions(drop=["old"], blank="unknown")
    source = read_relabelled(before, [save_csv(root / "b.csv", changes)], options)
    expected = {
        n: (split, label, present + ["wet"] * (n % 2)) for n, (split, label, present) in EXPECTED.items()
    }
    expected |= dict.fromkeys((0, 2), ("val", "bird", ["shape::round", "new"]))
    expected |= dict.fromkeys((1, 3), ("val", None, ["wet", "shape::oval", "new"]))
    assert (said(source), source.classes) == (expected, ["cat", "dog", "bird"])
    after = write(source, root / "after")
    everything = ShardSet(root / "after").everything()
    assert everything.payloads(np.arange(20)) == [picture(int(name[-6:-4])) for name in everything.names]
    assert [attribute["kind"] for attribute in summarise(after)["attributes"]] == [
        "categorical",
        "binary",
        "binary",
    ]


def test_work_grows_in_step_with_the_columns(root, monkeypatch):
    calls, name_key = Counter(), tables.name_key
    for width in (100, 1000):
        monkeypatch.setattr(
            tables, "name_key", lambda name, width=width: (calls.update([width]), name_key(name))[1]
        )
        assert (
            len(read(root, shape=None, **{f"c{at}": lambda n: n % 2 for at in range(width)}).concepts)
            == width
        )
    assert calls[1000] <= 10 * calls[100]
    with pytest.raises(UserError, match="past the limit of 50,000"):
        read_own_images(put(root / "wide.csv", ["image,label" + ",c" * 60_000]), DEFAULT)


def test_a_slip_in_a_list_spoils_only_its_row_and_bare_names_keep_their_spaces(root):
    source = read(
        root,
        shape=None,
        marks=lambda n: f"[{n % 2}, {'O' if n == 4 else 0}]",
        tags=lambda n: ["[long tail]", "[red]"][n % 2],
    )
    assert [concept.name for concept in source.concepts] == [
        "marks_0",
        "marks_1",
        "tags::long_tail",
        "tags::red",
    ]
    assert ["row 6: column 'marks_1' has 'O'" in problem for problem in source.problems] == [True]


def test_one_metadata_file_above_the_splits_folders(tmp_path):
    names = {n: f"{split}/{label}/{n:02}.jpg" for n, (split, label, _) in EXPECTED.items()}
    for n, name in names.items():
        put(tmp_path / name, picture(n))
    save_csv(tmp_path / "metadata.csv", rows(image=None, label=None, file_name=names.get))
    assert said(read_own_images(tmp_path, DEFAULT)) == EXPECTED


@pytest.mark.parametrize("change", [["shape", "irregular"], ["shape::irregular", "1"]])
def test_correcting_one_row_changes_nothing_else(root, change):
    source = read(root, TableOptions(val_fraction=0), grade=lambda n: n % 4, size=lambda n: n * 1.5)
    shards = write(source, root / "before")
    table = save_csv(
        root / "b.csv",
        [
            ["image", change[0], "grade", "size"],
            ["03.jpg", change[1], "0", "3"],
            ["other/04.jpg", change[1], "0", "3"],
        ],
    )
    after = read_relabelled(shards, [table], DEFAULT)
    assert after.concepts == list(shards.manifest.concepts)
    assert ["0 samples have the name 'other/04.jpg'" in problem for problem in after.problems] == [True]
    expected = {sample.name[-6:]: (sample.split, sample.concepts.tolist()) for sample in source.samples}
    expected["03.jpg"] = (expected["03.jpg"][0], [1, 0, 0, 0, 3])
    assert {
        sample.name[-6:]: (sample.split, sample.concepts.tolist()) for sample in after.samples
    } == expected


@pytest.mark.parametrize("words", [["Ca", "Mg", "Na"], ["K", "Na"], ["missing", "present"]])
def test_a_value_that_looks_like_a_gap_is_kept_on_request(root, words):
    cells = [*words, "N/A"]
    options = TableOptions(not_missing=["Na", "missing"])
    found = said(read(root, options, shape=lambda n: cells[n % len(cells)]))
    assert [found[n][2] for n in range(len(cells))] == [*([f"shape::{word.lower()}"] for word in words), []]


def test_a_kept_column_of_genotypes_keeps_its_case_on_request(root):
    genes = ["AA", "Aa", "aa"]
    with pytest.raises(UserError, match="'gene' has 'AA' and 'Aa'"):
        read(root, TableOptions(keep=["gene"]), gene=lambda n: genes[n % 3])
    source = read(root, TableOptions(keep=["gene"], letter_case="keep"), gene=lambda n: genes[n % 3])
    assert [sample.columns["gene"] for sample in source.samples[:3]] == genes
