import gzip
import io
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from conceptry.shards.sources.files.archives import as_folder, is_archive
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import picture, put
from tests.utils.killing import killed_at


def tar_of(path, *members):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, kind, link in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = kind, link, 4 * (kind == tarfile.REGTYPE)
            tar.addfile(info, io.BytesIO(b"data"))
    return path


def unpack(path, scratch):
    with as_folder(path, scratch) as folder:
        return {
            str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    yield tmp_path / "scratch"
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archives_unpack_whole_and_not_when_cut(tmp_path, scratch, form):
    files = {f"top/{number}.png": picture(number, "PNG") for number in range(9)}
    for name, data in files.items():
        put(tmp_path / "files" / name, data)
    archive = tmp_path / shutil.make_archive(tmp_path / "download", form, tmp_path / "files")
    assert unpack(archive, scratch) == files
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(UserError, match=r"download (it|the archive) again"):
        unpack(archive, scratch)


def test_a_tar_cut_between_members_is_refused(tmp_path, scratch):
    archive = tar_of(tmp_path / "a.tar", ("a", tarfile.REGTYPE, ""), ("b", tarfile.LNKTYPE, "a"))
    assert unpack(archive, scratch) == {"a": b"data", "b": b"data"}
    archive.write_bytes(archive.read_bytes()[:1024])
    with pytest.raises(UserError, match="cut short"):
        unpack(archive, scratch)


@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped", "C:\\escaped"]
)
def test_no_member_lands_outside(tmp_path, scratch, name):
    name = name.format(scratch)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as bundle:
        bundle.writestr(name, "data")
    for archive in tmp_path / "a.zip", tar_of(tmp_path / "a.tar", (name, tarfile.REGTYPE, "")):
        with pytest.raises(UserError, match="outside"):
            unpack(archive, scratch)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_and_devices_are_refused(tmp_path, scratch, kind):
    archive = tar_of(tmp_path / "a.tar", ("way", kind, ".."), ("way/escaped", tarfile.REGTYPE, ""))
    with pytest.raises(UserError, match=r"link or device|outside"):
        unpack(archive, scratch)


def test_messages_name_the_archive_and_not_the_temporary_folder(tmp_path, scratch):
    archive = tar_of(tmp_path / "a.tar", ("list.txt", tarfile.REGTYPE, ""))
    with pytest.raises(UserError, match=r"a\.tar/list\.txt is odd"), as_folder(archive, scratch) as folder:
        raise UserError(f"{folder / 'list.txt'} is odd")


def test_what_is_not_an_archive_is_named(tmp_path, scratch):
    with pytest.raises(UserError, match="a web page"):
        unpack(put(tmp_path / "CUB_200_2011.tgz", ["<html>Sign in</html>"]), scratch)
    with pytest.raises(UserError, match="No such file"):
        unpack(tmp_path / "nothing", scratch)


def archive_of(path, members, **options):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as bundle:
            for name, data in members:
                bundle.writestr(name, data)
        return path
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def zip_without_flag(path, name):
    """`zipfile` flags every name but an ASCII one."""
    stand_in = "x" * len(name)
    return put(path, archive_of(path, [(stand_in, b"1")]).read_bytes().replace(stand_in.encode(), name))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_tars_joined_end_to_end_are_all_read(tmp_path, scratch, compress):
    parts = [archive_of(tmp_path / "a.tar", [("README", b"0"), (name, b"1")]).read_bytes() for name in "abc"]
    joined = put(tmp_path / "all.tar", b"".join(map(compress, parts)))
    assert unpack(joined, scratch) == {"README": b"0", "a": b"1", "b": b"1", "c": b"1"}
    for last in (parts[2][:100], parts[2][:1024], b"?" + parts[2][1:]):
        with pytest.raises(UserError, match="damaged or cut short"):
            unpack(put(joined, b"".join(map(compress, [*parts[:2], last]))), scratch)


