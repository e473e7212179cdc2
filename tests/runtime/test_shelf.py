"""A large model's weights are in memory once, and owe nothing to the file that they came from."""

import errno
import gc
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphrt
from graphrt import native
from graphrt.formats import shelf
from graphrt.kernels.arrays import basics
from tests.convert.paddle.files import DATA

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's account of memory")
needs_native = pytest.mark.skipif(not native.kernels, reason="The native kernels are not built")

IDS = np.array([[0, 8190, -1], [4000, 17, 4000]])


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    shapes = {"table": (8191, 256), "up": (256, 4500), "down": (4500, 256)}
    return {name: rng.standard_normal(shape, np.float32) / 16 for name, shape in shapes.items()}


def expected(weights):
    table, up, down = (array.astype(float) for array in weights.values())
    return np.maximum(table[IDS] @ up, 0) @ down @ table.T


def write(folder, weights, form):
    """The embedding is tied to the last product, which reads it transposed."""
    nodes = [
        ("Gather", ["table", "ids"], ["x"]),
        ("MatMul", ["x", "up"], ["wide"]),
        ("Relu", ["wide"], ["positive"]),
        ("MatMul", ["positive", "down"], ["h"]),
        ("Transpose", ["table"], ["head"]),
        ("MatMul", ["h", "head"], ["y"]),
    ]
    graph = helper.make_graph(
        [helper.make_node(*node) for node in nodes],
        "decoder",
        [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [None, None])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 3)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model, path = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "m.onnx"
    if form == "grt":
        graphrt.load(model).save(path := folder / "m.grt")
    elif form == "bytes":
        return model.SerializeToString()
    else:
        onnx.save(model, path, save_as_external_data=form == "external", location="m.data")
    return path


def resident(array):
    """The bytes in memory of the mapping that `array` lies in."""
    pattern = r"^(\w+)-(\w+) .*?^Rss: +(\d+)"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return next(int(kb) * 1024 for low, high, kb in mappings if int(low, 16) <= array.ctypes.data < int(high, 16))


def assert_right(model, weights):
    np.testing.assert_allclose(model.run({"ids": IDS})["y"], expected(weights), atol=1e-5)
    for name, array in weights.items():
        np.testing.assert_array_equal(model.params[name], array)


def shelved(path):
    model = graphrt.load(path, device="cpu")
    if not shelf.place_of(model.params["down"]):
        assert shelf._new_file(2**28) is None
        pytest.skip("No temporary folder is on a disk with room")
    return model


@pytest.mark.parametrize("form", ["inline", "external", "grt"])
def test_the_source_may_be_overwritten_cut_short_and_deleted(tmp_path, weights, form):
    path = write(tmp_path, weights, form)
    models = [shelved(path) for _ in range(3)]
    largest = max(tmp_path.iterdir(), key=os.path.getsize)
    with largest.open("r+b") as file:
        file.write(bytes(os.path.getsize(largest)))
    assert_right(models[0], weights)
    os.truncate(largest, 0)
    assert_right(models[1], weights)
    shutil.rmtree(tmp_path)
    assert_right(models[2], weights)


@needs_native
@pytest.mark.parametrize("form", ["inline", "external", "grt"])
def test_originals_and_unused_rows_stay_out_of_memory(tmp_path, weights, form, monkeypatch):
    from graphrt.cpu.direct import matrices

    model, peaks = shelved(write(tmp_path, weights, form)), []
    monkeypatch.setattr(matrices, "_PIECE", 2**18)
    monkeypatch.setattr(matrices, "let_go", lambda piece: (peaks.append(resident(piece)), shelf.let_go(piece)))
    for _ in range(2):
        model.run({"ids": np.arange(0, 8191, 20)[None]})
    assert resident(model.params["table"]) == 0
    assert 0 < max(peaks) < weights["table"].nbytes * 0.7
    assert_right(model, weights)
    assert resident(model.params["table"]) >= sum(array.nbytes for array in weights.values())


