"""Masks in every form, the figures, and a segmenter that learns colours."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import graphrt
from graphrt import cli
from graphrt.tasks.data.preprocessing import Placement
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Picture
from graphrt.tasks.segmentation import legend, masks, scores

COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]])
QUARTERS = np.kron([[0, 1], [2, 0]], np.ones((4, 4), int)).astype(np.uint8)
PLAIN = {"mean": 0, "std": 1}


def segmenter(weights, bias, ending=None, size=("h", "w"), **attrs):
    """A layer on each pixel's colour."""
    weights, b = np.float32(weights)[..., None, None], graphrt.Builder()
    x, w = b.input("x", ["n", 3, *size], "float32"), b.param("w", weights.shape, "float32")
    y = b.op("conv", x, w, b.param("b", weights.shape[:1], "float32"))
    b.output("y", b.op(ending, y, **attrs) if ending else y)
    return graphrt.Model(b.build(), {"w": weights, "b": np.float32(bias)})


def by_colour(*args, **options):
    return segmenter([[0, 0, 0], [9, 0, 0], [0, 9, 0]], [4.5, 0, 0], *args, **options)


def save(path, pixels, palette=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(pixels)
    if palette is not None:
        picture.putpalette(np.uint8(palette).ravel().tolist())
    picture.save(path)


def legend_of(*forms, data="data", **options):
    for number, (pixels, *palette) in enumerate(forms):
        save(f"data/images/{number}.png", COLOURS[QUARTERS])
        save(f"data/masks/{number}_mask.png", pixels, *palette)
    found = [example.truth for example in masks.read_examples(Path(data), Options())]
    key = legend.of_masks(found, Options(**options))
    return key.classes, [key.numbered(mask)[::4, ::4].ravel().tolist() for mask in found]


@pytest.mark.parametrize(
    ("form", "classes", "numbers"),
    [
        ([QUARTERS], ("0", "1", "2"), [0, 1, 2, 0]),
        ([QUARTERS.astype(np.uint16)], ("0", "1", "2"), [0, 1, 2, 0]),
        ([np.uint8([0, 1, 3])[QUARTERS]], ("0", "1", "2", "3"), [0, 1, 3, 0]),
        ([np.uint8([0, 255, 1])[QUARTERS]], ("0", "1"), [0, -1, 1, 0]),
        ([np.uint8([0, 255, 255])[QUARTERS]], ("0", "255"), [0, 1, 1, 0]),
        ([QUARTERS > 0], ("0", "255"), [0, 1, 1, 0]),
        ([np.uint8([0, 128, 255])[QUARTERS]], ("0", "128", "255"), [0, 1, 2, 0]),
        ([np.stack([QUARTERS] * 3, -1)], ("0", "1", "2"), [0, 1, 2, 0]),
        ([COLOURS[QUARTERS]], ("0", "#00ff00", "#ff0000"), [0, 2, 1, 0]),
        ([QUARTERS, COLOURS], ("0", "1", "2"), [0, 1, 2, 0]),
        ([QUARTERS, np.zeros((4, 3))], ("0", "1", "2"), [0, 1, 2, 0]),
        ([np.uint8([0, 255, 1])[QUARTERS], np.arange(768) % 251], ("0", "1"), [0, -1, 1, 0]),
    ],
)
def test_the_forms_of_a_mask(form, classes, numbers):
    assert legend_of(form) == (classes, [numbers])


def test_palettes_that_were_numbered_anew_go_by_their_colours():
    assert legend_of([QUARTERS, COLOURS], [2 - QUARTERS, COLOURS[2::-1]])[1] == [[0, 2, 1, 0]] * 2


@pytest.mark.parametrize(
    ("name", "text", "form"),
    [
        ("classes.txt", "\ufeffground\r\nred wine\r\ngrass\r\n\r\n", QUARTERS),
        ("classes.txt", "ground\nred wine\ngrass", np.uint8([0, 128, 255])[QUARTERS]),
        ("class_dict.csv", "name,r,g,b\nground,0,0,0\nred wine,255,0,0\ngrass, 0, 255, 0", COLOURS[QUARTERS]),
        ("labelmap.txt", "# label:color\nground:0,0,0::\nred wine:255,0,0::\ngrass:0,255,0::", COLOURS[QUARTERS]),
    ],
)
def test_a_list_names_the_classes(name, text, form):
    Path("data").mkdir()
    Path("data", name).write_text(text, encoding="utf-8", newline="")
    assert legend_of([form]) == (("ground", "red wine", "grass"), [[0, 1, 2, 0]])


def test_a_value_to_ignore_is_known_or_asked_for():
    unclear = np.uint8([0, 255, 40])[QUARTERS]
    with pytest.raises(graphrt.GraphrtError, match="--ignore-label 255"):
        legend_of([unclear])
    assert legend_of([unclear], ignore_label="255")[1] == [[0, -1, 1, 0]]
    assert legend_of([unclear], ignore_label="none")[1] == [[0, 2, 1, 0]]
    assert legend_of([COLOURS[QUARTERS]], ignore_label="#FF0000")[1] == [[0, -1, 1, 0]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: save("data/masks/0_mask.png", QUARTERS[:6]), "8 wide and 6 high"),
        (lambda: save("data/masks/0_mask.png", np.arange(64, dtype=np.uint8).reshape(8, 8)), "smoothed"),
        (lambda: Image.fromarray(QUARTERS).save("data/masks/0_mask.png", "JPEG"), "JPEG"),
        (lambda: save("data/masks/1.png", QUARTERS), "no picture"),
        (lambda: save("data/masks/0.png", QUARTERS), "two masks"),
        (lambda: Path("data/classes.txt").write_text("a\nb"), "the 2 classes"),
        (lambda: Path("data/masks/0_mask.png").write_text("?"), "cannot be decoded"),
    ],
)
def test_bad_masks_are_named(spoil, message):
    legend_of([QUARTERS])
    spoil()
    with pytest.raises(graphrt.GraphrtError, match=message):
        legend_of()


