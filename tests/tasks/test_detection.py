"""Detection on tiny models: their layouts against onnxruntime, the batches, the losses, and a whole run."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

import graphrt
from graphrt import GraphrtError
from graphrt.cli import main
from graphrt.tasks.detection import TASK, losses
from graphrt.tasks.detection.boxes import centred, corners
from graphrt.tasks.detection.layout import Candidates, grid_of
from graphrt.tasks.examples import gathered
from graphrt.tasks.options import Options
from graphrt.tasks.source import open_source
from tests import detectors
from tests.detectors import COLOURS, SIZE, as_yolo, drawn
from tools.check.detection.precision import by_pycocotools, random_case, tallied

PLAIN = {"mean": 0, "std": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    return as_yolo(root, list(drawn(root / "images", 60)))


def job_for(model, data, **options):
    source, options = open_source(model, {}), Options(**options)
    examples = gathered(TASK.read(source, data, options), data)
    return TASK.job(source, examples, examples, options)


def by_hand(make, outputs):
    """The boxes and scores of all candidates, as each model's own code reads them."""
    first = outputs[0][0]
    if make is detectors.yolo8:
        return corners(first[:4].T), first[4:].T
    if make is detectors.yolo5:
        return corners(first[:, :4]), first[:, 4:5] * first[:, 5:]
    if make is detectors.detr:
        return corners(outputs[1][0]) * SIZE, softmax(first, 1)[:, :-1]
    if make is detectors.with_nms:
        return outputs[0][:, 2:], np.eye(3)[outputs[0][:, 0].astype(int)] * outputs[0][:, 1:2]
    boxes = []
    for stride, logits in zip(detectors.STRIDES, outputs[2:], strict=True):
        sides = softmax(logits.reshape(-1, 4, detectors.BINS), 2) @ np.arange(detectors.BINS)
        boxes.append((np.tile(detectors.cells(stride) + 0.5, 2) + sides * [-1, -1, 1, 1]) * stride)
    return np.vstack(boxes), np.concatenate(outputs[:2], 1)[0]


@pytest.mark.parametrize("make", detectors.DETECTORS)
def test_each_layout_is_read_as_its_own_code_reads_it(make, tmp_path):
    make(3, batch=1).save(path := tmp_path / "model.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), "uint8")
    feed = {"image": np.float32(pixels.transpose(2, 0, 1)[None] / 255), "scale_factor": np.ones((1, 2), "float32")}
    session = onnxruntime.InferenceSession(path)
    boxes, scores = by_hand(make, session.run(None, {item.name: feed[item.name] for item in session.get_inputs()}))
    (result,) = graphrt.predict(path, [Image.fromarray(pixels)], threshold=0.05, **PLAIN)
    assert len(result["boxes"]) > 3 and result["boxes"][0]["score"] == pytest.approx(scores.max(), abs=1e-4)
    for found in result["boxes"]:
        same = np.abs(scores[:, int(found["label"])] - found["score"]) < 1e-4
        shown = boxes[same] if make is detectors.detr else boxes[same].clip(0, SIZE)
        assert np.abs(shown - found["xyxy"]).max(1).min() < 0.01


@pytest.mark.parametrize(
    "model, message",
    [
        (lambda: detectors.yolo8(2, extra=6), "10 numbers for each candidate beside its scores"),
        (lambda: detectors.yolo5(2, decodes=False), "not yet a box in the picture"),
        (
            lambda: (b := detectors.Net("n")).model(y=b.conv(b.levels[0], detectors.WIDTH, 5)),
            "last layers of 5 channels",
        ),
    ],
)
def test_another_layout_is_refused(model, message, data):
    with pytest.raises(GraphrtError, match=f"not a detector of a layout that graphrt knows.*{message}"):
        graphrt.finetune(model(), data, progress=False)


@pytest.mark.parametrize("make", [detectors.yolo8, detectors.picodet])
def test_boxes_move_with_their_pictures(make, data):
    """One is letterboxed, and the other stretched."""
    job = job_for(make(2), data, flip=True, mean=(0,), std=(1,))
    inputs, (labels, boxes) = job.batches.read(np.arange(24), np.random.default_rng(0))
    assert not np.array_equal(boxes, job.batches.read(np.arange(24), None)[1][1])
    for image, own_labels, own_boxes in zip(inputs["image"], labels, boxes, strict=True):
        for label in range(2):
            painted, wanted = image[label] - image[1 - label] > 0.25, np.zeros((SIZE, SIZE), bool)
            for left, top, right, bottom in own_boxes[own_labels == label].round().astype(int):
                wanted[top:bottom, left:right] = True
            edges = binary_dilation(wanted, np.ones((3, 3))) & ~binary_erosion(wanted)
            assert -2 in own_labels or (painted == wanted)[~edges].all()


def test_known_classes_keep_their_weights_and_constants_are_frozen(data):
    model = detectors.yolo8(3)
    model.metadata["names"] = "{0: 'Green', 1: 'cat', 2: 'dog'}"
    job = job_for(model, data)
    assert job.recipe.classes == tuple(COLOURS) and not job.fresh and len(job.head) == 4
    for name in job.head:
        np.testing.assert_array_equal(job.model.params[name][1], model.params[name][0])
    assert {name.rstrip("0123456789") for name in job.frozen} == {"bins", "centres", "strides"}


def test_queries_are_matched_at_the_least_cost():
    rng = np.random.default_rng(0)
    ours, true = (corners(rng.uniform(0.2, 0.6, (1, count, 4))).astype("float32") for count in (7, 5))
    labels, shares = np.array([[1, 0, -1, 1, -2]]), softmax(rng.normal(size=(1, 7, 3)), 2)
    a, b, classes = ours[0, :, None], true[labels >= 0], labels[labels >= 0]

    def area(low, high):
        return (high - low).clip(0).prod(-1)

    shared = area(np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:])
    union = area(a[..., :2], a[..., 2:]) + area(b[:, :2], b[:, 2:]) - shared
    hull = area(np.minimum(a, b)[..., :2], np.maximum(a, b)[..., 2:])
    costs = 5 * np.abs(centred(a) - centred(b)).sum(2) + 2 * (1 - shared / union + (hull - union) / hull)
    queries, objects = linear_sum_assignment(costs - shares[0][:, classes])
    wanted = np.full(7, 2)
    wanted[queries] = classes[objects]
    class_loss = np.average(-np.log(shares[0, range(7), wanted]), weights=np.where(wanted == 2, 0.1, 1))
    found = Candidates(ours, shares[..., :2], nothing=shares[..., 2])
    got = jax.jit(losses.query_loss, static_argnums=1)(found, (1, 1), labels, true)
    assert got == pytest.approx(class_loss + costs[queries, objects].mean(), rel=1e-4)


