"""Every op's ONNX form, run in onnxruntime, against the independent references of the kernels' sweep."""

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert.onnx.registry import FORMS, all_lowerings
from graphrt.convert.onnx.writer import opsets
from graphrt.ir.schema import every_signature
from tests.convert.onnx.writer.running import run, written
from tests.kernels.sweep import control, elementwise
from tests.kernels.test_sweep import FAMILIES, compare, rows_of

WITHOUT_FORM = {"dequantize_gguf", "look_up", "run_program_grad", "save_combine", "load_combine"}
# The edges are what ONNX leaves undefined, and each runtime draws other random numbers.
SWEPT = [family for family in FAMILIES if family not in (elementwise.edges, control.random)]
# The operands whose dims decide an attribute, a rank, or the shape of no rows.
FIXED = {"rnn": [2], "gru": [2], "lstm": [2], "causal_conv": [1], "gather_nd": [1], "scan": [0, 1]}
NOT_IN_NEWEST = {"roi_align", "roi_pool"}  # onnxruntime has no kernel for them from opset 22 on.
NOT_IN_ONNXRUNTIME = {"decode_image"}


def program_of(row, fixed):
    """The row's op alone, and its inputs. Unless `fixed`, only their ranks are declared."""
    b, inputs = graphrt.Builder(), {}

    def operand(value, index):
        if isinstance(value, tuple):
            return b.op("sequence", *(operand(item, index) for item in value))
        if not isinstance(value, np.ndarray) or (row.kind, index) == ("count_ngrams", 1):
            return value
        inputs[name := f"in{len(inputs)}"] = value
        is_fixed = fixed or index in FIXED.get(row.kind, ())
        return b.input(name, value.shape if is_fixed else [None] * value.ndim, value.dtype)

    operands = [operand(value, index) for index, value in enumerate(row.operands)]
    for index, value in enumerate(b.ops(row.kind, *operands, outputs=len(row.results), **row.attrs)):
        b.output(f"out{index}", value)
    return b.build(), inputs


def can_run(row):
    """onnxruntime's Python interface takes only NumPy's own real dtypes."""
    arrays = [x for x in (*row.operands, *row.results) if isinstance(x, np.ndarray | np.generic)]
    return row.kind not in WITHOUT_FORM and all(x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 for x in arrays)


def written_from(opset, program):
    """At `opset`, or else at the one that its refusal names."""
    try:
        return written(program, opset=opset)
    except GraphrtError as error:
        return written(program, opset=int(str(error).removesuffix(" or later.").rpartition("Choose ")[2]))


@pytest.mark.parametrize(("fixed", "opset"), [(False, None), (True, opsets.OLDEST), (True, opsets.NEWEST)])
@pytest.mark.parametrize("family", SWEPT, ids=lambda family: family.__name__)
def test_a_family_of_ops(family, fixed, opset):
    faults = []
    for row in filter(can_run, rows_of(family, FAMILIES[family][1])):
        program, inputs = program_of(row, fixed)
        try:
            if row.kind in NOT_IN_ONNXRUNTIME or (opset == opsets.NEWEST and row.kind in NOT_IN_NEWEST):
                with pytest.raises(GraphrtError, match="onnxruntime cannot load"):
                    written(program, opset=opset)
                written(program, opset=opsets.NEWEST, any_runtime=True)
                continue
            proto = written_from(opset, program)
            for got, want in zip(run(proto, inputs), row.results, strict=True):
                if row.kind == "dft":  # onnxruntime's own rounding, at a length that is no power of two.
                    np.testing.assert_allclose(got, want, 0, 1e-4 * abs(want).max())
                else:
                    compare(got, want)
        except Exception as error:
            faults.append(f"{row.kind} {row.attrs}: {error}")
    assert not faults, "\n".join(faults)


def test_every_other_op_has_a_form():
    all_lowerings()
    assert {kind for kind in every_signature() if not kind.startswith("_")} - FORMS.keys() == WITHOUT_FORM


def test_random_numbers_keep_their_distribution():
    b = graphrt.Builder()
    b.output("uniform", b.op("random_uniform", b.input("shape", [1], "int64"), low=-1, high=3, seed=1))
    b.output("normal", b.op("random_normal", "shape", mean=1, scale=2, seed=2, dtype="float64"))
    b.output("classes", b.op("random_categorical", np.log(np.float32([[[0.1, 0.9]]])), count=20_000, seed=3))
    uniform, normal, classes = run(written(b.build()), {"shape": np.array([20_000])})
    found = [uniform.min(), uniform.max(), normal.mean(), normal.std(), classes.mean()]
    np.testing.assert_allclose(found, [-1, 3, 1, 2, 0.9], atol=0.05)
    assert (normal.dtype, classes.shape) == (np.float64, (1, 1, 20_000))


def test_complex_numbers_inside_a_model():
    x, y = np.random.default_rng(0).standard_normal((2, 3, 3), np.float32)
    b = graphrt.Builder()
    z = b.op("complex", b.input("x", ["n", 3], "float32"), b.op("gather", b.input("y", ["n", 3], "float32"), 0))
    z = b.op(
        "div", b.op("matmul", b.op("exp", z), b.op("conj", b.op("transpose", z))), b.op("add", z, np.complex64(2j))
    )
    for kind in ("real", "imag", "abs"):
        b.output(kind, b.op(kind, b.op("affine", z, scale=2, shift=1)))
    z = x + 1j * y[0].astype(float)
    z = np.exp(z) @ z.T.conj() / (z + 2j) * 2 + 1
    np.testing.assert_allclose(run(written(b.build()), {"x": x, "y": y}), [z.real, z.imag, abs(z)], 1e-4, 1e-5)
