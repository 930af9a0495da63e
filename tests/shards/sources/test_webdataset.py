import gzip
import io
import json
import tarfile

import numpy as np
import pytest

from conceptry.shards.sources.webdataset import read_webdataset
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import content, labelled, picture, put


def encoded(value):
    if isinstance(value, np.ndarray):
        np.save(buffer := io.BytesIO(), value)
        return buffer.getvalue()
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def write_tar(path, members_of, numbers=range(10)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            for extension, value in {"jpg": picture(number), **members_of(number)}.items():
                info = tarfile.TarInfo(f"./v1.0/{number:03d}.{extension}")
                info.size = len(data := encoded(value))
                tar.addfile(info, io.BytesIO(data))
    return path


def read(path, table=None, **options):
    return read_webdataset(path, TableOptions(**options), path.parent, table)


def vector(number):
    return [number % 2, number % 3 // 2]


FORMS = {
    "list": lambda n: {"cls": n % 2, "json": {"concepts": vector(n), "width": 12}},
    "named": lambda n: {"json": {"label": n % 2, "concepts": dict(zip("ab", vector(n), strict=True))}},
    "flat": lambda n: {"json": {"label": n % 2, "a": bool(vector(n)[0]), "b": vector(n)[1]}},
    "array": lambda n: {"cls": n % 2, "concepts.npy": np.float32(vector(n)), "extra.pyd": b"never opened"},
    "text": lambda n: {"cls": n % 2, "concepts.txt": b"%d %d" % tuple(vector(n))},
}


@pytest.mark.parametrize("form", FORMS)
def test_labels_come_from_the_members_and_splits_from_the_tars_names(tmp_path, form):
    tars = {"birds-train-000": range(10), "validation/000": range(10, 13), "test": range(13, 16)}
    for stem, numbers in tars.items():
        write_tar(tmp_path / f"tars/{stem}.tar", FORMS[form], numbers)
    _, _, samples, images, problems = content(read(tmp_path / "tars"))
    assert samples == {
        f"{stem}/v1.0/{n:03d}": (str(n % 2), split, vector(n))
        for (stem, numbers), split in zip(tars.items(), ["train", "val", "test"], strict=True)
        for n in numbers
    }
    assert (images["test/v1.0/014"], problems) == (picture(14), [])


def test_a_compressed_tar_equals_a_plain_one(tmp_path):
    plain = write_tar(tmp_path / "all.tar", FORMS["list"])
    packed = put(tmp_path / "all.tar.gz", gzip.compress(plain.read_bytes()))
    assert content(read(packed)) == content(read(plain))
    assert {sample.split for sample in read(packed).samples} == {"train", "val", "test"}


def test_a_table_supplies_what_the_tars_lack(tmp_path):
    tar = write_tar(tmp_path / "all.tar", lambda n: {"cls": n % 2})
    with pytest.raises(UserError, match="--table"):
        read(tar)
    by_class = read(tar, put(tmp_path / "classes.csv", ["label,odd", "1,yes", "0,no"]))
    rows = ["image,label,odd", *(f"v1.0/{n:03d}.jpg,{n % 2},{n % 2}" for n in range(10))]
    assert content(read(tar, put(tmp_path / "rows.csv", rows))) == content(by_class)
    assert labelled(by_class)["all/v1.0/003"][::2] == ("1", [1])
    problems = read(tar, put(tmp_path / "rows.csv", [*rows[:-1], "gone,1,1"])).problems
    assert "row 11: 0 samples have the key 'gone'" in problems[0]
    assert "sample v1.0/009: has no row" in problems[1]


def test_bad_samples_are_reported_together(tmp_path):
    def members(n):
        return {"cls": n % 2, "json": {"concepts": vector(n), "split": "train"}}

    bad = {
        1: {"json": b"{"},
        2: {"png": picture(2, "PNG")},
        3: {"concepts.npy": np.array([{}])},
        4: {"json": {"concepts": [1], "split": "train"}},
        5: {"json": {"concepts": [1, 0], "split": "later"}},
    }
    source = read(write_tar(tmp_path / "all.tar", lambda n: members(n) | bad.get(n, {}), range(15)))
    assert [problem.partition("sample v1.0/")[2][:3] for problem in source.problems] == [
        f"00{n}" for n in bad
    ]
    assert len(source.samples) == 10


def test_a_tar_cut_at_a_header_is_refused(tmp_path):
    path = write_tar(tmp_path / "all.tar", FORMS["list"])
    with tarfile.open(path) as tar:
        cut = tar.getmembers()[-3].offset
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(UserError, match="cut short"):
        read(path)


def write_members(path, members):
    with tarfile.open(path, "w") as tar:
        for name, value in members:
            info = tarfile.TarInfo(name)
            info.size = len(data := encoded(value))
            tar.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize(
    "names",
    [
        ("scan{}.v2.png", "scan{}.v2.cls", "scan{}.v2.json"),
        ("1.2.840.{}.png", "1.2.840.{}.cls", "1.2.840.{}.json"),
        ("{}.input.png", "{}.output.cls", "{}.meta.json"),
    ],
)
def test_names_with_dots_are_paired_up(tmp_path, names):
    members = [
        (name.format(n), value)
        for n in range(10)
        for name, value in zip(names, (picture(n, "PNG"), n % 2, {"concepts": vector(n)}), strict=True)
    ]
    source = read(write_members(tmp_path / "all.tar", members))
    found = {s.image(): (s.label, s.concepts.tolist()) for s in source.samples}
    assert (found, source.problems) == ({picture(n, "PNG"): (n % 2, vector(n)) for n in range(10)}, [])


def test_a_tars_name_and_folder_must_agree_on_its_split(tmp_path):
    write_tar(tmp_path / "tars/train/train-0.tar", FORMS["list"])
    write_tar(tmp_path / "tars/test/train-0.tar", FORMS["list"], range(10, 14))
    with pytest.raises(UserError, match=r"names both test and train\. Pass --split-names use"):
        read(tmp_path / "tars")
    samples = read(tmp_path / "tars", split_names="use").samples
    assert [sample.split for sample in samples if sample.name.startswith("test/")] == ["test"] * 4
    assert read(tmp_path / "tars", split_names="ignore").protocol["test_fraction"] == 0.2


@pytest.mark.parametrize("pattern", ["train-*.tar", "train-{0..1}.tar"])
def test_a_pattern_names_several_tars(tmp_path, pattern):
    for number, stem in enumerate(["train-0", "train-1", "other"]):
        write_tar(tmp_path / f"{stem}.tar", FORMS["list"], range(10 * number, 10 * number + 10))
    assert len(read(tmp_path / pattern).samples) == 20
    with pytest.raises(UserError, match=r"no tar at .*train-2"):
        read(tmp_path / "train-{0..2}.tar")


@pytest.mark.parametrize(("label", "message"), [(-1, "--label-minus-one"), (b"[1 0 0]", "is a list")])
def test_a_doubtful_cls_member_stops_it(tmp_path, label, message):
    tar = write_tar(tmp_path / "all.tar", lambda n: FORMS["list"](n) | ({"cls": label} if n > 7 else {}))
    with pytest.raises(UserError, match=message):
        read(tar)


def test_a_mask_is_not_taken_for_an_unlabelled_image(tmp_path):
    tar = write_tar(tmp_path / "all.tar", lambda n: FORMS["list"](n) | {"mask.png": picture(n, "PNG")})
    with pytest.raises(UserError, match=r"has 2 images instead of one .*\.mask\.png.*--drop"):
        read(tar)
    assert content(read(tar, drop=[".mask.png"])) == content(read(write_tar(tar, FORMS["list"])))


def members_of(numbers, key="s{}", image="jpg"):
    return [
        (f"{key.format(n)}.{extension}", value)
        for n in numbers
        for extension, value in {image: picture(n), "json": {"label": n % 2, "concepts": vector(n)}}.items()
    ]


def test_folders_inside_a_tar_are_its_splits_or_a_question(tmp_path):
    members = members_of(range(10), "train/{}") + members_of(range(10, 14), "test/{}")
    samples = read(write_members(tmp_path / "all.tar", members)).samples
    assert {sample.name for sample in samples if sample.split == "test"} == {
        f"all/test/{n}" for n in range(10, 14)
    }
    with pytest.raises(UserError, match="names both test and train"):
        read(write_members(tmp_path / "train.tar", members))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_tars_joined_end_to_end_give_all_their_samples(tmp_path, compress):
    parts = [write_members(tmp_path / "a.tar", members_of(range(n, n + 10))).read_bytes() for n in (0, 10)]
    source = read(put(tmp_path / "all.tar", b"".join(map(compress, parts))))
    assert {sample.image() for sample in source.samples} == set(map(picture, range(20)))


@pytest.mark.parametrize(
    ("member", "fault"),
    [
        (("s0.json", {"label": 1, "concepts": [0, 0]}), "'s0.json' occurs twice"),
        (("./s0.JPG", picture(99)), "'s0.jpg' occurs twice"),
        (("s0.cls", 1), "both '1' and '0' as its label"),
        (("s0.concepts.txt", b"1 0"), "both '1' and '0' as its concept_0"),
        (("s0.second", picture(99)), "has 2 images"),
        (("stray", b"text"), "sample stray: has 0 images"),
        (("s0.label", "bénin".encode("cp1252")), "the byte 0xe9 is not valid utf-8"),
    ],
    ids=range(7),
)
def test_no_member_wins_over_another_or_goes_unnoticed(tmp_path, member, fault):
    litter = [("README.md", b"text"), ("._s1.jpg", b""), ("s1.txt", b"a caption"), *members_of([1])]
    (problem,) = read(write_members(tmp_path / "a.tar", [*members_of(range(12)), *litter, member])).problems
    assert fault in problem


def test_an_unknown_member_is_refused_until_it_is_dropped(tmp_path):
    tar = write_tar(tmp_path / "all.tar", lambda n: FORMS["list"](n) | {"patient": b"P%d" % (n // 2)})
    with pytest.raises(UserError, match=r"pass --drop \.patient"):
        read(tar)
    assert len(read(tar, drop=[".patient"]).samples) == 10


def test_links_odd_extensions_and_a_named_encoding_are_read(tmp_path):
    labels = [(f"s{n}.cls", ["良性", "恶性"][n % 2].encode("gbk")) for n in range(10)]
    path = write_members(tmp_path / "tars.bin", members_of(range(10), image="image") + labels)
    with tarfile.open(path, "a") as tar:
        for extension in ("image", "cls", "json"):
            link = tarfile.TarInfo(f"copy.{extension}")
            link.type, link.linkname = tarfile.LNKTYPE, f"s3.{extension}"
            tar.addfile(link)
    source = read_webdataset(tmp_path, TableOptions(encoding="gbk"), tmp_path)
    found = {s.name: (s.image(), source.classes[s.label]) for s in source.samples}
    assert (len(found), found["tars.bin/copy"]) == (11, (picture(3), "恶性"))


def test_an_archive_of_another_kind_among_the_tars_is_named(tmp_path):
    write_tar(tmp_path / "tars/0.tar", FORMS["list"])
    put(tmp_path / "tars/1.tar.zst", b"\x28\xb5\x2f\xfd")
    with pytest.raises(UserError, match=r"1\.tar\.zst is .* not a tar"):
        read(tmp_path / "tars")


@pytest.mark.parametrize("entry", ["group", "patient_id"])
def test_people_named_in_the_json_stay_in_one_split(tmp_path, entry):
    def members(n):
        return {"cls": n % 2, "json": {"concepts": vector(n), entry: f"P{n // 4:02}"}}

    tar = write_tar(tmp_path / "all.tar", members, range(40))
    rows = ["image,label,odd", *(f"v1.0/{n:03d},{n % 2},{n % 2}" for n in range(40))]
    for table in [None, put(tmp_path / "rows.csv", rows)] if entry == "group" else [None]:
        assert len({(int(s.name[-3:]) // 4, s.split) for s in read(tar, table).samples}) == 10
