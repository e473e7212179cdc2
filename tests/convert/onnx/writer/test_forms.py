"""Every op's ONNX form, run in onnxruntime, against the independent references of the kernels' sweep."""

import numpy as np
import onnx
import pytest

import graphrt
from graphrt.convert.load import as_onnx
from graphrt.convert.onnx.writer import opsets
from graphrt.convert.onnx.writer.table import FORMS
from graphrt.kernels.table import KERNELS
from tests.kernels.test_sweep import FAMILIES, compare, rows_of
from tools.writer_check.cases import session_of

WITHOUT_FORM = {"dequantize_gguf", "run_program_grad", "save_combine", "load_combine"}
WITHOUT_FORM |= {"complex", "real", "imag", "conj"}


def model_of(row, fixed):
    """The row's op alone. Unless `fixed`, only the operands' ranks are declared."""
    b, inputs = graphrt.Builder(), {}

    def operand(value):
        if isinstance(value, tuple):
            return b.op("sequence", *map(operand, value))
        if not isinstance(value, np.ndarray):
            return value
        inputs[name := f"in{len(inputs)}"] = value
        return b.input(name, value.shape if fixed else [None] * value.ndim, value.dtype)

    for index, value in enumerate(b.ops(row.kind, *map(operand, row.operands), outputs=len(row.results), **row.attrs)):
        b.output(f"out{index}", value)
    return b.build(), inputs


def fault_of(row, fixed, opset):
    program, inputs = model_of(row, fixed)
    try:
        proto = as_onnx(program, {}, opset).proto()
        onnx.checker.check_model(proto, full_check=True)
        for pair in zip(session_of(proto.SerializeToString()).run(None, inputs), row.results, strict=True):
            compare(*pair)
    except Exception as error:
        return f"{row.kind} {str(row.attrs)[:200]}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return ""


@pytest.mark.parametrize(("fixed", "opset"), [(False, None), (True, None), (True, opsets.OLDEST), (True, opsets.NEWEST)])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_family_of_ops(family, fixed, opset):
    rows = [row for row in rows_of(family, FAMILIES[family][1]) if row.kind not in WITHOUT_FORM]
    faults = [fault for row in rows if (fault := fault_of(row, fixed, opset)) and "was asked for" not in fault]
    assert not faults, "\n".join(faults)


def test_every_other_op_has_a_form():
    assert {kind for kind in KERNELS if not kind.startswith("_")} - FORMS.keys() == WITHOUT_FORM