def test_a_dense_head_learns_tiny_objects_and_nothing_from_crowds():
    grid = grid_of([8], (32, 32))
    boxes, labels = np.float32([[[1, 1, 3, 3], [16, 16, 32, 32], [0, 0, 0, 0]]]), np.array([[1, -2, -1]])

    def loss(scores, objectness):
        found = Candidates(jax.numpy.hstack([grid.centres - 8, grid.centres + 8])[None], scores, objectness)
        return losses.dense_loss(found, grid, labels, boxes)

    scores, objectness = jax.jit(jax.grad(loss, (0, 1)))(np.full((1, 16, 2), 0.01), np.full((1, 16), 0.01))
    expected = np.ones((4, 4))
    expected[0, 0], expected[2:, 2:] = -1, 0
    np.testing.assert_array_equal(np.sign(objectness).reshape(4, 4), expected)
    assert np.sign(scores[0, 0]).tolist() == [1, -1] and not scores[0, 1:].any()


@pytest.mark.parametrize("seed", range(4))
def test_precision_agrees_with_pycocotools(seed):
    case = random_case(seed, pictures=8)
    np.testing.assert_allclose(tallied(case), by_pycocotools(case), atol=1e-12)


def test_a_whole_run(data, tmp_path, capsys):
    """On an export for one picture at a time, which ends in suppression."""
    detectors.with_nms(5, batch=1).save(source := tmp_path / "source.onnx")
    options = {"epochs": 10, "batch_size": 4, "learning_rate": 5e-3, "plot": tmp_path / "run.png", "progress": False}
    graphrt.finetune(source, data, output=(tuned := tmp_path / "tuned.onnx"), **options)
    new = list(drawn(tmp_path / "new/images", 16, seed=1))
    figures = graphrt.evaluate(tuned, as_yolo(tmp_path / "new", new))
    assert figures["map50"] > 0.4 and figures["map50"] == pytest.approx(
        (figures["map50/red"] + figures["map50/green"]) / 2
    )
    small = graphrt.quantize(tuned, data)
    assert graphrt.evaluate(small, tmp_path / "new")["map50"] > figures["map50"] - 0.05
    assert main(["predict", str(tuned), str(new[1][0]), "--draw", str(tmp_path / "seen")]) in (0, None)
    best = json.loads(capsys.readouterr().out)["boxes"][0]
    assert any(label == best["label"] and np.abs(np.subtract(box, best["xyxy"])).max() < 12 for label, box in new[1][2])
    (seen,) = (tmp_path / "seen").iterdir()
    assert Image.open(seen).size == new[1][1] and not np.array_equal(Image.open(seen), Image.open(new[1][0]))
    (tmp_path / "new/data.yaml").write_text("train: images\nnames: [red, blue]\n")
    with pytest.raises(GraphrtError, match=r"\.txt, line \d has the label 'blue', but the model's classes are 'red'"):
        graphrt.evaluate(tuned, tmp_path / "new")


def test_a_recipe_that_does_not_fit_is_an_error(data):
    model = detectors.yolo8(2)
    model.metadata["labels"] = '["a", "b"]'
    for scores, message in [
        (["output0", 7, 4, None], "do not have the form"),
        (["output0", 1, 0, None], "none of the 2"),
    ]:
        settings = {"scores": [scores], "boxes": ["output0", 1, 0, 4]}
        model.metadata["graphrt.task"] = json.dumps({"version": 1, "name": "detection", "settings": settings})
        assert message in next(graphrt.predict(model, [data.parent / "images/1.png"], **PLAIN))["error"]