def test_polygons_runs_and_crowds():
    save("images/a.png", COLOURS[QUARTERS])
    shapes = [
        {"category_id": 7, "segmentation": [[4, 0, 8, 0, 8, 4, 4, 4]]},
        {"category_id": 9, "segmentation": {"size": [8, 8], "counts": "44400000l0"}},
        {"category_id": 7, "iscrowd": 1, "segmentation": {"size": [8, 8], "counts": [36, 1, 27]}},
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 7, "name": "red"}, {"id": 9, "name": "green"}],
        "annotations": [shape | {"image_id": 1} for shape in shapes],
    }
    Path("coco.json").write_text(json.dumps(content))
    assert legend_of(data="coco.json") == (("background", "red", "green"), [[0, 1, 2, -1]])
    (example,) = masks.read_examples(Path("coco.json"), Options())
    assert np.argwhere(example.truth.codes() != QUARTERS).tolist() == [[4, 4]]
    assert (
        graphrt.evaluate(named(by_colour(), "background", "red", "green"), "coco.json", size=8, **PLAIN)["mean_iou"]
        == 1
    )
    content["annotations"][0]["segmentation"] = [[4, 0, 80, 0, 8, 4]]
    Path("coco.json").write_text(json.dumps(content))
    with pytest.raises(graphrt.GraphrtError, match="annotation 1 .*outside"):
        legend_of(data="coco.json")


def named(model, *classes):
    model.metadata["labels"] = json.dumps(classes)
    return model


@pytest.mark.parametrize("ending", [{}, {"ending": "softmax", "axis": 1}, {"ending": "argmax", "axis": 1}])
def test_a_mask_has_the_pictures_own_size(ending):
    truth = np.kron([[0, 1], [2, 0]], np.ones((12, 20), int))
    (result,) = graphrt.predict(by_colour(size=(24, 20), **ending), Image.fromarray(COLOURS[truth]), **PLAIN)
    np.testing.assert_array_equal(result["mask"], truth)


def test_scores_are_interpolated_as_pillow_does_and_a_letterbox_is_cut_off():
    planes = np.random.default_rng(0).normal(size=(4, 6, 5)).astype(np.float32)
    want = np.argmax([Image.fromarray(planes[..., n]).resize((48, 32), Image.BILINEAR) for n in range(5)], 0)
    np.testing.assert_array_equal(scores.mask_of(planes, Placement((48, 32), (0.5, 0.5), (0, 0)), (16, 24)), want)
    np.testing.assert_array_equal(scores.mask_of(planes, Placement((48, 16), (0.5, 0.5), (0, 4)), (16, 24)), want[8:24])


