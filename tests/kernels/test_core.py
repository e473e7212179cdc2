"""The core ops against NumPy. Each also runs with constant operands, where it is folded on the host."""

import warnings

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.ir import DTYPES
from tests.programs import assert_same, one_op, run_op

TWELVE = [
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]
ADDABLE = TWELVE[3:]


def casts(values, targets):
    b = graphrt.Builder()
    x = b.input("x", [None], values.dtype)
    for target in targets:
        b.output(target, b.op("cast", x, dtype=target))
    return graphrt.run_program(b.build(), {"x": values})


@pytest.mark.parametrize("source", TWELVE)
def test_cast_between_all_dtypes(source):
    values = np.array([0, 1, 0.4, 2.9, 100.5, 127])
    values = (values + 1j * np.array([2, 0, 1, 1, 0, -1]) if "complex" in source else values).astype(DTYPES[source])
    for target, got in casts(values, TWELVE).items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
            assert_same(got, values.astype(DTYPES[target]))


@pytest.mark.parametrize(
    ("source", "values", "target", "want"),
    [
        ("float32", [-2.9, -0.5, 2.9], "int8", [-2, 0, 2]),
        ("int64", [2**32 + 5, -1, 2**31], "int32", [5, -1, -(2**31)]),
        ("int16", [-1, 256, 300], "uint8", [255, 0, 44]),
        ("int64", [2**53 + 1, 2**62 + 2**38 + 1], "float32", [2**53, 2**62 + 2**39]),
        ("int64", [2**32, 0], "bool", [True, False]),
        ("float64", [2.0**62 + 1024], "int64", [2**62 + 1024]),
        ("float32", [np.nan, -0.0, 1e-42], "bool", [True, False, True]),
        ("float64", [1e-300, 5e-324], "bool", [True, True]),
        ("complex64", [1e-42j, 0], "bool", [True, False]),
        ("float32", [2.0**-149, -(2.0**-130)], "float64", [2.0**-149, -(2.0**-130)]),
        ("float64", [2.0**-149, -(2.0**-130), 2.0**-151], "float32", [2.0**-149, -(2.0**-130), 0]),
        ("float32", [2.0**-130], "bfloat16", [2.0**-130]),
        ("bfloat16", [2.0**-130], "float64", [2.0**-130]),
        ("float32", [2.0**-24, 65520], "float16", [2.0**-24, np.inf]),
        ("float64", [1 + 2**-11 + 2**-40], "float16", [1 + 2**-10]),
        (
            "float64",
            [1 + 3 * 2**-11 - 2**-40, -np.inf, 1e300, np.nan],
            "float16",
            [1 + 2**-10, -np.inf, np.inf, np.nan],
        ),
        ("complex128", [2.0**-140 * 1j], "complex64", [2.0**-140 * 1j]),
    ],
)
def test_cast_gives_the_results_of_c(source, values, target, want):
    assert_same(casts(np.array(values, DTYPES[source]), [target])[target], np.array(want, DTYPES[target]))


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_cast_down_and_back_rounds(narrow):
    b = graphrt.Builder()
    b.output("y", b.op("cast", b.op("cast", b.input("x", [1], "float32"), dtype=narrow), dtype="float32"))
    assert graphrt.run_program(b.build(), {"x": [1.0001]})["y"] == 1


@pytest.mark.parametrize("dtype", ADDABLE)
def test_add_and_grad_add(dtype):
    x, y = np.arange(24).reshape(2, 3, 4).astype(DTYPES[dtype]), np.arange(3).astype(DTYPES[dtype])
    assert_same(run_op("add", x, y, axis=1), x + y[:, None])
    assert_same(run_op("grad_add", x, y[:, None]), x + y[:, None])


def test_add_axis():
    x, y = np.arange(8).reshape(2, 2, 2), np.array([10, 20]) + 2**60
    assert_same(run_op("add", y, x, axis=0), x + y[:, None, None])
    assert_same(run_op("add", x, y, axis=-1), x + y)
    assert_same(run_op("add", x, y[:, None], axis=2), x + y)
    for axis in (3, -2):
        with pytest.raises(GraphrtError, match=f"axis={axis}"):
            run_op("add", x, y, axis=axis)
    with pytest.raises(GraphrtError, match="int64 and float64, but must have one dtype"):
        run_op("add", x, y.astype(float))


