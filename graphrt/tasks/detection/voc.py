"""Pascal VOC's format: an XML file for each picture."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from graphrt.errors import GraphrtError
from graphrt.formats.reading import reading
from graphrt.tasks.data.folders import PictureFinder, split_named, split_of, with_splits
from graphrt.tasks.data.tables import lines_of
from graphrt.tasks.detection.boxes import Labelled, Written


def read_voc(root: Path, files: list[str]) -> Iterator[Labelled]:
    """The splits are folders, or else the lists in ImageSets/Main."""
    lists = {split: path for path in sorted(root.glob("ImageSets/Main/*.txt")) if (split := split_named([path.stem]))}
    listed = {
        line.strip(): split for split in ("train", "test", "val") if split in lists for line in lines_of(lists[split])
    }
    splits = {path: split_of(path, root) or listed.get(Path(path).stem) for path in files}
    finder = PictureFinder()
    for name, held_out in with_splits(splits):
        path = Path(name)
        top = _parsed(path)
        try:  # Tools find a picture by the file's own name, so the name inside is often out of date.
            picture = finder.find(f"{path.stem}.jpg", path, name, any_suffix=True)
        except GraphrtError:
            picture = finder.find((top.findtext("filename") or path.stem).strip(), path, name, any_suffix=True)
        stated = top.find("size")
        width, height = (0, 0) if stated is None else _numbers(stated, ("width", "height"), path, "0")
        objects = [_object(item, path) for item in top.findall("object")]
        yield Labelled(picture, name, objects, size=(width, height) if width and height else None, held_out=held_out)


def _object(item: Element, path: Path) -> Written:
    label, box, place = (item.findtext("name") or "").strip(), item.find("bndbox"), f"line {item.get('line')}"
    if not label or box is None:
        raise GraphrtError(f"{path}, {place}: the object has no <{'bndbox' if label else 'name'}>.")
    difficult = (item.findtext("difficult") or "").strip() == "1"
    return Written(label, _numbers(box, ("xmin", "ymin", "xmax", "ymax"), path), place, difficult)


def _numbers(parent: Element, names: tuple[str, ...], path: Path, default: str = "") -> tuple[float, ...]:
    try:
        return tuple(float(parent.findtext(name) or default) for name in names)
    except ValueError:
        found = ", ".join(f"{name} is {parent.findtext(name)!r}" for name in names)
        raise GraphrtError(f"{path}, line {parent.get('line')} must have numbers, but {found}.") from None


def _parsed(path: Path) -> Element:
    """Each element has its line as an attribute."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, _: builder.start(tag, {"line": str(parser.CurrentLineNumber)})
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    with reading(path) as file:
        try:
            parser.ParseFile(file)
        except (expat.ExpatError, ValueError, LookupError) as error:
            raise GraphrtError(f"{path} is not XML: {error}.") from error
    if (top := builder.close()).tag != "annotation":
        raise GraphrtError(f"{path} starts with <{top.tag}>, but Pascal VOC's files start with <annotation>.")
    return top
