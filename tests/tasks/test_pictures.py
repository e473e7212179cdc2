"""Picture files, their folders, and the settings that prepare them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphrt
from graphrt import GraphrtError
from graphrt.tasks.data.decoding import decoded
from graphrt.tasks.data.pictures import checked_pictures, in_folders, listed_in
from graphrt.tasks.data.preprocessing import line_for, picture_for, preprocessing_for
from graphrt.tasks.data.resizing import resized
from graphrt.tasks.data.tables import Row
from graphrt.tasks.ecosystems import recipe_around
from graphrt.tasks.examples import Example, gathered
from graphrt.tasks.options import options_from
from graphrt.tasks.source import Source
from tests.processes import python
from tests.tasks.models import colour_classifier, save_colour

GREYS = np.kron([[0, 51, 102], [153, 204, 255]], np.ones((8, 8))).astype("uint8")
Y, X = np.mgrid[:150, :227]
SCENE = Image.fromarray(np.stack([X, Y * 1.7, 127 + 120 * np.sin(X / 9)], -1).astype("uint8"))


def preprocessing(shape, choose=picture_for, dtype="float32", metadata=None, **flags):
    """For a model in the current folder."""
    b = graphrt.Builder()
    b.output("y", b.input("x", ["n", *shape], dtype))
    source = Source(graphrt.Model(b.build()), path := Path("model.onnx"), recipe_around(path, metadata or {}))
    return preprocessing_for(source.model.program.inputs, choose(source, options_from(flags)[0], training=True))


def pixels(how, item):
    return how.prepare(item)[0][0]["x"]


def test_every_format_mode_and_rotation_gives_the_same_pixels():
    grey, exif = Image.fromarray(GREYS), Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([np.where(GREYS == 255, 0, GREYS)] * 3 + [np.where(GREYS == 255, 0, 255)]).astype("uint8")
    floats = GREYS.astype("float32") / 255
    floats[0, 0], floats[-1, -1] = np.nan, 1.001
    pictures = {
        "a.BMP": (grey.convert("RGB"), {}),
        "b.gif": (grey, {}),
        "c.png": (Image.fromarray(GREYS.astype("uint16") * 257), {}),
        "d.png": (Image.fromarray(clear), {}),
        "e.tiff": (Image.fromarray(floats), {}),
        "f.JPG": (grey.rotate(90, expand=True), {"exif": exif, "quality": 100}),
        "g.jpeg": (grey.convert("CMYK"), {"quality": 100}),
        "h.webp": (grey.convert("RGB"), {"lossless": True}),
    }
    for name, (picture, options) in pictures.items():
        picture.save(name, **options)
    batch = [pixels(preprocessing((3, 16, 24)), item) for item in (*pictures, Image.open("f.JPG"))]
    np.testing.assert_allclose(batch, np.broadcast_to(GREYS / 255, (9, 3, 16, 24)), atol=0.005)


@pytest.mark.parametrize("values", [X.astype("uint16"), X.astype("float32") / 113 - 1, X.astype("float32") / 100])
def test_a_picture_whose_white_is_unclear_is_refused(values):
    with pytest.raises(GraphrtError, match="not clear what white is"):
        decoded(Image.fromarray(values), "L")


def test_layout_order_and_padding_follow_the_model():
    picture = Image.new("RGB", (20, 10), (255, 51, 0))
    line = pixels(preprocessing((3, 4, "w"), line_for, size=(4, 12)), picture)
    np.testing.assert_allclose(line[:, 0, 7], [-1, -0.6, 1], atol=1e-6)
    assert line.shape == (3, 4, 12) and not line[:, :, 8:].any()
    assert pixels(preprocessing((5, 6, 3), dtype="uint8"), picture)[4, 5].tolist() == [255, 51, 0]
    scaled = pixels(preprocessing((3, 2, 2), mean=(0.5, 0, 1), std=0.5), picture)
    np.testing.assert_allclose(scaled[:, 0, 0], [1, 0.4, -2], atol=1e-6)
    for shape, flags, message in [
        ((3, "h", "w"), {}, "such as --size 224,224"),
        ((3, 4, 5), {"size": (5, 4)}, "must be 4,5"),
        ((1, 4, 4), {"mean": (0, 0, 0)}, "--mean has 3 numbers"),
        ((3, 4, 4), {"mean": (123.7,)}, "for pixels from 0 to 1"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            preprocessing(shape, **flags)


def test_flips_and_crops_happen_only_in_training():
    Image.fromarray(GREYS).save("a.png")
    examples, rows = gathered([Example("a.png", 0, "")], ""), np.zeros(20, int)
    how = preprocessing((16, 24))
    flipping, cropping = (how.dataset(examples, len, options_from({flag: True})[0]).read for flag in ("flip", "crop"))
    assert set(flipping(rows, np.random.default_rng(0))[0]["x"][:, 0, 0].round(2)) == {0, np.float32(0.4)}
    assert len(np.unique(cropping(rows, np.random.default_rng(0))[0]["x"], axis=0)) == 20
    for read in (flipping, cropping):
        np.testing.assert_allclose(read(rows, None)[0]["x"][0], GREYS / 255, atol=1e-6)


def middle(width, height, side=56, left=None, resample=2):
    top, left = (height - side) // 2, (width - side) // 2 if left is None else left
    return np.asarray(SCENE.resize((width, height), resample))[top : top + side, left : left + side] / 255


HALVES = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2}
CROP = {"do_center_crop": True, "crop_size": {"height": 56, "width": 56}}


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("ViTFeatureExtractor", {"size": 56}, middle(56, 56) * 2 - 1),
        ("CLIPFeatureExtractor", CROP | {"size": 56}, middle(84, 56) * 2 - 1),
        ("ConvNextFeatureExtractor", {"size": 56, "crop_pct": 0.875}, middle(96, 64) * 2 - 1),
        ("MobileViTImageProcessor", CROP | {"size": {"shortest_edge": 64}}, middle(96, 64)[..., ::-1]),
        ("EfficientNetImageProcessor", {"size": {"height": 56, "width": 56}}, middle(56, 56) * 4 - 2),
        ("LevitImageProcessor", CROP | {"size": {"shortest_edge": 56}}, middle(96, 64) * 2 - 1),
        ("PoolFormerImageProcessor", CROP | {"size": 56, "crop_pct": 0.875}, middle(96, 64) * 2 - 1),
        ("DeiTFeatureExtractor", CROP | {"size": 64}, middle(64, 64) * 2 - 1),
    ],
)
def test_the_processors_of_transformers_are_followed(kind, config, expected):
    Path("preprocessor_config.json").write_text(json.dumps(HALVES | config | {"image_processor_type": kind}))
    np.testing.assert_allclose(pixels(preprocessing((3, "h", "w")), SCENE).transpose(1, 2, 0), expected, atol=0.02)


def test_timm_rounds_its_crop_and_a_flag_comes_first():
    settings = {"input_size": [3, 56, 56], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.25] * 3}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    expected = (middle(93, 62, left=18, resample=3).transpose(2, 0, 1) - 0.5) / 0.25
    np.testing.assert_allclose(pixels(preprocessing((3, "h", "w")), SCENE), expected, atol=0.02)
    np.testing.assert_allclose(pixels(preprocessing((3, "h", "w"), std=0.5), SCENE), expected / 2, atol=0.02)


def test_paddles_steps_are_followed():
    steps = [{"ResizeImage": {"resize_short": 16}}, {"CropImage": {"size": 8}}, {"ToCHWImage": None}]
    steps += [{"NormalizeImage": {"mean": [127.5] * 3, "std": [63.75] * 3, "scale": 1.0}}]
    Path("inference.yml").write_text(json.dumps({"PreProcess": {"transform_ops": steps}}))
    found = pixels(preprocessing((3, "h", "w")), Image.fromarray(GREYS))[0]
    np.testing.assert_allclose(found, (GREYS[4:12, 8:16] / 255 - 0.5) / 0.25, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "config", "setting"),
    [
        ("preprocessor_config.json", {"size": 8, "do_thumbnail": True}, "do_thumbnail = True"),
        ("preprocessor_config.json", {"size": {"max_height": 8}}, "size = {'max_height': 8}"),
        ("config.json", {"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode = 'border'"),
        ("inference.yml", {"PreProcess": {"transform_ops": [{"AutoContrast": None}]}}, "AutoContrast"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(name, config, setting):
    Path(name).write_text(json.dumps(config))
    with pytest.raises(GraphrtError, match=f"{name} has the setting {setting}.*give --size, --mean and --std"):
        preprocessing((3, 8, 8))
    assert preprocessing((3, 8, 8), size=8, mean=0, std=1).size == (8, 8)


def test_a_letterbox_knows_where_the_picture_lies():
    how = preprocessing((3, 12, 12), metadata={"task": "detect", "imgsz": "[12, 12]"})
    (row,), placement = how.prepare(Image.fromarray(GREYS))
    np.testing.assert_allclose(
        row["x"][0] * 255, np.pad(GREYS[::2, ::2], ((2, 2), (0, 0)), constant_values=114), atol=1e-4
    )
    assert placement.to_own([0, 2, 12, 10]).tolist() == [0, 0, 24, 16] and placement.to_model([8, 8]).tolist() == [4, 6]


def test_opencvs_filter_does_not_smooth_what_it_shrinks():
    stripes = Image.fromarray(np.tile(np.uint8([0, 240, 0]), (3, 4)))
    assert resized(stripes, (4, 1), (0, 0, 12, 3), "opencv_linear").ravel().tolist() == [240] * 4


def save_greys(*names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(GREYS).save(name, "PNG")


def test_a_folder_gives_its_pictures_through_links_and_skips_the_rest():
    save_greys("d/cat/a.PNG", "d/cat/deep/no-suffix", "d/dog/b.png", "d/.cache/c.png", "d/loose.png", "older/e.png")
    for name in ("d/cat/notes.txt", "d/cat/._a.PNG", "d/dog/Thumbs.db"):
        Path(name).write_text("no picture")
    Path("d/dog/older").symlink_to(Path("older").absolute())
    Path("older/circle").symlink_to(Path("d").absolute())
    with pytest.warns(UserWarning, match="Skipped 2 stray files"):
        assert [row.cells[1] for row in in_folders(Path("d"))] == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train val", "look like splits"),
        ("seg_train seg_test seg_pred", "look like splits"),
        ("training_set test_set", "look like splits"),
        ("images masks", "boxes or masks"),
        ("JPEGImages Annotations", "boxes or masks"),
        ("train plane", None),
        ("mask no_mask", None),
    ],
)
def test_folders_that_are_no_classes_are_refused(folders, message):
    save_greys(*(f"d/{folder}/a.png" for folder in folders.split()))
    if message is None:
        assert {row.cells[1] for row in in_folders(Path("d"))} == set(folders.split())
    else:
        with pytest.raises(GraphrtError, match=message):
            list(in_folders(Path("d")))


def test_each_bad_picture_is_named_with_its_line():
    Path("d").mkdir()
    Image.effect_noise((64, 64), 50).save("d/good.jpg")
    Path("cut.jpg").write_bytes(Path("d/good.jpg").read_bytes()[:-500])
    Path("page.png").write_text("<html>")
    rows = [
        Row(f"line {n}", [name, "a"]) for n, name in enumerate(["d\\good.jpg", "cut.jpg", "page.png", "gone.png"], 1)
    ]
    with pytest.raises(GraphrtError, match=r"^line 2: .*truncated.*\nline 3: .*not a picture.*\nline 4: .*No such"):
        list(checked_pictures(listed_in(rows, Path("labels.csv"))))


def test_the_pictures_of_one_row_and_those_with_equal_pixels_are_copies():
    save_greys("a.png")
    Image.fromarray(GREYS).save("b.bmp")
    SCENE.save("c.png")
    rows = [Row("", [cell, "x"]) for cell in ('["a.png", "c.png"]', "b.bmp", "c.png")]
    keys = [example.key for example in checked_pictures(listed_in(rows, Path("labels.txt")))]
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_a_table_names_pictures_in_utf8_whatever_the_locale():
    colour_classifier().save("m.onnx")
    Path("data.csv").write_text(f"path,label\n{save_colour('é.png', 'red')},red\n", "utf-8")
    code = "import graphrt; print(graphrt.evaluate('m.onnx', 'data.csv')['accuracy'])"
    assert float(python(code, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0").stdout) == 1
