"""Picture files, their folders, and the settings that prepare them."""

import json

import numpy as np
import pytest
from PIL import Image

from graphrt import GraphrtError
from graphrt.ir import Input, TensorType
from graphrt.training.data.companions import picture_settings
from graphrt.training.data.pictures import in_folders, located, read_pictures
from graphrt.training.data.preprocessing import preprocessing_for
from graphrt.training.data.tables import Row

GREYS = np.kron([[0, 51, 102], [153, 204, 255]], np.ones((8, 8))).astype("uint8")


def preprocessing(shape, config=None, line=False, dtype="float32", **flags):
    return preprocessing_for(Input("x", TensorType(("n", *shape), dtype)), config or {}, flags, line)


def test_every_format_mode_and_rotation_gives_the_same_pixels(tmp_path):
    grey, exif = Image.fromarray(GREYS), Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([np.where(GREYS == 255, 0, GREYS)] * 3 + [np.where(GREYS == 255, 0, 255)]).astype("uint8")
    pictures = {
        "a.BMP": (grey.convert("RGB"), {}),
        "b.gif": (grey, {}),
        "c.png": (Image.fromarray(GREYS.astype("uint16") * 257), {}),
        "d.png": (Image.fromarray(clear), {}),
        "e.tiff": (Image.fromarray(GREYS.astype("float32") / 255), {}),
        "f.JPG": (grey.rotate(90, expand=True), {"exif": exif, "quality": 100}),
        "g.jpeg": (grey.convert("CMYK"), {"quality": 100}),
        "h.webp": (grey.convert("RGB"), {"lossless": True}),
    }
    for name, (picture, options) in pictures.items():
        picture.save(tmp_path / name, **options)
    batch = preprocessing((3, 16, 24)).inputs([str(tmp_path / name) for name in pictures])["x"]
    np.testing.assert_allclose(batch, np.broadcast_to(GREYS / 255, (8, 3, 16, 24)), atol=0.005)


def test_layout_order_and_padding_follow_the_model(tmp_path):
    Image.new("RGB", (20, 10), (255, 51, 0)).save(path := str(tmp_path / "a.png"))
    line = preprocessing((3, 4, "w"), line=True, size=(4, 12)).inputs([path])["x"][0]
    np.testing.assert_allclose(line[:, 0, 7], [-1, -0.6, 1], atol=1e-6)
    assert not line[:, :, 8:].any()
    assert preprocessing((5, 6, 3), dtype="uint8").inputs([path])["x"][0, 4, 5].tolist() == [255, 51, 0]
    scaled = preprocessing((3, 2, 2), {"mean": (9,)}, mean=(0.5, 0, 1), std=(0.5,)).inputs([path])["x"]
    np.testing.assert_allclose(scaled[0, :, 0, 0], [1, 0.4, -2], atol=1e-6)
    for shape, flags, message in [
        ((3, "h", "w"), {}, "such as --size 224,224"),
        ((3, 4, 5), {"size": (5, 4)}, "must be 4,5"),
        ((1, 4, 4), {"mean": (0, 0, 0)}, "--mean has 3 numbers"),
        ((3, 4, 4), {"mean": (123.7,)}, "for pixels from 0 to 1"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            preprocessing(shape, **flags)


def test_flips_and_crops_happen_only_in_training(tmp_path):
    Image.fromarray(GREYS).save(path := str(tmp_path / "a.png"))
    flipping, cropping = (preprocessing((16, 24), **{flag: True}) for flag in ("flip", "crop"))
    assert set(flipping.inputs([path] * 20, np.random.default_rng(0))["x"][:, 0, 0].round(2)) == {0, np.float32(0.4)}
    assert len(np.unique(cropping.inputs([path] * 5, np.random.default_rng(0))["x"], axis=0)) == 5
    for how in (flipping, cropping):
        np.testing.assert_allclose(how.inputs([path])["x"][0], GREYS / 255, atol=1e-6)


HUGGING_FACE = {"size": {"shortest_edge": 16}, "crop_size": 8, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
PADDLEX = """PreProcess:
  transform_ops:
  - ResizeImage: {resize_short: 16}
  - CropImage: {size: 8}
  - NormalizeImage: {mean: [127.5, 127.5, 127.5], std: [63.75, 63.75, 63.75], scale: 1.0}
  - ToCHWImage: null
"""


@pytest.mark.parametrize("name", ["preprocessor_config.json", "inference.yml"])
def test_settings_beside_the_model_resize_crop_and_normalise(tmp_path, name):
    (tmp_path / name).write_text(json.dumps(HUGGING_FACE) if name.endswith("json") else PADDLEX)
    Image.fromarray(GREYS).save(path := str(tmp_path / "a.png"))
    how = preprocessing((3, "h", "w"), picture_settings(tmp_path / "model.onnx")[0])
    np.testing.assert_allclose(how.inputs([path])["x"][0, 0], (GREYS[4:12, 8:16] / 255 - 0.5) / 0.25, atol=1e-6)


def test_a_folder_gives_its_pictures_and_skips_the_rest(tmp_path):
    for name in ("cat/a.PNG", "cat/deep/no-suffix", "dog/b.png", ".cache/c.png", "loose.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(GREYS).save(tmp_path / name, "PNG")
    for name in ("cat/notes.txt", "cat/._a.PNG", "dog/Thumbs.db"):
        (tmp_path / name).write_text("no picture")
    with pytest.warns(UserWarning, match="Skipped 2 stray files"):
        assert [row.cells[1] for row in in_folders(tmp_path)] == ["cat", "cat", "dog"]
    (tmp_path / "cat").rename(tmp_path / "train")
    (tmp_path / "dog").rename(tmp_path / "val")
    with pytest.raises(GraphrtError, match="look like splits"):
        list(in_folders(tmp_path))


def test_each_bad_picture_is_named_with_its_line(tmp_path):
    (tmp_path / "d").mkdir()
    Image.effect_noise((64, 64), 50).save(tmp_path / "d/good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "d/good.jpg").read_bytes()[:-500])
    (tmp_path / "page.png").write_text("<html>")
    rows = [
        Row(f"line {n}", [name, "a"]) for n, name in enumerate(["d\\good.jpg", "cut.jpg", "page.png", "gone.png"], 1)
    ]
    with pytest.raises(GraphrtError, match=r"^line 2: .*truncated.*\nline 3: .*not a picture.*\nline 4: .*No such"):
        read_pictures(located(rows, tmp_path / "labels.csv"), preprocessing((8, 8)), lambda *_: None)
