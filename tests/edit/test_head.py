import json

import numpy as np
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.edit import cut, quantize, resize_head
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, labelled, perceptron, run, tied_language_model

CONV = "c = Conv(x, kernel, bias) \n"
STORED = {
    **{"kernel": normal(4, 4, 1, 1), "bias": normal(4), "w": normal(4, 4), "variance": np.abs(normal(4)) + 1},
    **{"shift": normal(4), "scale": normal(4), "mean": normal(4), "planes": normal(4, 1, 1), "up": normal(4, 4, 2, 2)},
}


def model_of(body, **shapes):
    """Every dim of the input is 4, and so is the number of classes: only their places tell them apart."""
    stored = {name: value for name, value in STORED.items() if f" {name}" in body or f"({name}" in body}
    text = f"g (float[4, 4, 4, 4] x) => (y) {{ {body} }}"
    return parsed(text, **stored, **{name: np.array(value) for name, value in shapes.items()})


@pytest.mark.parametrize(
    "axis, body, shapes",
    [
        (3, "p = MatMul(x, w) \n y = Add(bias, p)", {}),
        (1, "p = MatMul(x, w) \n t = Transpose <perm=[0, 3, 1, 2]> (p) \n y = Add(t, planes)", {}),
        (1, "p = MatMul(x, w) \n y = Reshape(p, s)", {"s": [64, 4]}),
        (1, "c = Conv(x, kernel) \n b = Reshape(bias, s) \n y = Add(c, b)", {"s": [1, 4, 1, 1]}),
        (1, "y = ConvTranspose <strides=[2, 2]> (x, up, bias)", {}),
        (1, CONV + "y = BatchNormalization(c, scale, shift, mean, variance)", {}),
        (1, CONV + "r = Relu(c) \n p = GlobalAveragePool(r) \n y = Reshape(p, s)", {"s": [4, 4]}),
        (1, CONV + 'y = Resize <mode="linear"> (c, "", "", s)', {"s": [4, 4, 8, 8]}),
        (1, CONV + "n = Shape <end=1> (x) \n s = Concat <axis=0> (n, rest) \n y = Reshape(c, s)", {"rest": [4, 16]}),
        (2, "p = MatMul(x, w) \n y = Gather <axis=1> (p, last)", {"last": -1}),
        (1, CONV + "y = Slice(c, one, three, three)", {"one": [1], "three": [3]}),
        (0, CONV + "m = ReduceMean <keepdims=0> (c, axes) \n y = Sigmoid(m)", {"axes": [0]}),
    ],
)
def test_kept_classes_give_what_they_gave(axis, body, shapes):
    proto, x = model_of(body, **shapes), normal(4, 4, 4, 4)
    model = graphrt.load(proto, optimize=False)
    resized = resize_head(model, 6, [3, None, 0])
    assert list(resized.params) == list(model.params) and resized.trainable == model.trainable
    got, (want,) = run(resized, x=x), onnxruntime_outputs(proto, {"x": x})
    assert got.shape[axis] == 6 and np.isfinite(got).all()
    close(got.take([0, 2], axis), want.take([3, 0], axis))


def test_fresh_classes_differ_from_each_other_and_never_beat_all_the_old():
    model, x = graphrt.load(perceptron()), normal(200, 6)
    assert np.linalg.matrix_rank(resize_head(model, 7).params["w2"]) == 7
    assert (run(resize_head(model, 7, range(4)), x=x).argmax(1) == run(model, x=x).argmax(1)).mean() > 0.98


def test_a_tied_head_gets_weights_of_its_own():
    proto, ids = tied_language_model(), np.array([[19, 3]])
    resized = resize_head(graphrt.load(proto), 2, [5, 1])
    assert {name: array.shape for name, array in resized.params.items()} == {
        "table": (20, 32),
        "w": (32, 32),
        "table.head": (32, 2),
    }
    assert "table.head" in resized.trainable and resized.program.outputs[0].type.shape == ("n", "t", 2)
    close(run(resized, ids=ids), onnxruntime_outputs(proto, {"ids": ids})[0][..., [5, 1]])


def test_labels_follow_their_classes_or_go():
    model = labelled(perceptron())
    assert json.loads(resize_head(model, 2, [3, 1]).metadata["labels"]) == ["d", "b"]
    assert resize_head(model, 4).metadata == {"author": "someone"}


def test_one_of_several_heads():
    text = "g (float[n, 4] x) => (a, b) { a = MatMul(x, u) \n b = MatMul(x, v) }"
    model = graphrt.load(parsed(text, u=normal(4, 2), v=normal(4, 3)))
    with pytest.raises(GraphrtError, match=r"several heads.*'a' \(2 classes\), 'b' \(3 classes\)"):
        resize_head(model, 5)
    assert [array.shape for array in resize_head(model, 5, output="b").params.values()] == [(4, 2), (4, 5)]


@pytest.mark.parametrize(
    "body, shapes, message",
    [
        ("p = MatMul(x, w) \n y = LayerNormalization(p, scale)", {}, "comes from the layer_norm op 'y'"),
        ("p = MatMul(x, w) \n s = Add(p, x) \n y = Softmax(s)", {}, "the add op 's', through softmax"),
        (
            CONV + "t = Transpose <perm=[0, 2, 3, 1]> (c) \n y = Reshape(t, s)",
            {"s": [4, -1, 2]},
            "reshape op 'y' after",
        ),
        (CONV + "y = Slice(c, one, three, one)", {"one": [1], "three": [3]}, "slice op 'y' after"),
        ("y = Sigmoid(x)", {}, "comes from 'x', through sigmoid, without any layer"),
    ],
)
def test_it_says_what_it_found(body, shapes, message):
    with pytest.raises(GraphrtError, match=message):
        resize_head(graphrt.load(model_of(body, **shapes)), 3)


def test_a_head_of_rounded_weights_becomes_floats():
    small, x = cut(quantize(graphrt.load(perceptron())), outputs=["scores"]), normal(3, 6)
    close(run(resize_head(small, 2, [3, 1]), x=x), run(small, x=x)[:, [3, 1]])


def test_wrong_arguments():
    model = graphrt.load(perceptron())
    rounded = """g (float[n, 6] x) => (y) <float s = {0.1}> {
        scores = MatMul(x, w) codes = QuantizeLinear(scores, s) y = DequantizeLinear(codes, s)
    }"""
    for arguments, message in [
        ((model, 0), "from 1 up"),
        ((model, 2.0), "from 1 up"),
        ((model, 2, [0, 4]), r"keep\[1\] is 4, but the head has the classes 0 to 3"),
        ((model, 2, [-1]), "None for a fresh class"),
        ((model, 1, [0, 1]), "lists 2 classes"),
        ((graphrt.load(parsed(rounded, w=normal(6, 4))), 2), "dequantize the model first"),
        ((cut(model, outputs=["x"]), 2), "without any layer"),
        ((model.program, 2), "must be a Model"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            resize_head(*arguments)
