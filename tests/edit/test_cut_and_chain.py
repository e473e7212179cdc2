import numpy as np
import optax
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.convert.onnx.metadata import domains_of
from graphrt.edit import chain, cut, dequantize, quantize, resize_head
from tests.convert.onnx.graphs import normal, onnxruntime_outputs, parsed
from tests.edit.models import close, convnet, labelled, perceptron, run


def test_the_two_sides_of_a_cut_chain_to_the_whole():
    proto, x = perceptron(), normal(3, 6)
    model = graphrt.load(proto)
    front, back = cut(model, outputs=["hidden"]), cut(model, inputs=["hidden"])
    assert (list(front.params), list(back.params)) == (["w1", "b1"], ["w2", "b2"])
    assert str(back.program.inputs[0].type) == str(front.program.outputs[0].type) == "float32[n, 16]"
    close(run(front, x=x), np.maximum(x @ model.params["w1"].T + model.params["b1"], 0))
    whole = chain(front, back)
    assert whole.trainable == model.trainable
    close(run(whole, x=x), onnxruntime_outputs(proto, {"x": x})[0])


def test_an_edit_keeps_the_options_and_the_metadata_that_still_holds():
    model = labelled(perceptron(), device="cpu:1", optimize=False, buckets={"n": [4]})
    model.params["b1"] = np.zeros(16, np.float32)
    front = cut(model, outputs=["hidden"])
    assert (front.device, front.metadata) == (model.device, {"author": "someone"})
    assert not front._options.optimize and front._buckets is not None and not front.params["b1"].any()
    assert cut(model, outputs=["scores"]).metadata == model.metadata
    assert chain(front, cut(model, inputs=["hidden"])).metadata == model.metadata


def test_a_cut_at_one_of_several_results_or_at_a_weight():
    text = "g (float[4] x) => (float[2] y) { a, b = Split <num_outputs=2> (x) \n c = Mul(a, w) \n y = Sub(c, b) }"
    part = cut(graphrt.load(parsed(text, w=normal(2))), inputs=["x", "a", "w"])
    assert not part.params
    assert run(part, x=[0, 0, 1, 2], a=[3, 4], w=[10, 10]).tolist() == [29, 38]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"outputs": ["poled"]}, "no value named 'poled'.*Nearest names: 'pooled'"),
        ({"inputs": ["c2"]}, "leaves 'r1' without a source.*input 'x'"),
        ({"inputs": ["flat"], "outputs": ["c1"]}, "leaves 'c1' without a source"),
        ({"outputs": []}, "`outputs` is empty"),
        ({"inputs": [3]}, "must be a list of names"),
    ],
)
def test_a_wrong_cut_is_named(arguments, message):
    with pytest.raises(GraphrtError, match=message):
        cut(graphrt.load(convnet()), **arguments)


def test_a_model_chains_with_itself():
    model = graphrt.load(parsed("g (float[n, 3] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=normal(3, 3)))
    twice, x, w = chain(model, model), normal(2, 3), model.params["w"]
    assert twice.trainable == ["w", "w_2"]
    close(twice.run({"x": x})["y"], x @ w @ w)


def test_an_output_gives_way_to_an_input_of_its_name(tmp_path):
    encoder = parsed(
        "g (float[n, 4] image) => (float[n, 2] code) { code = MatMul(image, w) }", w=(down := normal(4, 2))
    )
    decoder = parsed("g (float[n, 2] code) => (float[n, 4] image) { image = MatMul(code, w) }", w=(up := normal(2, 4)))
    both, image = chain(graphrt.load(encoder), graphrt.load(decoder)), normal(3, 4)
    both.save(tmp_path / "both.onnx")
    close(graphrt.load(tmp_path / "both.onnx").run({"image": image})["image_2"], image @ down @ up)


def test_a_chain_may_be_written_with_the_domains_of_either_part():
    plain = graphrt.load(parsed("g (float[n, 6] raw) => (float[n, 6] x) { x = Tanh(raw) }"))
    foreign = perceptron()
    foreign.opset_import.add(domain="example", version=1)
    assert "example" in domains_of(chain(plain, graphrt.load(foreign)).program)


def test_hand_built_programs_go_before_and_after_and_share_an_input():
    model = graphrt.load(parsed("g (float[n, 3] x, float[n, 1] mask) => (float[n, 3] y) { y = Add(x, mask) }"))
    b = graphrt.Builder()
    b.output("x", b.op("cast", b.input("pixels", ["n", 3], "uint8"), dtype="float32"))
    before = b.build()
    b = graphrt.Builder()
    b.output("y", b.op("mul", b.input("values", ["rows", 3], "float32"), b.input("mask", ["rows", 1], "float32")))
    whole = chain(chain(before, model), b.build())
    assert [item.name for item in whole.program.inputs] == ["pixels", "mask"]
    assert run(whole, pixels=np.array([[1, 2, 3]], np.uint8), mask=[[2]]).tolist() == [[6, 8, 10]]


def test_a_wrong_joint_is_named():
    model = graphrt.load(perceptron())
    both, back = cut(model, outputs=["hidden", "y"]), cut(model, inputs=["sums"])
    for arguments, message in [
        ((model, model), r"'y' of the first model is float32\[n, 4\], but input 'x' .* float32\[n, 6\]"),
        ((both, back), "Nothing joins the two"),
        ((both, back, {"sum": "hidden"}), "no input named 'sum'. Nearest names: 'sums'"),
        ((both, back, {"sums": "hiden"}), "no output or value named 'hiden'. Nearest names: 'hidden'"),
        ((both, back, {"sums": "y"}), r"\['hidden'\] would fit"),
        ((model.program, back), "without their values"),
        (("m.onnx", back), "must be a Model or a Program"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            chain(*arguments)


def test_a_model_after_every_edit_trains_and_runs_in_onnxruntime(tmp_path):
    features = cut(dequantize(quantize(graphrt.load(convnet()))), outputs=["flat"])
    model = resize_head(chain(features, cut(graphrt.load(convnet()), inputs=["flat"])), 2)
    x, labels = normal(16, 3, 8, 8), np.arange(16) % 2

    def loss(outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs["y"], labels).mean()

    trained = graphrt.train(model, loss, [({"x": x}, labels)] * 60, optax.adam(3e-3), progress=False)
    graphrt.Model(model.program, trained.params).save(tmp_path / "m.onnx")
    assert onnxruntime_outputs(tmp_path / "m.onnx", {"x": x})[0].argmax(1).tolist() == labels.tolist()
