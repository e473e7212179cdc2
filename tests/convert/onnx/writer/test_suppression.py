"""Paddle's multiclass_nms as ONNX, in onnxruntime and in OpenVINO. Other tests hold the op to Paddle."""

import numpy as np
import pytest

import graphrt
from tests.convert.onnx.writer.running import op_types, run, written

RULES = {
    "plain": {"per_class": 9, "per_image": 14},
    "unlimited": {"background": 0},
    "inclusive": {"inclusive": True, "per_image": 20},
    "adaptive": {"eta": 0.9, "iou_threshold": 0.8, "per_class": 30},
}


def program_of(rule, own_boxes=False):
    b = graphrt.Builder()
    operands = [b.input("boxes", [None, None, 4], "float32"), b.input("scores", [None] * (3 - own_boxes), "float32")]
    attrs = {"score_threshold": 0.5, "iou_threshold": 0.3} | RULES[rule]
    results = b.ops("multiclass_nms", *operands, [25, 0, 35] if own_boxes else None, **attrs, outputs=4)
    for index, result in enumerate(results):
        b.output(f"y{index}", result)
    return b.build()


def feeds(own_boxes):
    """Large boxes, boxes of less than a pixel, and no candidate at all."""
    rng = np.random.default_rng(0)
    for scale, highest in [(40, 1), (2, 1), (40, 0.4)]:
        low = rng.random((60, 3, 2) if own_boxes else (2, 60, 2))
        boxes = np.concatenate([low, low + rng.uniform(0.1, 0.5, low.shape)], -1) * scale
        scores = rng.random((60, 3) if own_boxes else (2, 3, 60)) * highest
        yield {"boxes": boxes.astype("float32"), "scores": scores.astype("float32")}


def in_openvino(proto):
    core = pytest.importorskip("openvino").Core()
    compiled = core.compile_model(
        core.read_model(proto.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return lambda feed: compiled(feed).to_tuple()


@pytest.mark.parametrize("runtime", [lambda proto: lambda feed: run(proto, feed), in_openvino], ids=["ort", "openvino"])
@pytest.mark.parametrize("rule, own_boxes", [*((rule, False) for rule in RULES), ("inclusive", True)])
def test_the_written_file_keeps_the_same_boxes(rule, own_boxes, runtime):
    program = program_of(rule, own_boxes)
    call = runtime(written(program))
    for feed in feeds(own_boxes):
        for got, want in zip(call(feed), graphrt.Model(program).run(feed).values(), strict=True):
            np.testing.assert_array_equal(got, want)


def test_the_usual_rule_needs_no_control_flow():
    assert {"NonMaxSuppression", "Loop", "If"} & set(op_types(written(program_of("plain")))) == {"NonMaxSuppression"}
