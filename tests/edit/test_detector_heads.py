"""`resize_head` on detectors. onnxruntime runs the model before and after."""

import numpy as np
import onnxruntime
import pytest

import graphrt
from graphrt import GraphrtError
from graphrt.edit import resize_head
from graphrt.ir.graph import Graph
from graphrt.passes.detectors import find_detector
from tests import detectors
from tests.convert.paddle.files import arrays
from tests.edit.models import close, perceptron
from tools.check.paddle_ops import recorded

FEED = {"image": np.random.default_rng(0).random((2, 3, 64, 64), "float32"), "scale_factor": np.ones((2, 2), "float32")}


def as_onnx(model, path):
    model.save(path)
    session = onnxruntime.InferenceSession(path)
    return graphrt.load(path), session.run(None, {item.name: FEED[item.name] for item in session.get_inputs()})


@pytest.mark.parametrize("classes", [1, 4, 7])
@pytest.mark.parametrize(
    "make, axis, before, after",
    [(detectors.yolo8, 1, 4, 0), (detectors.yolo5, 2, 5, 0), (detectors.picodet, 2, 0, 0), (detectors.detr, 2, 0, 1)],
)
def test_known_classes_and_boxes_stay_and_new_classes_start_rare(make, axis, before, after, classes, tmp_path):
    model, old = as_onnx(make(classes), tmp_path / "old.onnx")
    _, new = as_onnx(resize_head(model, 3, [None, classes - 1]), tmp_path / "new.onnx")
    was, now = (np.moveaxis(outputs[0], axis, 0) for outputs in (old, new))
    assert len(now) == before + 3 + after
    close(
        now[[*range(before), before + 1, *range(-after, 0)]],
        was[[*range(before), before + classes - 1, *range(-after, 0)]],
    )
    fresh = now[[before, before + 2]]
    assert 0.007 < np.median(np.exp(fresh - now[-1]) if after else fresh) < 0.014
    if len(old) > 1:
        close(new[-1], old[-1])


def test_suppression_is_kept(tmp_path):
    model, (old, _) = as_onnx(detectors.with_nms(2), tmp_path / "old.onnx")
    _, (new, counts) = as_onnx(resize_head(model, 5, [None, None, None, 1, 0]), tmp_path / "new.onnx")
    best, now = old[old[:, 1].argmax()], new[new[:, 1].argmax()]
    assert now[0] == 4 - best[0] and counts.sum() == len(new)
    close(now[1:], best[1:])


@pytest.mark.parametrize("make", [detectors.yolo8, detectors.yolo5, detectors.with_nms])
def test_what_only_decodes_never_trains(make):
    resized = resize_head(make(3), 2)
    assert set(resized.trainable) == {name for name in resized.params if name.startswith("w")} != set(resized.params)


@pytest.mark.parametrize("format_", ["legacy", "pir"])
def test_a_paddle_detector_goes_back_to_paddle(format_, tmp_path):
    source = recorded.unpack(f"AnchorFree_{format_}", tmp_path)
    graphrt.export_weights(resize_head(graphrt.load(source), 2, [2, 0]).params, source, tmp_path / "new")
    boxes, scores, *_ = graphrt.load(tmp_path / "new").run(arrays(source / "io_0.npz", "in")).values()
    by_paddle = arrays(source / "io_0.npz", "out")
    close(boxes, by_paddle["0"], 1e-3)
    close(scores, by_paddle["1"][:, [2, 0]], 1e-4)


def test_another_layout_is_described(tmp_path):
    with pytest.raises(GraphrtError, match="last layers of 16, 16 channels, followed by .*yolo_boxes"):
        find_detector(Graph(graphrt.load(recorded.unpack("Yolo_pir", tmp_path)).program))
    with pytest.raises(GraphrtError, match="A detector gives"):
        find_detector(Graph(graphrt.load(perceptron()).program))
