import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.ir import Op, Output, Program, verify
from tests.programs import dense, one_op

X = np.ones(2, np.float32)


def test_programs_compare_by_value():
    assert dense()[0] == dense()[0]
    assert len({dense()[0], dense()[0], dense("float64")[0]}) == 2
    assert one_op("affine", X, scale=float("nan"))[0] == one_op("affine", X, scale=float("nan"))[0]
    assert one_op("affine", X, scale=0.0)[0] != one_op("affine", X, scale=-0.0)[0]
    assert one_op("add", X, [1.0, 2.0])[0] != one_op("add", X, [1.0, 3.0])[0]
    assert one_op("affine", X, scale=2, shift=1)[0] == one_op("affine", X, shift=1, scale=2)[0]


def test_programs_are_immutable_and_can_be_copied():
    data = np.arange(3.0)
    b = graphrt.Builder()
    b.output("y", b.constant(data))
    program = b.build()
    data[0] = 7
    assert program.ops[0].attrs["value"].array.tolist() == [0, 1, 2]
    with pytest.raises(TypeError):
        program.ops[0].attrs["value"] = None
    with pytest.raises(AttributeError):
        program.ops = ()
    assert copy.deepcopy(program) == pickle.loads(pickle.dumps(program)) == program


def test_printer():
    b = graphrt.Builder()
    x, w = b.input("x", ["batch", None, 3], "float32"), b.param("odd\nname", [3], "float32", trainable=False)
    b.origin = "layer/0"
    b.output("y", b.op("reshape", b.op("add", x, w, axis=-1), [0, -1]))
    assert str(b.build()).splitlines() == [
        "input x: float32[batch, ?, 3]",
        r"param 'odd\nname': float32[3], frozen",
        r"%0 = add(x, 'odd\nname', axis=-1)  # layer/0",
        "%2 = constant(value=int64([0, -1]))  # layer/0",
        "%1 = reshape(%0, %2)  # layer/0",
        "output y = %1",
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b: b.op("rellu", "x"), "no op named 'rellu'. Did you mean 'relu'"),
        (lambda b: b.op("relu", "nothing"), "reads 'nothing'"),
        (lambda b: b.op("relu", "x", "x"), "too many"),
        (lambda b: b.op("add", "x"), "lacks the operand 'y'"),
        (lambda b: b.op("relu", "x", alpha=1), "attribute 'alpha'"),
        (lambda b: b.op("cast", "x"), "lacks the attribute 'dtype'"),
        (lambda b: b.op("cast", "x", dtype="float128"), "dtype='float128'"),
        (lambda b: b.op("add", "x", "x", axis=1.5), "axis=1.5"),
        (lambda b: b.op("relu", "x", name="x"), "defines 'x' a second time"),
        (lambda b: b.op("add", "x", "x", axis={}), "cannot hold a dict"),
        (lambda b: b.op("add", "x", object()), "where a string is expected"),
        (lambda b: b.input("z", [-2], "float32"), "has the shape"),
        (lambda b: b.input("z", 3, "float32"), "list of dims"),
        (lambda b: b.input("z", [3], "text"), "'text' is not a supported dtype"),
        (lambda b: b.param("w", ["n"], "float32"), "fixed sizes"),
        (lambda b: b.output("y", "nothing"), "nothing defines"),
        (lambda b: [b.output("y", "x"), b.output("y", "x")], "defines 'y' a second time"),
        (lambda b: b.override("x"), "neither a parameter nor a constant"),
    ],
)
def test_the_verifier_names_the_mistake(mistake, message):
    b = graphrt.Builder()
    b.input("x", [2], "float32")
    with pytest.raises(GraphrtError, match=message):
        mistake(b)
        b.build()


def test_nesting_is_limited():
    program, _ = one_op("relu", X)
    with pytest.raises(GraphrtError, match="nested 33 deep"):
        for _ in range(40):
            call = Op("run_program", ("in0",), ("y",), {"program": program})
            verify(program := Program(program.inputs, (), (call,), (Output("y", "y"),)))


def test_the_ir_does_not_need_jax():
    code = "import sys, graphrt.ir, graphrt.ir.program; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
