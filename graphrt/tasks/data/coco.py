"""COCO's JSON: pictures, categories, and annotations that join the two."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.errors import GraphrtError
from graphrt.formats.reading import reading
from graphrt.tasks.data.folders import PictureFinder, with_own_splits
from graphrt.tasks.data.pictures import files_under


class Annotation(NamedTuple):
    place: str  # Its place in the file, for messages.
    label: str
    crowd: bool
    fields: dict[str, Any]  # As the file has them, such as "bbox" and "segmentation".


class CocoPicture(NamedTuple):
    path: str
    size: tuple[float, float] | None  # The width and height that the file states.
    annotations: list[Annotation]


def is_coco(path: Path) -> bool:
    """By its keys, without parsing what may be a large file of another kind."""
    if path.suffix.lower() != ".json":
        return False
    with reading(path) as file:
        content = file.read()
    return all(key in content for key in (b'"images"', b'"categories"'))


def coco_files(root: Path, files: Iterable[str] | None = None) -> list[tuple[str, bool]]:
    """Those to read in a folder, and whether each is held out."""
    files = files_under(root) if files is None else files
    found = [file for file in files if is_coco(Path(file)) and not re.search("caption|keypoint", Path(file).name)]
    return with_own_splits(root, found)


def read_coco(path: Path) -> tuple[tuple[str, ...], list[CocoPicture]]:
    """The classes in the order of their ids, and every picture."""
    with reading(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise GraphrtError(f"{path} is not JSON: {error}.") from error
    with _understood(path, "its top level"):
        categories, images, annotations = (list(content[key]) for key in ("categories", "images", "annotations"))
    with _understood(path, "a category"):
        names = {item["id"]: str(item["name"]).strip() for item in sorted(categories, key=lambda item: item["id"])}
    with _understood(path, "an image"):
        files = {item["id"]: (str(item["file_name"]), _size(item)) for item in images}
    if len(files) < len(images) or len(names) < len(categories):
        raise GraphrtError(f"{path} gives the same id to two {'images' if len(files) < len(images) else 'categories'}.")
    found: defaultdict[Any, list[Annotation]] = defaultdict(list)
    for number, item in enumerate(annotations, 1):
        place = f"annotation {number}" + (f" (id {item['id']})" if isinstance(item, dict) and "id" in item else "")
        with _understood(path, place):
            for key, known, listed in (("category_id", names, "categories"), ("image_id", files, "images")):
                if item[key] not in known:
                    raise GraphrtError(f"{path}, {place} has the {key} {item[key]!r}, which none of the {listed} has.")
            found[item["image_id"]].append(
                Annotation(place, names[item["category_id"]], bool(item.get("iscrowd")), item)
            )
    finder = PictureFinder()
    pictures = [
        CocoPicture(finder.find(name, path, str(path)), size, found[key]) for key, (name, size) in files.items()
    ]
    return tuple(dict.fromkeys(names.values())), pictures


def _size(image: dict[str, Any]) -> tuple[float, float] | None:
    return (float(image["width"]), float(image["height"])) if image.get("width") and image.get("height") else None


@contextmanager
def _understood(path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise GraphrtError(f"{path} is not in COCO's format: {place} has no {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise GraphrtError(f"{path} is not in COCO's format: {place} has another form ({error}).") from None
