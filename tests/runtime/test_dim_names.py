"""Exporters give unrelated dims one name, and onnxruntime runs such models."""

import numpy as np
import onnx.parser

import graphrt
from graphrt.cli.feeds import shapes_from

SOURCE = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
g (float[n, 2] a, float[n, 2] b) => (float[n, n] y, int64[2] shape) {
    t = Transpose (b)  y = MatMul (a, t)  shape = Shape (y)
}""")


def test_dims_of_one_name_may_differ_in_size():
    a, b = np.arange(6.0).reshape(3, 2), np.arange(10.0).reshape(5, 2)
    for executor in ("direct", "compiled"):
        got = graphrt.load(SOURCE, executor=executor).run({"a": a, "b": b})
        assert (got["y"].tolist(), got["shape"].tolist()) == ((a @ b.T).tolist(), [3, 5])


def test_on_the_command_line_only_open_dims_follow_their_name():
    program = graphrt.load(SOURCE).program
    assert shapes_from([("a", (3, 2)), ("b", (5, 2))], program) == {"a": (3, 2), "b": (5, 2)}
    assert shapes_from([("b", (5, 2))], program) == shapes_from([("n", (5,))], program) == {"a": (5, 2), "b": (5, 2)}
