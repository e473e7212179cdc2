"""Whole models, written as ONNX: their results in onnxruntime, and what the file keeps."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert.onnx.writer import model as writer
from tests.convert.onnx.graphs import parsed
from tests.convert.onnx.writer.running import op_types, run, written
from tools.check.paddle_ops import recorded
from tools.check.writer.cases import graphrt_problem, problem_with

W, BIAS = np.arange(600, dtype="float32").reshape(3, 200) / 100, np.ones(200, "float32")
X = np.float32([[1, 2, 3], [4, 5, 6]])
PADDLE_CASES = ["NestedControl_legacy", "ListEditing_pir", "inexact_scales_legacy", "quantized_linear_legacy"]


@pytest.fixture
def dense():
    b = graphrt.Builder()
    product = b.op("matmul", b.input("in put", ["batch", 3], "float32"), b.param("层/w", W.shape, "float32"))
    b.output("y", b.op("identity", b.op("add", product, b.param("b", BIAS.shape, "float32"))))
    return graphrt.Model(b.build(), {"层/w": W, "b": BIAS})


@pytest.mark.parametrize("name", [*PADDLE_CASES, "suppression_legacy"])
def test_a_paddle_case_gives_paddles_results(name, tmp_path):
    """`make check CHECK="writer paddle"` runs them all."""
    assert graphrt_problem(recorded.unpack(name, tmp_path), tmp_path) == ""


@pytest.mark.parametrize("name", ["paddle/ppocr_v2_cls_legacy", "paddle/bilstm_pir", "onnx/if_branch_shapes"])
def test_a_corpus_model_gives_its_results(name, corpus, tmp_path):
    assert graphrt_problem(corpus / name, tmp_path) == ""


def test_the_check_notices_other_weights(tmp_path):
    case = recorded.ARCHIVES.parent / "mlp_pir"
    model = graphrt.load(case)
    model.params[model.trainable[0]] = model.params[model.trainable[0]] + 0.1
    model.save(tmp_path / "m.onnx")
    assert "differ" in problem_with(tmp_path / "m.onnx", case)


def test_names_dims_weights_and_metadata_are_kept(dense, tmp_path):
    dense.metadata["labels"] = "猫\n狗"
    dense.params["b"] = BIAS * 2
    dense.save(tmp_path / "m.ONNX")
    assert [file.name for file in tmp_path.iterdir()] == ["m.ONNX"]
    session = onnxruntime.InferenceSession(tmp_path / "m.ONNX")
    declared = [(item.name, item.shape) for item in session.get_inputs() + session.get_outputs()]
    assert declared == [("in put", ["batch", 3]), ("y", ["batch", 200])]
    assert session.get_modelmeta().custom_metadata_map == {"labels": "猫\n狗"}
    np.testing.assert_allclose(session.run(None, {"in put": X})[0], X @ W + 2, 1e-6)
    proto = onnx.load(tmp_path / "m.ONNX")
    assert (op_types(proto), proto.opset_import[0].version, proto.ir_version) == (["Gemm"], 17, 8)
    assert graphrt.load(proto).trainable == ["层/w", "b"]


def test_what_the_source_says_about_itself_is_kept():
    source = parsed("tiny (float[2] x) => (float[2] y) { y = Relu(x) }")
    source.doc_string, source.model_version, source.domain = "Rectifies.", 3, "org.example"
    proto = written(graphrt.load(source).program)
    assert (proto.graph.name, proto.doc_string, proto.model_version) == ("tiny", "Rectifies.", 3)
    assert (proto.domain, proto.producer_name) == ("org.example", "graphrt")


def test_outputs_that_are_inputs_weights_constants_or_each_other():
    b = graphrt.Builder()
    x, w = b.input("x", [2, 3], "float32"), b.param("w", [3], "float32")
    b.input("unused", [], "int64")
    y = b.op("add", x, w, name="second")
    for name, value in {"x": x, "copy": x, "weight": w, "first": y, "second": y, "dims": b.op("shape", x)}.items():
        b.output(name, value)
    proto = written(b.build(), {"w": X[0]})
    assert [item.name for item in proto.graph.output] == ["x", "copy", "weight", "first", "second", "dims"]
    results = run(proto, {"x": X, "unused": np.array(0)})
    for got, want in zip(results, [X, X, X[0], X + X[0], X + X[0], [2, 3]], strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_constant_that_may_be_fed_is_not_folded():
    source = parsed("g (float[6] x, int64[2] dims) => (float[a, b] y) { y = Reshape(x, dims) }", dims=np.array([2, 3]))
    proto = written(graphrt.load(source).program)
    assert run(proto, {"x": X.ravel()})[0].shape == (2, 3)
    assert run(proto, {"x": X.ravel(), "dims": np.array([1, 6])})[0].shape == (1, 6)


def test_a_loop_whose_state_grows_keeps_no_first_size():
    body = graphrt.Builder()
    _, going, rows = (body.input(name) for name in ("step", "going", "rows"))
    body.output("going", going)
    body.output("more", body.op("concat", rows, body.op("cast_like", body.op("shape", rows), rows)))
    b = graphrt.Builder()
    count, start = b.input("count", [], "int32"), b.input("x", [1], "float32")
    b.output("y", b.op("loop", count, None, start, body=body.build(), carried=1))
    assert run(written(b.build()), {"count": np.array(3, "int32"), "x": np.float32([9])})[0].tolist() == [9, 1, 2, 3]


def test_the_opset_rises_only_for_an_op_that_needs_it(tmp_path):
    b = graphrt.Builder()
    b.output("y", b.op("bitwise_and", b.input("x", [2], "int32"), np.int32(6), name="masked"))
    model = graphrt.Model(b.build())
    assert written(model.program).opset_import[0].version == 18
    assert written(model.program, opset=21).opset_import[0].version == 21
    with pytest.raises(GraphrtError, match="'masked': ONNX's BitwiseAnd needs opset 18, but opset 13 was asked for"):
        model.save(tmp_path / "m.onnx", opset=13)
    for opset in (10, 99, "17", True):
        with pytest.raises(GraphrtError, match="from 11 to 27"):
            model.save(tmp_path / "m.onnx", opset=opset)
    with pytest.raises(GraphrtError, match="Only an ONNX file has an opset"):
        model.save(tmp_path / "m.grt", opset=17)
    assert not list(tmp_path.iterdir())


def gradient(b):
    inner = graphrt.Builder()
    inner.output("y", inner.op("exp", inner.input("x", [2], "float32")))
    return b.op("run_program_grad", b.input("x", [2], "float32"), "x", program=inner.build(), name="slope")


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (gradient, "y", "no form for the run_program_grad op 'slope'"),
        (lambda b: b.op("neg", b.input("x", [2])), "y", "'x' takes any dtype"),
        (lambda b: b.op("neg", b.input("x", [2], "float32")), "x", "has the name of an input"),
        (lambda b: b.op("neg", b.input("x", [2], "complex64")), "y", "'x' is complex64"),
        (lambda b: b.op("cast", b.input("x", [2], "float32"), dtype="complex64"), "y", "'y' is complex64"),
        (lambda b: b.op("add", b.input("x", [2], "float32"), np.ones(3, "float32")), "y", "Add does not take"),
        (lambda b: b.op("add", b.input("x", None, "float32"), X, axis=1), "y", "needs the rank of 'x'"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_old_file(make, name, message, dense, tmp_path):
    dense.save(path := tmp_path / "m.onnx")
    before, b = path.read_bytes(), graphrt.Builder()
    b.output(name, make(b))
    with pytest.raises(GraphrtError, match=message):
        graphrt.Model(b.build()).save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_a_model_past_the_limit_gets_external_data(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", W.nbytes)
    dense.save(path := tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert path.stat().st_size < W.nbytes
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, {"in put": X})[0], X @ W + 1, 1e-6)

    def fail(array):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "raw_bytes", fail)
    dense.params["层/w"] = -W
    with pytest.raises(GraphrtError, match="No space left"):
        dense.save(path)
    np.testing.assert_array_equal(graphrt.load(path).params["层/w"], W)
