"""What the rows of test_sweep.py are written with.

A row is `row(kind, *operands, want=..., **attributes)`. NumPy arrays become inputs, lists and numbers become constants,
and a tuple of arrays becomes a sequence. `want` is the result, or a tuple of them. It may be a function, which gets
the operands with floats in 64 bits. Such wide results stand for float32 or complex64 ones.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime

rng = np.random.default_rng(0)


class Row(NamedTuple):
    kind: str
    operands: tuple
    attrs: dict
    results: tuple[Any, ...]


def row(kind, *operands, want, **attrs):
    with np.errstate(all="ignore"):
        results = want(*map(wide, operands)) if callable(want) else want
    return Row(kind, operands, attrs, tuple(results) if isinstance(results, tuple) else (results,))


def wide(x):
    narrow = isinstance(x, np.ndarray) and x.dtype in (np.float32, np.complex64)
    return x.astype(np.promote_types(x.dtype, np.float64)) if narrow else x


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def between(low, high, *shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def integers(low, end, *shape, dtype=np.int64):
    return np.asarray(rng.integers(low, end, shape, dtype))


def flags(*shape):
    return rng.random(shape) < 0.5


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def ort(kind, *operands, outputs=1, opset=21, **attrs):
    """What onnxruntime gives for one ONNX node."""
    feed = {f"in{i}": np.asarray(x) for i, x in enumerate(operands) if x is not None}
    names = [f"out{i}" for i in range(outputs)]
    node = onnx.helper.make_node(kind, [f"in{i}" * (x is not None) for i, x in enumerate(operands)], names, **attrs)
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    graph = onnx.helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=name) for name in names])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    return results[0] if outputs == 1 else tuple(results)
