"""Pictures with boxes, in any of the four formats. Every picture is decoded, and every box checked, before training."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.tasks.ahead import ahead
from graphrt.tasks.data.coco import Annotation, coco_files, is_coco, read_coco
from graphrt.tasks.data.decoding import decoded, has_picture_suffix
from graphrt.tasks.data.folders import with_own_splits
from graphrt.tasks.data.pictures import files_under
from graphrt.tasks.detection import table, voc, yolo
from graphrt.tasks.detection.boxes import Labelled, Truth, Written
from graphrt.tasks.examples import Example

_MOST_COMPLAINTS = 10
_SLACK = 0.01  # A box may pass its picture's edge by this share, or by a pixel, and is then clipped.

Reader = Callable[[], Iterable[Labelled]]


def read_examples(path: Path) -> Iterator[Example]:
    if (reader := reader_for(path)) is None:
        raise GraphrtError(
            f"{path} has no boxes in a format that graphrt reads: YOLO's (a data.yaml, or images/ and labels/), "
            "COCO's JSON, Pascal VOC's XML, or a CSV with the columns path, label, xmin, ymin, xmax and ymax."
        )
    complaints = []
    for result in ahead(_example_or_complaint, reader(), per_thread=4):
        if isinstance(result, Example):
            yield result
            continue
        complaints.append(result)
        if len(complaints) == _MOST_COMPLAINTS:
            break
    if complaints:
        raise GraphrtError("\n".join(complaints) + " There may be more." * (len(complaints) == _MOST_COMPLAINTS))


def surely_has_boxes(path: Path) -> bool:
    """Without a search through a folder that may hold classes."""
    if path.is_dir():
        return any((path / name).is_dir() for name in ("labels", "Annotations")) and bool(reader_for(path))
    return path.suffix.lower() in (".yaml", ".yml") or is_coco(path) or table.has_boxes(path)


def may_be_classes(path: Path) -> bool:
    return path.is_dir() and sum(map(Path.is_dir, path.iterdir())) > 1 and not reader_for(path)


def reader_for(path: Path) -> Reader | None:
    if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
        return partial(yolo.read_settings, path)
    if not path.is_dir():
        return partial(_read_coco if is_coco(path) else table.read_boxes, path)
    settings = sorted(file for file in (*path.glob("*.yaml"), *path.glob("*.yml")) if b"train" in file.read_bytes())
    if settings := [file for file in settings if file.stem in ("data", "dataset")] or settings * (len(settings) == 1):
        return partial(yolo.read_settings, settings[0])
    files = list(files_under(path))
    if any(yolo.label_file(file).is_file() for file in files if has_picture_suffix(file)):
        return partial(yolo.read_folder, path, files)
    if found := [file for file in files if file.lower().endswith(".xml")]:
        return partial(voc.read_voc, path, found)
    if sets := coco_files(path, files):
        return partial(_read_each, _read_coco, sets)
    if found := [file for file in files if file.lower().endswith((".csv", ".tsv")) and table.has_boxes(Path(file))]:
        return partial(_read_each, table.read_boxes, with_own_splits(path, found))
    return None


def _read_each(read: Callable[[Path], Iterable[Labelled]], files: list[tuple[str, bool]]) -> Iterator[Labelled]:
    for file, held_out in files:
        yield from (item._replace(held_out=held_out) for item in read(Path(file)))


def _read_coco(path: Path) -> Iterator[Labelled]:
    def written(item: Annotation) -> Written:
        try:
            x, y, width, height = map(float, item.fields["bbox"])
        except (KeyError, TypeError, ValueError):
            raise GraphrtError(
                f"{path}, {item.place} needs a bbox of four numbers: left, top, width, height."
            ) from None
        return Written(item.label, (x, y, x + width, y + height), item.place, item.crowd)

    classes, pictures = read_coco(path)
    for picture in pictures:
        yield Labelled(picture.path, str(path), list(map(written, picture.annotations)), classes, picture.size)


def _example_or_complaint(item: Labelled) -> Example | str:
    try:
        picture = decoded(item.picture, "RGB")
    except GraphrtError as error:
        return str(error)
    (width, height), sides = picture.size, np.tile(picture.size, 2)
    shown = f"{item.picture}, which is {width} wide and {height} high"
    if item.size not in (None, picture.size):
        stated = "{:g} wide and {:g} high".format(*item.size or ())
        return f"{item.file} has boxes for a picture that is {stated}, and not for {shown}. Was it resized, or turned?"
    boxes = np.array([each.box for each in item.objects], float).reshape(-1, 4) * (sides if item.shares else 1)
    slack, clipped = np.maximum(_SLACK * sides, 1), boxes.clip(0, sides)
    for each, box, inner in zip(item.objects, boxes, clipped, strict=True):
        outside = not (np.abs(box - inner) <= slack).all()
        if outside or not (inner[2:] > inner[:2]).all():
            fault = f"lies outside {shown}" if outside else "has no area"
            advice = " Its numbers are read as shares of the picture's sides." * item.shares
            span = "from ({:g}, {:g}) to ({:g}, {:g})".format(*box)
            return f"{item.file}, {each.place}: the box {span} {fault}.{advice}"
    labels, _, places, ignored = zip(*item.objects, strict=True) if item.objects else ((),) * 4
    labels, classes = (tuple(map(_plain, names)) for names in (labels, item.classes))
    truth = Truth(labels, clipped, np.array(ignored, bool), classes, places, picture.size)
    return Example(item.picture, truth, item.file, xxhash.xxh3_64_intdigest(picture.tobytes(), width), item.held_out)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())