A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
P, Q = np.array([7, -7, 7, -7, 2**60 + 1]), np.array([2, 2, -2, -2, 3])
CASES = [
    ("div", (P, Q), {}, np.array([3, -3, -3, 3, (2**60 + 1) // 3])),
    ("floor_div", (P, Q), {}, P // Q),
    ("mod", (P, Q), {}, P % Q),
    ("fmod", (P, Q), {}, np.fmod(P, Q)),
    ("pow", (np.array([3, -1, 2, 1]), np.array([39, 65, -1, -5])), {}, np.array([3**39, -1, 0, 1])),
    ("clip", (np.array([np.nan, -3, 1, 9]), np.array(0.0), np.array(5.0)), {}, np.array([np.nan, 0, 1, 5])),
    ("affine", (P,), {"scale": 1.0, "shift": 2.0}, P + 2),
    ("round", (np.array([0.5, -1.5, 2.5]),), {"ties": "away"}, np.array([1.0, -2, 3])),
    ("reshape", (A, [0, -1]), {}, A.reshape(2, 12)),
    ("flatten", (A,), {"start": 0, "stop": 1}, A.reshape(6, 4)),
    ("slice", (A, [-1, 1], [-(2**63), 2**63 - 1], [2, 1], [-2, 1]), {}, A[:, 1:, ::-2]),
    ("slice", (A, [3], [1], [2]), {}, A[:, :, 3:1]),
    ("expand", (A[:, :1], [5, 1, 3, 1]), {}, np.broadcast_to(A[:, :1], (5, 2, 3, 4))),
    ("pad", (A, [1, -1], None, [2]), {"mode": "reflect"}, np.pad(A[..., :3], [(0, 0), (0, 0), (1, 0)], "reflect")),
    ("gather", (A, np.array([[-1, 0]])), {"axis": 1}, A[:, [[2, 0]]]),
    ("gather_nd", (A, np.array([[1], [-1]])), {"batch_dims": 1}, np.stack([A[0, 1], A[1, 2]])),
    ("reduce_sum", (A, [0, -1]), {"keepdims": True}, A.sum((0, 2), keepdims=True)),
    ("reduce_max", (A[:0], [0]), {}, np.full((3, 4), -np.inf, np.float32)),
    ("reduce_mean", (np.array([-(2**60), -3]),), {}, np.array(-(2**59) - 1)),
    ("cumsum", (A, 2), {"exclusive": True, "reverse": True}, A[..., ::-1].cumsum(2)[..., ::-1] - A),
    ("argmax", (np.array([1.0, 3, 3, 0]),), {"last": True}, np.array(2)),
    ("top_k", (np.array([3, -(2**63), 5]), 2), {"largest": False}, np.array([-(2**63), 3])),
    ("range", (np.array(10), np.array(3), np.array(-3)), {}, np.array([10, 7, 4])),
]


@pytest.mark.parametrize(("kind", "args", "attrs", "want"), CASES, ids=[case[0] for case in CASES])
def test_op(kind, args, attrs, want):
    assert_same(run_op(kind, *args, **attrs), want)
    b = graphrt.Builder()
    b.output("y", b.op(kind, *args, **attrs))
    assert_same(graphrt.run_program(b.build(), {})["y"], want)


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        ("gather", (A, np.array([2])), "gather op .* out of range for an axis of size 2"),
        ("gather", (A, np.array([2**32])), "out of range"),
        ("gather_nd", (A, np.array([[0, -4]])), "out of range for an axis of size 3"),
        ("scatter_nd", (A, np.array([[5]]), A[:1]), "out of range"),
        ("div", (P, Q * 0), "divided by zero"),
        ("matmul", (A, A), r"matmul op .*'in0' float32\[2, 3, 4\]"),
    ],
)
def test_a_wrong_operand_is_an_error_not_a_number(kind, args, message):
    with pytest.raises(GraphrtError, match=message):
        run_op(kind, *args)


@pytest.mark.parametrize(("pairwise", "reduction"), [("maximum", "max"), ("minimum", "min")])
def test_nan_survives_large_maxima_and_minima(pairwise, reduction):
    x = np.random.default_rng(0).normal(size=(64, 512)).astype(np.float32)
    x[3, 5] = np.nan
    assert_same(run_op(f"reduce_{reduction}", x, [1]), getattr(x, reduction)(1))
    b = graphrt.Builder()
    b.output("y", b.op("reduce_sum", b.op(pairwise, b.input("x"), np.float32(0)), [1]))
    np.testing.assert_allclose(graphrt.run_program(b.build(), {"x": x})["y"], getattr(np, pairwise)(x, 0).sum(1), 1e-5)


def test_checks_also_run_with_gradients():
    program, inputs = one_op("gather", A, np.array([2]))
    with pytest.raises(GraphrtError, match="out of range"):
        graphrt.run_program_grad(program, inputs, {}, {"out0": A[:1]})


def test_a_huge_constant_is_not_folded():
    b = graphrt.Builder()
    b.output("y", b.op("shape", b.op("tile", b.op("tile", [[1.0]], [60_000, 1]), [1, 60_000])))
    assert graphrt.run_program(b.build(), {})["y"].tolist() == [60_000, 60_000]
