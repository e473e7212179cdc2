"""The recipe: how a raw item becomes a model's inputs, and what its outputs mean. docs/formats.md has the format.

It lies in the metadata under several keys, so that an edit can drop just the part that it makes untrue.
"""

import ast
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.ir.metadata import CLASS_METADATA, PREPROCESSING, TASK, TOKENIZER
from graphrt.tasks.fields import FLAG, Check, changed, checked, holding, list_of, number, one_of, text, whole

VERSION = 1
LONGEST_SIDE = 8192
LONGEST_LINE = 3200  # Pixels, as in PP-OCR.
MOST_TOKENS = 1 << 20
USUAL_LENGTH = 512  # Tokens, where nothing says how many the model takes.
LONGEST_TOKENIZER = 1 << 26  # Characters, like the next two.
_LONGEST_SECTION = 1 << 20
_LONGEST_LIST = 1 << 24

PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # In the order of Pillow's numbers.
OPENCV_FILTERS = ("opencv_nearest", "opencv_linear", "opencv_cubic")  # These do not smooth what they shrink.
SIZE = list_of(whole(1, LONGEST_SIDE), 2, 2)
MEAN, STD = list_of(number(-1e6, 1e6), 1, 3), list_of(number(1e-6, 1e6), 1, 3)
POOLING = one_of("mean", "cls", "max", "last")


@dataclass(frozen=True)
class Picture:
    """How a picture gets its size, by `fit`:

    - stretch: it is resized to `scaled`, and the middle `size` is cut out.
    - cover: the same, but it keeps its proportions, and is just large enough to cover `scaled`.
    - letterbox: it keeps its proportions inside `size`, and the grey `fill` takes the rest.
    - line: it keeps its proportions at the left, and zeros fill the width, which may grow up to `longest`.
    - shortest: its short side becomes that of `size`, unless the long side would pass `longest`.
    """

    size: tuple[int, int] | None = holding(SIZE)  # Height and width.
    fit: str = holding(one_of("stretch", "cover", "letterbox", "line", "shortest"), "stretch")
    scaled: tuple[int, int] | None = holding(SIZE)  # By default `size`.
    longest: int | None = holding(whole(1, LONGEST_SIDE))
    resample: str = holding(one_of(*PILLOW_FILTERS, *OPENCV_FILTERS), "bilinear")
    round_size: bool = holding(FLAG, False)  # Whether a side that follows from the proportions is rounded, or cut.
    round_crop: bool = holding(FLAG, False)  # The same for the margins of the crop.
    fill: int = holding(whole(0, 255), 0)
    centred: bool = holding(FLAG, True)  # In a letterbox. Else the picture is at the top left.
    bgr: bool = holding(FLAG, False)
    mean: tuple[float, ...] | None = holding(MEAN)  # For pixels from 0 to 1, in the order of the model's channels.
    std: tuple[float, ...] | None = holding(STD)

    def __post_init__(self) -> None:
        if self.size and self.scaled and (self.scaled[0] < self.size[0] or self.scaled[1] < self.size[1]):
            raise GraphrtError(f"A crop of {self.size} does not fit into a picture that is resized to {self.scaled}.")


@dataclass(frozen=True)
class Text:
    tokenizer: str = field(default="", repr=False)  # The content of a tokenizer.json.
    max_length: int | None = holding(whole(1, MOST_TOKENS))
    pad_id: int | None = holding(whole(0))
    pad_left: bool = holding(FLAG, False)
    cut_left: bool = holding(FLAG, False)
    lower_case: bool = holding(FLAG, False)
    prefix: str = holding(text(), "")  # Goes before each text.
    pooling: str = holding(POOLING, "mean")  # Of an encoder's tokens.
    unit_length: bool = holding(FLAG, True)  # Of an embedding that is pooled so.


@dataclass(frozen=True)
class Recipe:
    task: str | None = None
    output: str | None = None  # The value that the results come from.
    settings: Mapping[str, Any] = field(default_factory=dict)  # The task's own, which it reads with `checked`.
    classes: tuple[str, ...] = ()  # In the order of the outputs.
    characters: tuple[str, ...] = ()  # A recogniser's dictionary.
    picture: Picture | None = None
    text: Text | None = None


_OBJECT = Check("a JSON object", lambda value: isinstance(value, dict))


@dataclass(frozen=True)
class _TaskSection:
    name: str | None = holding(text(100))
    output: str | None = holding(text())
    settings: dict[str, Any] | None = holding(_OBJECT)


@dataclass(frozen=True)
class _PreprocessingSection:
    picture: dict[str, Any] | None = holding(_OBJECT)
    text: dict[str, Any] | None = holding(_OBJECT)


