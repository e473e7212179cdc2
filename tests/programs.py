"""Small programs that several test files use."""

import numpy as np

import graphrt
from graphrt.runtime.profile import profile


def one_op(kind, *args, outputs=1, **attrs):
    """A program of one op, with its inputs. NumPy arrays become inputs; lists and numbers become constants."""
    b = graphrt.Builder()
    inputs = {f"in{i}": arg for i, arg in enumerate(args) if isinstance(arg, np.ndarray)}
    operands = [
        b.input(f"in{i}", [None] * arg.ndim, arg.dtype) if f"in{i}" in inputs else arg for i, arg in enumerate(args)
    ]
    for i, value in enumerate(b.ops(kind, *operands, outputs=outputs, **attrs)):
        b.output(f"out{i}", value)
    return b.build(), inputs


def run_op(kind, *args, outputs=1, **attrs):
    results = list(graphrt.run_program(*one_op(kind, *args, outputs=outputs, **attrs)).values())
    return results[0] if outputs == 1 else results


def dense(dtype="float32", seed=0):
    """y = relu(x @ w + b), with the value before relu named "linear"."""
    b = graphrt.Builder()
    x, w, bias = b.input("x", ["batch", 3], dtype), b.param("w", [3, 4], dtype), b.param("b", [4], dtype)
    b.output("y", b.op("relu", b.op("add", b.op("matmul", x, w), bias, name="linear")), ["batch", 4], dtype)
    rng = np.random.default_rng(seed)
    return b.build(), {"w": rng.normal(size=(3, 4)).astype(dtype), "b": rng.normal(size=4).astype(dtype)}


def dense_reference(x, params):
    return np.maximum(np.asarray(x) @ params["w"] + params["b"], 0)


def numeric_gradient(function, x, step=1e-6):
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        delta = np.zeros_like(x)
        delta[index] = step
        gradient[index] = (function(x + delta) - function(x - delta)) / (2 * step)
    return gradient


def assert_same(got, want):
    """Equal in dtype, shape and every value."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    wide = {"b": bool, "i": np.int64, "u": np.uint64}.get(want.dtype.kind, np.complex128)
    np.testing.assert_array_equal(np.asarray(got).astype(wide), want.astype(wide))


def steps_of(model, inputs):
    """What the direct executor runs, as its profile names it."""
    return [row.kind for row in profile(model.program, model.params, model._options, inputs, runs=1).rows]
