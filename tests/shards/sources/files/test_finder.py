from unittest.mock import patch

import pytest

from conceptry.shards.sources.files import finder
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import put


def read(root, file_of, id_of, column="image"):
    for n in range(10):
        put(root / file_of(n), b"")
    rows = (f"{id_of(n)},{n % 2},{n % 3 // 2}" for n in range(10))
    return read_own_images(put(root / "t.csv", [f"{column},label,a", *rows]), TableOptions())


@pytest.mark.parametrize(
    ("file_of", "id_of"),
    [
        ("ISIC_{:04}.jpg".format, "ISIC_{:04}".format),
        ("photos/{}.JPEG".format, "Photos\\{}".format),
        ("1.2.840.{}.png".format, "1.2.840.{}".format),
        ("{:03}.png".format, str),
        ("{}.png".format, float),
        (lambda n: f"part_{n // 5}/x{n}.jpg", "x{}".format),
    ],
)
def test_an_id_finds_the_one_file_that_fits(tmp_path, file_of, id_of):
    put((tmp_path / file_of(0)).with_suffix(".json"), b"{}")
    found = [(sample.name, sample.image, sample.label) for sample in read(tmp_path, file_of, id_of).samples]
    assert found == [(file_of(n), tmp_path / file_of(n), n % 2) for n in range(10)]


@pytest.mark.parametrize(("folder", "other"), [("", "3.png"), ("images/", "masks/3.jpg")])
def test_an_id_that_fits_two_files_is_refused(tmp_path, folder, other):
    put(tmp_path / other, b"")
    with pytest.raises(UserError, match=f"'3' fits both .*{other}"):
        read(tmp_path, lambda n: f"{folder}{n}.jpg", str)


def test_a_column_of_ids_is_pointed_out(tmp_path):
    with pytest.raises(UserError, match="--rename image_id=image"):
        read(tmp_path, "x{}.jpg".format, "x{}".format, "image_id")


def test_many_tables_list_their_folder_of_images_once(tmp_path):
    for n in range(10):
        put(tmp_path / f"images/part/x{n}.jpg", b"")
    tables = [put(tmp_path / f"{n}.csv", ["image,label,a", f"x{n},{n % 2},{n % 3 // 2}"]) for n in range(10)]
    with patch.object(finder, "list_images", wraps=finder.list_images) as listed:
        source = read_own_images(tables, TableOptions(), tmp_path / "images")
    assert [sample.name for sample in source.samples] == [f"part/x{n}.jpg" for n in range(10)]
    assert listed.call_count == 1