@needs_native
def test_plans_share_packed_weights_and_free_them(tmp_path, weights):
    from graphrt.cpu.direct.matrices import _SHARED

    gc.collect()
    before, descriptors = len(_SHARED), len(os.listdir("/proc/self/fd"))
    model = shelved(write(tmp_path, weights, "inline"))
    for fetch in (["y"], ["y", "h"], ["h"]):
        model.run({"ids": IDS}, fetch)
    assert len(_SHARED) == before + 3
    model.params["up"] = -weights["up"]
    assert_right(model, weights | {"up": -weights["up"]})
    del model
    gc.collect()
    assert (len(_SHARED), len(os.listdir("/proc/self/fd"))) == (before, descriptors)


def test_nothing_of_a_model_in_memory_reaches_the_disk(tmp_path, weights, monkeypatch):
    monkeypatch.setenv("GRAPHRT_CACHE", str(tmp_path))
    monkeypatch.setattr(shelf, "_new_file", lambda _: pytest.fail("A file was made"))
    data = write(tmp_path, weights, "bytes")
    assert_right(graphrt.load(data, "cpu"), weights)
    model = graphrt.load(onnx.load_from_string(data), "cpu", executor="compiled")
    model.run({"ids": IDS}, ["x"])
    assert not list(tmp_path.rglob("*.*"))
    graphrt.save_program(model.program, tmp_path / "m.grt")
    graphrt.run_program(graphrt.load_program(tmp_path / "m.grt"), {"ids": IDS}, model.params, "cpu", fetch=["x"])
    assert list(tmp_path.rglob("*.segment"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forking_and_pickling(tmp_path, weights):
    model, want = shelved(write(tmp_path, weights, "inline")), expected(weights)
    if not (child := os.fork()):
        try:
            os._exit(int(not np.allclose(model.run({"ids": IDS})["y"], want, atol=1e-5)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_right(pickle.loads(pickle.dumps(model)), weights)


@pytest.mark.parametrize("trouble", ["off", "no folder", "full disk"])
def test_without_a_disk_the_weights_go_into_memory(tmp_path, weights, monkeypatch, trouble):
    path, pwrite = write(tmp_path, weights, "grt"), os.pwrite

    def fills_up(descriptor, data, offset):
        if offset > 2**20:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data, offset)

    if trouble == "full disk":
        monkeypatch.setattr(os, "pwrite", fills_up)
    else:
        monkeypatch.setenv("GRAPHRT_WEIGHTS_DIR", "off" if trouble == "off" else str(tmp_path / "missing"))
    model = graphrt.load(path, device="cpu")
    assert not any(map(shelf.place_of, model.params.values()))
    assert_right(model, weights)


@needs_native
def test_rows_are_read_only_from_the_right_file_and_within_it(tmp_path, weights):
    table = shelved(write(tmp_path, weights, "inline")).params["table"]
    place, read = shelf.place_of(table), native.kernels.read_rows
    np.testing.assert_array_equal(basics.take(table[3:], IDS[1].astype("int32"), 0), weights["table"][3:][IDS[1]])
    assert read(table, IDS[0], *place) is not NotImplemented
    for indices in ([8191], [-8192], [-(2**63)]):
        assert read(table, np.array(indices), *place) is NotImplemented
    for wrong in ({"descriptor": -1}, {"inode": place.inode + 1}, {"offset": -1}, {"offset": 2**62}):
        assert read(table, IDS[0], *place._replace(**wrong)) is NotImplemented


def test_paddle_weights_are_shelved(monkeypatch):
    if shelf._new_file(2**28) is None:
        pytest.skip("No temporary folder is on a disk with room")
    path = next(path for path in sorted(DATA.rglob("*.pdiparams")) if path.stat().st_size)
    plain = graphrt.load(path.with_suffix("")).params
    monkeypatch.setattr(shelf, "SMALLEST_MODEL", 0)
    monkeypatch.setattr(shelf, "_SMALLEST_TENSOR", 1)
    monkeypatch.setattr(shelf, "_WORTH_ALIGNING", 0)
    params = graphrt.load(path.with_suffix("")).params
    assert params and all(map(shelf.place_of, params.values()))
    np.testing.assert_equal(params, plain)
