"""Files that the first release wrote. They must open for ever, so never write them again."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import graphrt
from graphrt.formats.checkpoint import read_header
from graphrt.ir import DTYPES, Builder
from graphrt.ir.schema import SIGNATURES, Attribute, Signature
from tests.formats.samples import every_dtype, same

FILES = Path(__file__).parents[1] / "data" / "version_1"
DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128 bfloat16 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn int4 uint4 int2 uint2"
)
TENSORS = {name: every_dtype()[name] for name in DTYPE_NAMES.split()}
TENSORS |= {"scalar é": np.array(2**40 + 1), "empty": np.zeros((0, 3), DTYPES["float32"])}
METADATA = {"step": "12", "note": "é"}
WEIGHTS = {"w": np.float32([[1, -2], [3, 4], [-5, 6]]), "mean": np.float32([0.5, -0.5])}
HOLD = Signature("hold", (), {"value": Attribute(Any)})


def attributes_program():
    """Each kind of attribute, type and name that the format has."""
    b = Builder()
    b.input("open")
    b.input("dims é", ["batch", None, 3], "bfloat16")
    b.input("items", [], "int64", sequence=True, optional=True)
    numbers = (None, True, False, 0, -(2**63), 2**64 - 1, 0.1, -0.0, math.inf, math.nan, "", "é")
    for value in (*numbers, *TENSORS.values(), (), numbers, ((1, 2), (3.5, "x")), tuple(TENSORS.values())):
        b.op("hold", value=value)
    b.origin = "two results, one dropped"
    b.output("y", b.ops("hold", outputs=["", "kept"], value=model_program())[1], ["batch"], "float16")
    return b.build()


def model_program():
    """y = x @ w - mean; then `count` times, y is doubled if `double`, and else is put through a leaky relu."""

    def branch(make):
        b = Builder()
        b.output("z", make(b, b.input("y")))
        return b.build()

    body = Builder()
    _, again, y, double = map(body.input, ["step", "again", "y", "double"])
    then, otherwise = branch(lambda b, y: b.op("add", y, y)), branch(lambda b, y: b.op("leaky_relu", y, alpha=0.25))
    body.output("again", again)
    body.output("y", body.op("if", double, y, then=then, otherwise=otherwise))
    b = Builder()
    x, double = b.input("x", ["batch", 3], "float32"), b.input("double", [], "bool")
    w, mean = b.param("w", [3, 2], "float32"), b.param("mean", [2], "float32", trainable=False)
    b.override(count := b.constant(2, name="count"), [], "int64")
    b.origin = "layer 1"
    y = b.op("loop", count, None, b.op("sub", b.op("matmul", x, w), mean), double, body=body.build(), carried=1)
    b.output("y", b.op("cast", b.op("transpose", y, perm=[1, 0]), dtype="float64"), [2, "batch"], "float64")
    return b.build()


def test_the_model_runs():
    model, x = graphrt.load(FILES / "model.grt"), np.float32([[1, 2, 3]])
    assert (model.program, model.trainable) == (model_program(), ["w"])
    assert same(model.params, WEIGHTS)
    assert model.run({"x": x, "double": False})["y"].tolist() == [[-8.5 / 16], [24.5]]
    assert model.run({"x": x, "double": True, "count": 3})["y"].tolist() == [[-68], [196]]


def test_every_kind_of_attribute_is_read(monkeypatch):
    monkeypatch.setitem(SIGNATURES, "hold", HOLD)
    assert graphrt.load_program(FILES / "attributes.grt") == attributes_program()


@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_is_read(mmap):
    assert same(graphrt.load_combine(FILES / "dtypes.safetensors", mmap=mmap), TENSORS)
    assert read_header(FILES / "dtypes.safetensors").metadata == METADATA


def test_the_same_bytes_are_still_written(tmp_path, monkeypatch):
    monkeypatch.setitem(SIGNATURES, "hold", HOLD)
    graphrt.Model(model_program(), WEIGHTS).save(tmp_path / "model.grt")
    graphrt.save_program(attributes_program(), tmp_path / "attributes.grt")
    graphrt.save_combine(TENSORS, tmp_path / "dtypes.safetensors", metadata=METADATA)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        file.name: file.read_bytes() for file in FILES.iterdir()
    }