def read_recipe(metadata: Mapping[str, str]) -> Recipe:
    """What the metadata holds of a recipe, which may be nothing."""
    try:
        task = checked(_TaskSection, _section(metadata, TASK), "task field")
        inputs = checked(_PreprocessingSection, _section(metadata, PREPROCESSING), "preprocessing field")
        picture = None if inputs.picture is None else checked(Picture, inputs.picture, "picture setting")
        words = None if inputs.text is None else text_with(metadata.get(TOKENIZER, ""), inputs.text)
    except GraphrtError as error:
        raise GraphrtError(
            f"The model's recipe cannot be used. {error} To go on with flags, delete the entries {TASK!r} and "
            f"{PREPROCESSING!r} from its metadata."
        ) from error
    classes = next(filter(None, _class_lists(metadata)), ())
    return Recipe(task.name, task.output, task.settings or {}, classes, _characters(metadata), picture, words)


def text_with(tokenizer: str, settings: Mapping[str, Any]) -> Text:
    if len(tokenizer) > LONGEST_TOKENIZER:
        raise GraphrtError(f"The tokenizer has {len(tokenizer):,} characters, and the limit is {LONGEST_TOKENIZER:,}.")
    return Text(tokenizer, **changed(checked(Text, settings, "text setting")))


def with_recipe(metadata: Mapping[str, str], recipe: Recipe) -> dict[str, str]:
    """`metadata` with this recipe. What other runtimes read about the classes is rewritten if it is there."""
    new = {key: value for key, value in metadata.items() if key not in (TASK, PREPROCESSING, TOKENIZER)}
    if set(_class_lists(metadata) or [()]) != {recipe.classes} or _characters(metadata) != recipe.characters:
        new = {key: value for key, value in new.items() if key not in CLASS_METADATA}
        new |= {key: value for key, value in _spellings(recipe.classes).items() if key in metadata and recipe.classes}
        new |= {"character": "\n".join(recipe.characters)} if recipe.characters else {}
    if recipe.classes:
        new["labels"] = _dumped(recipe.classes)
    if recipe.task:
        new[TASK] = _versioned({"name": recipe.task, "output": recipe.output, "settings": dict(recipe.settings)})
    if parts := {key: changed(part) for key, part in (("picture", recipe.picture), ("text", recipe.text)) if part}:
        new[PREPROCESSING] = _versioned(parts)
    if recipe.text and recipe.text.tokenizer:
        new[TOKENIZER] = recipe.text.tokenizer
    return new


def literal(source: str) -> Any:
    """The value of a JSON text or a Python literal, or else None."""
    for parse in (json.loads, ast.literal_eval) if len(source) <= _LONGEST_LIST else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(source)
    return None


def class_list(names: Any) -> tuple[str, ...]:
    """The names in a list, or in a dict from the numbers of the classes. Anything else names none."""
    if isinstance(names, dict):
        by_number = {str(key): name for key, name in names.items()}
        names = [by_number.get(str(index)) for index in range(len(names))]
    if isinstance(names, list | tuple) and all(isinstance(name, str | int | float) for name in names):
        return tuple(str(name).encode(errors="replace").decode() for name in names)
    return ()


def _class_lists(metadata: Mapping[str, str]) -> list[tuple[str, ...]]:
    return [class_list(literal(metadata[key])) for key in ("labels", "names", "id2label") if key in metadata]


def _characters(metadata: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(metadata.get("character", "")[:_LONGEST_LIST].splitlines())


def _spellings(classes: Sequence[str]) -> dict[str, str]:
    return {
        "names": repr(dict(enumerate(classes))),
        "id2label": _dumped(dict(enumerate(classes))),
        "label2id": _dumped({name: index for index, name in enumerate(classes)}),
        "classes": _dumped(classes),
        "num_classes": str(len(classes)),
    }


def _section(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    if key not in metadata:
        return {}
    if len(metadata[key]) > _LONGEST_SECTION:
        raise GraphrtError(f"{key!r} has {len(metadata[key]):,} characters, and the limit is {_LONGEST_SECTION:,}.")
    try:
        section = json.loads(metadata[key])
    except (ValueError, RecursionError) as error:
        raise GraphrtError(f"{key!r} is not JSON ({error}).") from error
    version = section.pop("version", None) if isinstance(section, dict) else None
    if type(version) is not int or version != VERSION:
        advice = " Upgrade graphrt." * (type(version) is int and version > VERSION)
        raise GraphrtError(f"{key!r} has the version {version!r:.20}, and this graphrt reads {VERSION}.{advice}")
    return section


def _versioned(section: Mapping[str, Any]) -> str:
    return json.dumps({"version": VERSION} | {key: value for key, value in section.items() if value is not None})


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
