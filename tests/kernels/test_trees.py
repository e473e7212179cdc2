"""Tables that do not make trees are refused by the verifier, in a file, and by the native kernel."""

import msgpack
import numpy as np
import pytest
import xxhash

import graphrt
from graphrt import native
from graphrt.kernels.classical.trees import Forest
from tests.forests import edgy, random_forest, walk

rng = np.random.default_rng(0)
FOREST = random_forest(rng, 3, 4, 5, 2)
FAULTS = [
    ("children", (4, 1), 4, "cycle"),
    ("children", (4, 0), 0, "cycle"),
    ("children", (4, 0), 18, "out of range"),
    ("children", (4, 0), -19, "out of range"),
    ("roots", 1, 18, "out of range"),
    ("features", 2, -1, "out of range"),
    ("tests", 2, 6, "out of range"),
    ("columns", 2, 4, "out of range"),
]


def program_of(forest, dtype="float32"):
    b = graphrt.Builder()
    b.output("y", b.op("tree_ensemble", b.input("x", [None, None], dtype), **forest))
    return b.build()


def broken(name, index, value):
    table = FOREST[name].copy()
    table[index] = value
    return FOREST | {name: table}


@pytest.mark.parametrize(("name", "index", "value", "message"), FAULTS)
def test_a_file_with_a_broken_tree_is_refused(name, index, value, message, tmp_path):
    graphrt.save_program(program_of(FOREST), path := tmp_path / "forest.grt")
    fields = msgpack.unpackb(path.read_bytes())
    fields["program"]["ops"][0][3][name]["tensor"][2] = broken(name, index, value)[name].tobytes()
    data = msgpack.packb(fields)[:-16]
    path.write_bytes(data + xxhash.xxh3_128_digest(data))
    with pytest.raises(graphrt.GraphrtError, match=f"not a valid program.*tree_ensemble.*{message}"):
        graphrt.load(path)


@pytest.mark.skipif(not native.kernels, reason="The extension is not built.")
def test_the_native_kernel_checks_its_own_tables():
    from graphrt.cpu.direct.trees import packed

    shortened = [FOREST | {name: FOREST[name][:-1]} for name in Forest._fields[1:-1]]
    for tables in [*(broken(*fault[:3]) for fault in FAULTS), *shortened, FOREST | {"roots": np.int64([0])}]:
        with pytest.raises(ValueError, match="table|cycle"):
            packed(Forest(**tables), np.dtype("float32"), "sum")
    assert packed(Forest(**FOREST), np.dtype("float32"), "sum").run(np.zeros((9, 3), np.float32)) is NotImplemented


def test_too_few_features_are_an_error():
    with pytest.raises(graphrt.GraphrtError, match="at least 4 features"):
        graphrt.Model(program_of(FOREST)).run({"x": np.zeros((2, 3), np.float32)})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(dtype):
    forest, x = random_forest(rng, 21, 6, 3, 3, dtype), edgy(rng, 5003, 6).astype(dtype)
    one, three = (graphrt.Model(program_of(forest, dtype), threads=count) for count in (1, 3))
    y = one.run({"x": x})["y"]
    np.testing.assert_allclose(y[::100], walk(x[::100], forest), atol=1e-5 if dtype == "float32" else 1e-13)
    for rows in (slice(None), slice(None, None, -3), slice(7, 8), slice(0)):
        np.testing.assert_array_equal(three.run({"x": x[rows]})["y"], y[rows], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_trees_of_every_size_in_one_forest(dtype):
    """Small ones are swept and large ones walked. Each node's second child is the next node."""
    forest, x = random_forest(rng, 25, 4, 2, 1, dtype), edgy(rng, 75, 4).astype(dtype)
    forest["children"][:-1, 1] = np.arange(1, 150)
    forest["roots"] = np.arange(0, 150, 6, dtype=np.int32)
    y = graphrt.Model(program_of(forest, dtype), threads=1).run({"x": x})["y"]
    np.testing.assert_allclose(y, walk(x, forest), atol=1e-5)
