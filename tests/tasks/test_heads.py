"""The head fits the job, and a tuned file alone gives the figure that was printed."""

import ast
import itertools
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

import graphrt
from graphrt.tasks import heads
from graphrt.tasks.finetuning import tune
from tests.tasks.models import VECTORS, linear_on_colours, save_colour, save_encoder

COLOURS = np.random.default_rng(0).integers(0, 256, (90, 3))


def tuned(model, labels, **options):
    """The report on 30 held-out colours, and what onnxruntime gives for them. The file must need nothing beside it."""
    rows = [
        f"{save_colour(f'{n}.png', colour)},{label}"
        for n, (colour, label) in enumerate(zip(COLOURS, labels, strict=True))
    ]
    for name, some in (("train.csv", rows[30:]), ("test.csv", rows[:30])):
        Path(name).write_text("\n".join(["path,label", *some]))
    report = tune(model, "train.csv", validation="test.csv", output="out.onnx", epochs=2, mean=0.5, **options).after
    Path("alone").mkdir()
    shutil.move("out.onnx", "alone")
    assert graphrt.evaluate("alone/out.onnx", "test.csv")[report.figure] == report.figures[report.figure]
    pixels = np.broadcast_to(COLOURS[:30, :, None, None] / 255 - 0.5, (30, 3, 4, 4)).astype("float32")
    return report.figures, onnxruntime.InferenceSession("alone/out.onnx").run(None, {"x": pixels})[0]


def test_regression_learns_prices_and_drops_a_softmax():
    prices = 5e7 + 4e4 * COLOURS[:, 0]
    figures, found = tuned(linear_on_colours(np.eye(3), ending="softmax"), prices, task="regression")
    assert figures["mae"] == pytest.approx(np.abs(found[:, 0] - prices[:30]).mean(), abs=8)
    assert figures["mae"] < 0.01 * prices.std() and graphrt.load("alone/out.onnx").params.keys() == {"w", "b"}


def test_a_single_score_stays_one_and_keeps_its_direction():
    bright = COLOURS.sum(1) > 382
    figures, found = tuned(linear_on_colours([[4]] * 3), np.where(bright, "match", "other"))
    assert found.shape == (30, 1) and figures["accuracy"] == np.mean((found[:, 0] > 0) == bright[:30]) > 0.9
    assert next(graphrt.predict("alone/out.onnx", [Image.new("RGB", (1, 1), "white")]))["label"] == "match"


def test_several_labels_get_a_sigmoid_and_known_classes_keep_their_weights():
    model = linear_on_colours(9 * np.eye(3), ending="softmax", names="{0: 'r', 1: 'g', 2: 'x'}", task="classify")
    figures, found = tuned(model, [";".join(itertools.compress("rgb", colour > 127)) for colour in COLOURS])
    names = ast.literal_eval(graphrt.load("alone/out.onnx").metadata["names"])
    chosen, true = found[:, [list(names.values()).index(name) for name in "rgb"]] > 0.5, COLOURS[:30] > 127
    assert (
        figures["f1"] == pytest.approx(2 * (chosen & true).sum() / (chosen.sum() + true.sum())) and figures["f1"] > 0.9
    )


def test_a_head_alone_matches_a_logistic_regression():
    rng, b = np.random.default_rng(0), graphrt.Builder()
    x = (3 + 0.1 * rng.normal(size=(1200, 40))).astype("float32")  # Features that share a large part, as embeddings do.
    y = ((x - 3) @ rng.normal(size=(40, 4)) + 0.2 * rng.normal(size=(1200, 4))).argmax(1)
    scores = b.op("matmul", b.input("x", ["n", 40], "float32"), b.param("w", [40, 2], "float32"))
    b.output("y", b.op("add", scores, b.param("b", [2], "float32")))
    model = graphrt.Model(b.build(), {"w": np.ones((40, 2)), "b": np.zeros(2)})
    np.savez("d.npz", x=x[:250], labels=y[:250])
    result = graphrt.finetune(model, "d.npz", classes=4, train_only="head", epochs=1, progress=False)
    peer = max(
        LogisticRegression(C=c, max_iter=999).fit(x[:200] - 3, y[:200]).score(x[250:] - 3, y[250:]) for c in (1, 100)
    )
    assert np.mean(result.run({"x": x[250:]})["y"].argmax(1) == y[250:]) > peer - 0.02 > 0.6


@pytest.mark.parametrize(
    ("kind", "expected"), [("max", [3, 3]), ("last", [3, 0]), ("cls", [0, 3]), ("mean", [1.5, 1.5])]
)
def test_pooling_in_the_graph_leaves_out_the_padding(kind, expected):
    save_encoder()
    pooling = heads.Pooling(kind, ("attention_mask", 0))
    model, name = heads.with_pooling(graphrt.load("model.onnx"), "states", VECTORS[None], pooling)
    assert model.run({"input_ids": [[1, 2, 4]], "attention_mask": [[1, 1, 0]]})[name].tolist() == [expected]


def test_a_recogniser_reads_from_right_to_left():
    b = graphrt.Builder()
    columns = b.op("transpose", b.op("reduce_mean", b.input("x", ["n", 3, 1, 3], "float32"), [2]), perm=(0, 2, 1))
    b.output("p", b.op("softmax", b.op("matmul", columns, b.param("w", [3, 5], "float32"))))
    model = graphrt.Model(b.build().with_metadata({"character": "א\nב\nג"}), {"w": 9 * np.eye(3, 5, 1)[::-1]})
    Image.fromarray(255 * np.eye(3, dtype="uint8")[None]).save("line.png")
    Path("labels.txt").write_text("line.png\tגבא\nline.png\tגב\n", "utf-8")
    assert next(graphrt.predict(model, ["line.png"]))["text"] == "גבא"
    assert graphrt.evaluate(model, "labels.txt") == {"character_error_rate": 0.2, "line_accuracy": 0.5}
