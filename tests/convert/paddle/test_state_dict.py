import os
import pickle

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.cli import main
from graphrt.convert.paddle import read_state_dict
from tests.convert.paddle.files import DATA, FORMATS


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def read(tmp_path):
    def read(value, protocol=4):
        (tmp_path / "m.pdparams").write_bytes(value if isinstance(value, bytes) else pickle.dumps(value, protocol))
        return read_state_dict(tmp_path / "m.pdparams")

    return read


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize(("file", "prefix"), [("model.pdparams", ""), ("nested.pdparams", "model.")])
def test_convert_makes_a_checkpoint_of_what_paddle_saved(format_, file, prefix, tmp_path):
    folder = DATA / f"state_dict_{format_}"
    assert main(["convert", str(folder / file), "-o", str(tmp_path / "m.safetensors")]) == 0
    got, expected = graphrt.load_combine(tmp_path / "m.safetensors"), np.load(folder / "expected.npz")
    assert got.keys() == {prefix + key for key in expected} | ({"extra.0"} if prefix else set())
    for key, want in expected.items():
        array = got[prefix + key]
        assert array.dtype.name == want.dtype.name.replace("uint16", "bfloat16")
        assert (array.shape, array.tobytes()) == (want.shape, want.tobytes())


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_arrays_keep_their_values_in_any_order_of_bytes_and_axes(read, protocol):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    want = {"columns": np.asfortranarray(x), "big": x.astype(">f4"), "none": x[:0], "scalar": np.array(2**40 + 1)}
    np.testing.assert_equal(read(want | {"step": 3, "loss": np.float32(1)}, protocol), want)


def test_pieces_are_joined_and_a_bare_tensor_is_read(read):
    x = np.arange(6.0)
    pieces = {"w@@.0": x[:4], "w@@.1": x[4:]}
    info = {"UnpackBigParamInfor@@": {"w": {"OriginShape": (2, 3), "slices": list(pieces)}}}
    got = read(pieces | info | {"bare": [Call(eval, "data", {"data": x})]})
    np.testing.assert_equal(got, {"w": x.reshape(2, 3), "bare.0": x})


def test_nothing_in_a_pickle_runs(read, tmp_path):
    mark = tmp_path / "mark"
    for call in (Call(os.mkdir, str(mark)), Call(eval, f"open({str(mark)!r}, 'w')", {}), Call(np.save, str(mark), 1)):
        with pytest.raises(GraphrtError, match="run code"):
            read({"w": np.ones(2), "extra": call})
    assert [path.name for path in tmp_path.iterdir()] == ["m.pdparams"]


def test_what_is_not_a_state_dict_is_refused(read):
    endless = {"w": np.ones(1)}
    endless["again"] = endless
    for value, message in [
        ([np.ones(2)], "does not hold a dict"),
        ({"step": 1}, "no tensors"),
        ({"w": np.array([None])}, "'w' has the dtype object"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "Two of its tensors have the key 'a.b'"),
        (endless, "contains itself"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            read(value)


def test_every_truncation_is_an_error_that_names_the_file(read):
    whole = pickle.dumps({"w": np.ones(2)}, 4)
    for length in range(len(whole)):
        with pytest.raises(GraphrtError, match="m.pdparams"):
            read(whole[:length])
