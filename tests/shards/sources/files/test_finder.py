import pytest

from conceptry.shards.sources.columns import TableOptions
from conceptry.shards.sources.table import read_own_images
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
