import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import graphrt
from tests.programs import dense, dense_reference

X = np.arange(6, dtype="float32").reshape(2, 3)


def passing(*inputs, **options):
    """Save same.grt, which returns each (name, shape, dtype) input under its own name."""
    b = graphrt.Builder()
    for name, shape, dtype in inputs:
        b.output(name, b.input(name, shape, dtype, **options))
    graphrt.Model(b.build()).save("same.grt")


def results():
    with np.load("out.npz") as file:
        return dict(file)


@pytest.mark.parametrize("given", ["named.npz", "bare.npz", "x=x.npy", "x.npy", "a=b.NPZ", "x=c=d.npy"])
def test_inputs_come_from_files(cli, given):
    np.savez_compressed("named.npz", x=np.asfortranarray(X, ">f8"))
    np.savez("bare.npz", X)
    Path("a=b.NPZ").write_bytes(Path("named.npz").read_bytes())
    np.save("c=d.npy", X)
    assert cli("run dense.grt -o out.npz --inputs", given).out.startswith("y  float32[2, 4]  ")
    np.testing.assert_allclose(results()["y"], dense_reference(X, dense()[1]), rtol=1e-5)


def test_inner_values_are_fetched_in_the_order_asked(cli):
    cli("run dense.grt --inputs x.npy --fetch linear --fetch x --no-optimize -o out.npz")
    assert list(results()) == ["linear", "x"]
    np.testing.assert_allclose(results()["linear"], X @ dense()[1]["w"] + dense()[1]["b"], rtol=1e-5)


def test_any_name_survives(cli):
    names = ["file", "allow_pickle", "a/b:0", "../up", "/root", "dir/", "é 名", "a\\b", "\x1b[2J\n", "k=v", "w.npy"]
    passing(*((name, [], "int64") for name in names))
    with zipfile.ZipFile("in.npz", "w") as archive:
        for number, name in enumerate(names):
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, 2**60 + number)
    assert len(cli("run same.grt --inputs in.npz -o out.npz").out.splitlines()) == len(names)
    assert list(results().items()) == [(name, 2**60 + number) for number, name in enumerate(names)]


def test_a_name_that_a_zip_file_would_cut_is_refused(cli):
    passing(("a\0b", [], "int64"))
    cli("run same.grt --random -o out.npz", error=r"cannot hold the name 'a\x00b'")
    assert not Path("out.npz").exists()


@pytest.mark.parametrize(("dtype", "wide"), [("bfloat16", "float32"), ("float8_e4m3fn", "float32"), ("int4", "int8")])
def test_a_dtype_that_numpy_lacks_is_widened_both_ways(cli, dtype, wide):
    passing(("x", [3], dtype))
    np.savez("raw.npz", x=np.array([1, -2, 7]).astype(getattr(ml_dtypes, dtype)))
    assert f"no {dtype}, so 'x' is stored as {wide}" in cli("run same.grt --inputs raw.npz -o wide.npz").err
    cli("run same.grt --inputs wide.npz -o out.npz")
    np.testing.assert_array_equal(results()["x"], np.array([1, -2, 7], wide), strict=True)


def test_a_sequence_is_an_array_for_each_item(cli):
    passing(("s", None, "float32"), sequence=True, optional=True)
    np.savez("in.npz", **{"s[1]": X[0], "s[0]": X})
    cli("run same.grt --inputs in.npz -o out.npz")
    assert {name: array.tolist() for name, array in results().items()} == {"s[0]": X.tolist(), "s[1]": [0, 1, 2]}
    cli("run same.grt -o out.npz")
    assert results() == {}


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ("--random", [(1, 3), (1, 32), (1, 32)]),
        ("--shape batch=4 --shape ids=4x7", [(4, 3), (4, 7), (1, 7)]),
        ("--shape length=5 --shape mask:0=2", [(1, 3), (1, 5), (2, 5)]),
        ("--random --inputs x=x.npy", [(2, 3), (2, 32), (1, 32)]),
    ],
)
def test_random_inputs_follow_the_dims_that_are_known(cli, flags, shapes):
    passing(("x", ["batch", 3], "float32"), ("ids", ["batch", "length"], "int64"), ("mask", [None, "length"], "bool"))
    assert f"Random input ids: int64{list(shapes[1])}" in cli(f"run same.grt -o out.npz {flags}").err
    assert [array.shape for array in results().values()] == shapes
    assert set(results()["ids"].flat) <= {0, 1}


def test_the_seed_fixes_random_inputs(cli):
    first, again, other = (cli(f"run dense.grt --random --fetch x --seed {seed}").out for seed in (1, 1, 2))
    assert first == again != other


def test_a_long_result_is_summed_up(cli):
    passing(("x", None, None))
    np.save("x.npy", [*range(9), np.nan, np.inf])
    assert cli("run same.grt --inputs x.npy").out == "x  float64[11]  min 0, mean 4, max 8, 2 not finite\n"
    cli("run same.grt --random", error="does not declare the shape of input 'x'")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "takes x: float32[batch, 3]. Give --inputs FILE.npz, or --random"),
        ("--inputs absent.npz", "Cannot read absent.npz: No such file"),
        ("--inputs z=x.npy", "no input 'z'. It has: 'x'"),
        ("--inputs x.npy x=x.npy", "'x' is given twice"),
        ("--inputs x=in.npz", "in.npz is not an .npy file"),
        ("--inputs dense.grt", "dense.grt is not an .npz file"),
        ("--inputs objects.npz", "objects.npz holds Python objects"),
        ("--inputs text.npy", "not a regular array of numbers"),
        ("--inputs short.npz", "short.npz is cut short"),
        ("--inputs short.npy", "short.npy is cut short"),
        ("--inputs x.npy --fetch lineer", "Close names: 'linear'"),
        ("--inputs in.npz -o in.npz", "this command reads it"),
        ("--inputs x.npy -o dense.grt", "end the name in .npz"),
        ("--inputs x.npy -o absent/out.npz", "Create its folder"),
        ("--inputs x.npy --shape batch=5", "cannot be both 5 and 2"),
        ("--shape x=2,4", "cannot be both 3 and 4"),
        ("--shape x=2", "cannot have the shape [2]"),
        ("--shape batch=2,4", "takes one size"),
        ("--shape size=2", "no input or dynamic dim 'size'"),
        ("--shape batch=999999999999999999", "cannot have the shape"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(cli, flags, message):
    np.savez("in.npz", x=X)
    np.savez("objects.npz", {"x": X})
    np.save("text.npy", ["a"])
    Path("short.npz").write_bytes(Path("in.npz").read_bytes()[:-9])
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    cli(f"run dense.grt {flags}", error=message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_nhwc_image_for_an_nchw_model(cli):
    passing(("image", [1, 3, None, None], "float32"))
    np.save("x.npy", np.zeros((1, 8, 8, 3), "float32"))
    cli("run same.grt --inputs x.npy", error="looks like NHWC")
