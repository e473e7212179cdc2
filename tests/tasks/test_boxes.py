"""Reading boxes: every format, in the ways that tools lay it out, gives the objects that were drawn."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from graphrt import GraphrtError
from graphrt.tasks.detection.reading import read_examples
from tests.detectors import COLOURS, as_coco, as_yolo, drawn


def as_voc(folder, pictures):
    folder.mkdir(exist_ok=True)
    for path, (width, height), objects in pictures:
        lines = [
            f"<annotation><filename>old.jpg</filename><size><width>{width}</width><height>{height}</height></size>"
        ]
        for label, box in objects:
            sides = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
            lines.append(f"<object><part><name>arm</name></part><name>{label}</name><bndbox>{sides}</bndbox></object>")
        (folder / f"{path.stem}.xml").write_text("\n".join([*lines, "</annotation>"]))


def as_table(path, pictures, header="path,label,xmin,ymin,xmax,ymax", cells=lambda label, box, size: [label, *box]):
    rows = [
        [picture.name, *(cells(*item, size) if item else [""] * 5)]
        for picture, size, objects in pictures
        for item in objects or [None]
    ]
    path.write_text("\n".join([header, *((";" if ";" in header else ",").join(map(str, row)) for row in rows)]))
    return path


def assert_reads(data, pictures, held_out=()):
    found = {Path(example.item).resolve(): example for example in read_examples(data)}
    assert len(found) == len(pictures) + len(held_out)
    for item in (*pictures, *held_out):
        example = found[item[0].resolve()]
        assert example.held_out == (item in held_out) and list(example.truth.labels) == [label for label, _ in item[2]]
        np.testing.assert_allclose(example.truth.boxes, np.reshape([box for _, box in item[2]], (-1, 4)), atol=1e-6)


@pytest.fixture
def pictures(tmp_path):
    return list(drawn(tmp_path / "images", 3))


@pytest.fixture
def splits(tmp_path):
    return [list(drawn(tmp_path / "images" / name, 3, seed)) for seed, name in enumerate(("train", "val"))]


def test_yolo(tmp_path, splits):
    settings = as_yolo(tmp_path, splits[0] + splits[1])
    (tmp_path / "labels/train/0.txt").unlink()  # A picture without objects needs no file.
    (tmp_path / "val.txt").write_text("".join(f"./images/val/{number}.png\n" for number in range(3)))
    for text in (
        "path: /another/machine\ntrain: images/train\nval: images/val\nnames:\n  0: red\n  1: green\n",
        "train: ../images/train\nval: [val.txt]\ntest:\nnc: 2\nnames: ['red', 'green']\n",
    ):
        settings.write_text(text)
        assert_reads(settings, *splits)
    assert_reads(tmp_path / "images/val", splits[1])
    settings.unlink()
    (tmp_path / "classes.txt").write_text("red\r\ngreen\r\n")
    assert_reads(tmp_path, *splits)


def test_yolo_polygons_and_names_that_yaml_would_take_for_flags(tmp_path, pictures):
    settings = as_yolo(tmp_path, pictures)
    settings.write_text("train: images\nval: images\nnames: [yes, no]\n")
    (tmp_path / "labels/0.txt").write_text("1 0.5 0.25 1 0.5 0 1\n" * 2)
    first = next(read_examples(settings))
    (width, height) = pictures[0][1]
    assert first.truth.labels == ("no",) and first.truth.boxes.tolist() == [[0, height / 4, width, height]]


def test_coco(tmp_path, splits):
    (folder := tmp_path / "annotations").mkdir()
    for name, some in zip(("train2017", "val2017"), splits, strict=True):
        (folder / f"instances_{name}.json").write_text(json.dumps(as_coco(some)))
    assert_reads(tmp_path, *splits)
    assert_reads(folder / "instances_val2017.json", splits[1])
    assert next(read_examples(tmp_path)).truth.classes == tuple(COLOURS)


def test_voc(tmp_path, pictures):
    as_voc(tmp_path / "Annotations", pictures)
    assert_reads(tmp_path, pictures)
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/val.txt").write_text("2\n")
    assert_reads(tmp_path, pictures[:2], pictures[2:])


@pytest.mark.parametrize(
    "header, cells",
    [
        ("filename,class,x1,y1,x2,y2", lambda label, box, _: [label, *box]),
        ("image,x0,y0,x1,y1,label", lambda label, box, _: [*box, label]),
        ("image,label,x,y,width,height", lambda label, box, _: [label, *box[:2], *np.subtract(box[2:], box[:2])]),
        (
            "file,cx,cy,w,h,label",
            lambda label, box, _: [*np.add(box[2:], box[:2]) / 2, *np.subtract(box[2:], box[:2]), label],
        ),
        (
            "Image;Label;XMin;YMin;XMax;YMax",
            lambda label, box, size: [label, *(str(n).replace(".", ",") for n in np.divide(box, size * 2))],
        ),
    ],
)
def test_tables(header, cells, tmp_path, pictures):
    assert_reads(as_table(tmp_path / "boxes.csv", pictures, header, cells), pictures)
    assert_reads(tmp_path, pictures)


@pytest.mark.parametrize(
    "line, message",
    [
        ("2 0.5 0.5 0.1 0.1", "line 3 has the class 2, but the classes are 0 to 1"),
        ("0 0.9 0.5 0.3 0.1", "line 3: the box from .* lies outside .*1.png"),
        ("0 40 50 10 10", "line 3: .* read as shares"),
        ("0 0.5 0.5 -0.1 0.1", "line 3: .* has no area"),
        ("0 0.5 0.5 nan 0.1", "line 3: .* lies outside"),
        ("0 0.5 0.5 0.1 0.1 0.9", "line 3 is '0 0.5"),
        ("red 0.5 0.5 0.1 0.1", "line 3 is 'red"),
    ],
)
def test_a_wrong_line_is_named(line, message, tmp_path, pictures):
    settings = as_yolo(tmp_path, pictures)
    with open(tmp_path / "labels/1.txt", "a") as file:
        file.write(line)
    with pytest.raises(GraphrtError, match=f"1.txt, {message}"):
        list(read_examples(settings))


def test_other_formats_name_the_place_too(tmp_path, pictures):
    pictures[1][2][1][1][2] = 500
    as_voc(tmp_path / "Annotations", pictures)
    (tmp_path / "boxes.json").write_text(json.dumps(coco := as_coco(pictures)))
    coco["annotations"][0]["category_id"] = 0
    (tmp_path / "unknown.json").write_text(json.dumps(coco))
    for data, message in [
        (tmp_path, r"1\.xml, line 3: .* outside"),
        (as_table(tmp_path / "boxes.csv", pictures), "boxes.csv, line 4: .* outside"),
        (tmp_path / "boxes.json", r"boxes.json, annotation 2 \(id 2\): .* outside"),
        (tmp_path / "unknown.json", r"annotation 1 \(id 1\) has the category_id 0"),
        (tmp_path / "images", "has no boxes in a format"),
    ]:
        with pytest.raises(GraphrtError, match=message):
            list(read_examples(data))


def test_a_picture_of_another_size_than_its_labels_state_is_refused(tmp_path, pictures):
    as_voc(tmp_path / "images", pictures)
    Image.new("RGB", (300, 200)).save(pictures[1][0])
    with pytest.raises(GraphrtError, match="which is 300 wide and 200 high. Was it resized"):
        list(read_examples(tmp_path))