def test_zips_joined_end_to_end_are_refused(tmp_path, scratch):
    parts = [archive_of(tmp_path / "a.zip", [(name, b"1")]).read_bytes() for name in ("a.csv", "b.csv")]
    joined = put(tmp_path / "all.zip", b"".join(parts))
    assert is_archive(joined)
    with pytest.raises(UserError, match="several zip archives"):
        unpack(joined, scratch)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", ["tar", "zip"])
@pytest.mark.parametrize("twin", ["d/é.json", "./d//é.json", "d\\é.json", "d/e\u0301.json"])
def test_no_member_replaces_another(tmp_path, scratch, suffix, twin):
    path, litter = tmp_path / f"a.{suffix}", [(".DS_Store", b"1"), (".DS_Store", b"2")]
    assert unpack(archive_of(path, [("d/é.json", b"1"), (twin, b"1"), *litter]), scratch)["d/é.json"] == b"1"
    with pytest.raises(UserError, match=r"\.json' twice"):
        unpack(archive_of(path, [("d/é.json", b"1"), (twin, b"2")]), scratch)


def test_a_link_to_a_file_of_the_archive_is_that_file(tmp_path, scratch):
    links = [("cat/a", tarfile.SYMTYPE, "b"), ("cat/b", tarfile.SYMTYPE, "../blob")]
    tar = tar_of(tmp_path / "a.tar", *links, ("blob", tarfile.REGTYPE, ""))
    assert unpack(tar, scratch) == dict.fromkeys(["cat/a", "cat/b", "blob"], b"data")
    link = zipfile.ZipInfo("cat/a")
    link.external_attr = stat.S_IFLNK << 16
    bundle = archive_of(tmp_path / "a.zip", [(link, b"../blob"), ("blob", b"data")])
    assert unpack(bundle, scratch) == dict.fromkeys(["cat/a", "blob"], b"data")
    with pytest.raises(UserError, match="'loop', a link"):
        unpack(tar_of(tar, ("loop", tarfile.SYMTYPE, "loop")), scratch)


def test_utf8_names_in_a_zip_need_no_flag(tmp_path, scratch):
    assert unpack(zip_without_flag(tmp_path / "a.zip", "bénin/1".encode()), scratch) == {"bénin/1": b"1"}


def test_names_in_a_legacy_encoding_are_refused_with_a_command_that_reads_them(tmp_path, scratch):
    bundle = zip_without_flag(tmp_path / "a.zip", "良性/1".encode("gbk"))
    for archive in bundle, archive_of(tmp_path / "a.tar", [("良性/1", b"1")], encoding="gbk"):
        with pytest.raises(UserError, match="a name that is not UTF-8") as refusal:
            unpack(archive, scratch)
        command = str(refusal.value).splitlines()[-1].replace("python", sys.executable, 1)
        subprocess.run(["sh", "-c", command], cwd=tmp_path, check=True)
        (tmp_path / "unpacked/良性/1").unlink()


def test_a_compressed_table_is_no_archive(tmp_path):
    tar = gzip.compress(archive_of(tmp_path / "a.tar", [("t.csv", b"a,b")]).read_bytes())
    assert all(is_archive(put(tmp_path / name, tar)) for name in ("a.tar.gz", "a.tgz", "a.gz"))
    assert not any(is_archive(put(tmp_path / name, gzip.compress(b"a,b"))) for name in ("t.csv.gz", "t.gz"))
    assert not is_archive(archive_of(tmp_path / "t.zip", [("t.csv", b"a,b")]))


def test_a_time_limit_leaves_nothing_unpacked(tmp_path):
    archive = tar_of(tmp_path / "a.tar", ("a/b", tarfile.REGTYPE, ""))
    killed_at(signal.SIGTERM, Path, "read_bytes", lambda: unpack(archive, tmp_path))
    assert list(tmp_path.iterdir()) == [archive]
