"""Small ONNX models for the tests, and their comparison with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import graphrt

onnxruntime.set_default_logger_severity(4)
_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def parsed(text, opset=21, **stored):
    """A model from ONNX's text syntax, with `stored` as initializers. Its functions are in the domain "local"."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    return model


def one_node(op_type, inputs, outputs=1, opset=21, ml=3, **attrs):
    """The model and its feed. An input that is None is omitted."""
    feed = {f"in{index}": np.asarray(value) for index, value in enumerate(inputs) if value is not None}
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    domain, _, op_type = op_type.rpartition(".")
    node = helper.make_node(op_type, names, [f"out{index}" for index in range(outputs)], domain=domain, **attrs)
    declared = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feed.items()
    ]
    graph = helper.make_graph([node], "g", declared, list(map(helper.make_empty_tensor_value_info, node.output)))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    opsets += [helper.make_opsetid(domain, ml)] * (domain == "ai.onnx.ml")
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def onnxruntime_outputs(source, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(data, options).run(None, feed)


def assert_same(got, want):
    if isinstance(want, list):
        assert len(got) == len(want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(np.float32(list(got.values())), np.float32(list(want.values())))
    elif want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-3 if want.itemsize == 2 else 1e-5, atol=2e-6, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def assert_runs_as_onnxruntime(source, *feeds):
    model = graphrt.load(source)
    for feed in feeds:
        assert_same(list(model.run(feed).values()), onnxruntime_outputs(source, feed))
    return model


def assert_keeps_results(source, feed, folder, executor="direct"):
    """The model gives what onnxruntime does: from a .grt, and once it is written back, in either runtime."""
    want = onnxruntime_outputs(source, feed)
    graphrt.load(source).save(folder / "model.grt")
    model = graphrt.load(folder / "model.grt", executor=executor)
    assert_same(list(model.run(feed).values()), want)
    model.save(folder / "written.onnx")
    assert_same(onnxruntime_outputs(folder / "written.onnx", feed), want)
    assert_same(list(graphrt.load(folder / "written.onnx").run(feed).values()), want)
