import pickle

import numpy as np
import pytest

from conceptry.shards.sources.benchmarks.pickles import load_pickle
from conceptry.utils.errors import UserError
from tests.shards.sources.trees import put


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_and_arrays_come_back(tmp_path, protocol):
    grid = np.arange(6).reshape(2, 3)
    arrays = [
        grid.astype(np.uint8) + 200,
        np.asfortranarray(grid / 2),
        grid.astype(">i4"),
        np.array(["a", "bc"]),
    ]
    content = {b"arrays": arrays, "codes": np.array(["x", "y"], object), "number": np.int64(7)}
    loaded = load_pickle(put(tmp_path / "a.pkl", pickle.dumps(content, protocol)))
    assert [array.tolist() for array in loaded.pop("arrays")] == [array.tolist() for array in arrays]
    assert loaded == {"codes": ["x", "y"], "number": 7}


def test_an_array_as_python_2_wrote_it(tmp_path):
    data = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x03\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        b"K\x00tb\x89U\x03\x00\x80\xfftbs."
    )
    assert load_pickle(put(tmp_path / "train", data))["data"].tolist() == [0, 128, 255]


def test_a_pickle_cannot_call_anything(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    for content in MakesAFile(), np.array([MakesAFile()], object):
        with pytest.raises(UserError, match=r"asks for _?io\.open"):
            load_pickle(put(tmp_path / "a.pkl", pickle.dumps(content)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("data", [b"", b"id,path\n", pickle.dumps(list(range(99)))[:-9]])
def test_damage_gives_a_message(tmp_path, data):
    with pytest.raises(UserError, match="Cannot read the pickle"):
        load_pickle(put(tmp_path / "a.pkl", data))