def test_the_figures_are_scikit_learns_for_folders_and_for_arrays():
    rng = np.random.default_rng(0)
    shown, true = rng.integers(0, 3, (2, 5, 8, 8), np.uint8)
    true[:, :2] = 255
    for number in range(5):
        save(f"data/images/{number}.png", COLOURS[shown[number]])
        save(f"data/masks/{number}.png", true[number])
    np.savez("data.npz", x=np.float32(COLOURS[shown] / 255).transpose(0, 3, 1, 2), y=true)
    want = jaccard_score(true[:, 2:].ravel(), shown[:, 2:].ravel(), average=None)
    for data, options in (("data", PLAIN), ("data.npz", {"ignore_label": 255})):
        figures = graphrt.evaluate(by_colour(size=(8, 8)), data, **options)
        np.testing.assert_allclose(
            [figures[f"iou/{n}"] for n in range(3)] + [figures["mean_iou"]], [*want, want.mean()]
        )


def test_a_single_score_learns_four_classes_and_the_file_says_so(capsys):
    rng = np.random.default_rng(0)
    truths = np.kron(rng.choice(4, (20, 4, 4), p=[0.82, 0.06, 0.06, 0.06]), np.ones((8, 8), int))
    for number, truth in enumerate(truths):
        save(f"data/{'val' if number < 6 else 'train'}/images/{number}.png", COLOURS[truth])
        save(f"data/{'val' if number < 6 else 'train'}/masks/{number}.png", COLOURS[truth])
    segmenter([[1, 1, 1]], [0], "sigmoid").save("finder.onnx")
    command = "finetune finder.onnx --data data -o mine.onnx --epochs 25 --learning-rate 0.3 --flip --plot run.png"
    assert cli.main(command.split()) == 0
    (chances,) = onnxruntime.InferenceSession("mine.onnx").run(
        None, {"x": np.float32(COLOURS / 255).T[None, ..., None]}
    )
    assert chances[0, ..., 0].argmax(0).tolist() == [0, 3, 2, 1] and np.allclose(chances.sum(1), 1)
    assert graphrt.evaluate("mine.onnx", "data")["mean_iou"] == 1
    assert cli.main(["predict", "mine.onnx", "data/val/images/0.png", "--draw", "seen"]) == 0
    assert Image.open("seen/0.png").size == (32, 32)


def coarse(ending):
    """Its features and an auxiliary head come before its scores, which `ending` gets at half of the picture's size."""
    b, rng = graphrt.Builder(), np.random.default_rng(0)
    x = b.input("x", [1, 3, 8, 8], "float32")
    features = b.op("conv", x, b.param("front", [4, 3, 2, 2], "float32"), strides=(2, 2))
    b.output("f", features := b.op("tanh", features))
    b.output("side", b.op("conv", features, b.param("small", [5, 4, 2, 2], "float32"), strides=(2, 2)))
    b.output("y", ending(b, lambda count: b.op("conv", features, b.param("w", [count, 4, 1, 1], "float32"))))
    program = b.build()
    return graphrt.Model(program, {n: rng.normal(0, 1, t.shape).astype("float32") for n, t, _ in program.params})


def enlarged(b, x, mode):
    return b.op("resize", x, np.float32([1, 1, 2, 2]), mode=mode)


def enlarged_numbers(b, head):
    return enlarged(b, b.op("cast", b.op("argmax", head(5), axis=1, keepdims=True), dtype="float32"), "nearest")


def enlarged_sigmoid(b, head):
    return enlarged(b, b.op("sigmoid", head(1)), "linear")


@pytest.mark.parametrize("ending", [enlarged_numbers, enlarged_sigmoid])
def test_onnxruntime_gives_the_figure_of_a_model_with_several_outputs_and_a_resize(ending):
    truths, said = np.random.default_rng(0).integers(0, 3, (6, 8, 8), np.uint8), []
    for number, truth in enumerate(truths):
        save(f"data/images/{number}.png", COLOURS[truth])
        save(f"data/masks/{number}.png", truth)
    options = {"validation": "data", "epochs": 1, "checkpoint": "run", "progress": False, "report": said.append}
    for _ in range(2):
        graphrt.finetune(coarse(ending), "data", output="mine.onnx", **options)
    session, pictures = onnxruntime.InferenceSession("mine.onnx"), np.float32(COLOURS[truths] / 255)
    maps = np.concatenate([session.run(["y"], {"x": each.transpose(2, 0, 1)[None]})[0] for each in pictures])
    assert ending is enlarged_numbers or np.allclose(maps.sum(1), 1)
    found = maps[:, 0] if ending is enlarged_numbers else maps.argmax(1)
    assert said[-2].endswith(f"{jaccard_score(truths.ravel(), found.ravel(), average='macro'):.4g} after.")
    assert "Do not use the result's 'side'" in "".join(said) and "Resuming from run" in "".join(said)


def test_features_are_not_taken_for_scores():
    assert scores.scores_of(coarse(lambda _, head: head(5)), Picture(), None).output == "y"
