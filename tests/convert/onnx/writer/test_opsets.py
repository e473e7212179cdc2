"""A written file loads in onnxruntime, at whatever opset and in whatever dtype, or is refused by name."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import graphrt
from graphrt import GraphrtError
from graphrt.convert.onnx.writer import opsets
from tests.convert.onnx.writer.running import op_types, run, written

NEVER_WRITTEN = {"Attention", "Dropout", "EyeLike", "Hardmax", "Mean", "OneHot", "ReduceLogSum", "ReduceSumSquare"}
NEVER_WRITTEN |= {"Scatter", "Selu", "ThresholdedRelu", "Upsample"}
NAMES = {"float32": "float", "float64": "double"}
DTYPES = ["bool", "string", *NAMES, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]


def test_the_gaps_cover_all_that_onnxruntime_lacks():
    kernels, unlisted = {}, set()
    for kernel in get_all_opkernel_def():
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "") and kernel.op_name not in NEVER_WRITTEN:
            kernels.setdefault(kernel.op_name, []).append((kernel.version_range, kernel.type_constraints))
    for op_type, versions in kernels.items():
        for opset in range(opsets.OLDEST, opsets.NEWEST + 1):
            schema = onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None
            if not schema or not schema.inputs:
                continue
            data, since = schema.inputs[index := int(op_type == "Where")], schema.since_version
            fitting = [types for (first, last), types in versions if first == since or first < since <= last < 99]
            for dtype in DTYPES:
                name = f"tensor({NAMES.get(dtype, dtype)})"
                lacks = name in data.types and not any(name in types.get(data.type_str, [name]) for types in fitting)
                if lacks and opsets.runs(op_type, opset, index, dtype):
                    unlisted.add((op_type, dtype))
    assert not unlisted


def program(kind, dtype, *operands, inside=None, **attrs):
    """With `inside`, the op gets that dtype between two casts."""
    b = graphrt.Builder()
    x = b.input("x", [1, 1, 2, 2], dtype)
    y = b.op(kind, b.op("cast", x, dtype=inside) if inside else x, *operands, **attrs)
    b.output("y", b.op("cast", y, dtype=dtype) if inside else y)
    return b.build()


X = np.float32([-2, 0.5, 1, 3]).reshape(1, 1, 2, 2)


def test_a_float64_clip_at_the_oldest_opset():
    proto = written(program("clip", "float64", 0.0, 1.0), opset=11)
    np.testing.assert_array_equal(run(proto, {"x": X.astype(float)})[0], X.clip(0, 1))


@pytest.mark.parametrize(("kind", "inside"), [("neg", "bfloat16"), ("flatten", "float8_e4m3fn"), ("flatten", "int4")])
def test_a_narrow_dtype_is_widened_for_an_op_that_lacks_it(kind, inside):
    model = program(kind, "float32", inside=inside)
    x = np.round(X)
    np.testing.assert_array_equal(run(written(model, opset=21), {"x": x})[0], -x if kind == "neg" else x.ravel())


@pytest.mark.parametrize(
    ("model", "opset", "message"),
    [
        (program("conv", "float64", np.ones((1, 1, 1, 1))), None, "conv op.*onnxruntime.*Conv of float64"),
        (program("reduce_max", "uint64"), None, "reduce_max op.*ReduceMax of uint64"),
        (
            program("random_categorical", "float32", count=1),
            22,
            "random_categorical op.*Multinomial.*opset 21 or earlier",
        ),
        (program("identity", "float32", inside="float4_e2m1fn"), None, "cast op.*float4_e2m1fn"),
    ],
)
def test_what_onnxruntime_cannot_load_is_refused_unless_it_is_for_any_runtime(tmp_path, model, opset, message):
    with pytest.raises(GraphrtError, match=f"{message}.*any_runtime"):
        graphrt.Model(model).save(tmp_path / "model.onnx", opset=opset)
    assert not [*tmp_path.iterdir()]
    graphrt.Model(model).save(tmp_path / "model.onnx", opset=opset, any_runtime=True)
    assert op_types(proto := onnx.load(tmp_path / "model.onnx"))
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        run(proto, {})
