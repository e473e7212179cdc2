"""A recogniser's characters, in PP-OCR's convention: class 0 is the blank, then the dictionary, and last the space."""

import array
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.data.tables import lines_of

BLANK = 0  # The class between characters. It also pads the targets.
_KINDS = {"L": "L", "R": "R", "AL": "R", "EN": "D", "AN": "D", "CS": "S", "ES": "S"}  # Of Unicode's directions.
_MIRRORED = str.maketrans("()[]{}<>«»", ")(][}{><»«")


def read_dictionary(path: Path) -> list[str]:
    """A character on each line. A line's place is its class, so only empty lines at the end are dropped."""
    entries = [line.rstrip("\r\n") for line in lines_of(path)]
    while entries and not entries[-1]:
        entries.pop()
    if not entries:
        raise GraphrtError(f"{path} is empty. Write one character on each line.")
    for number, entry in enumerate(entries, 1):
        if entry.splitlines() != [entry] or (len(entry) > 1 and len(entry.split()) + (entry != entry.strip()) != 1):
            raise GraphrtError(f"{path}, line {number} holds {entry[:40]!r}. Write one character on each line.")
    return entries


def classes_of(entries: Sequence[str], count: int) -> list[str] | None:
    """What each of `count` classes reads as, or None if the dictionary does not fit. There may be no space."""
    classes = ["", *entries, " "]
    return classes[:count] if count in (len(classes), len(classes) - 1) else None


def kept_classes(new: Sequence[str], old: Sequence[str] | None, count: int) -> list[int | None]:
    """For each new class, that of the `count` old ones which reads the same. Unknown ones keep the blank and space."""
    known = {"": BLANK, " ": count - 1} if old is None else {entry: index for index, entry in enumerate(old)}
    return [known.get(entry) for entry in new]


def reordered(text: str) -> str:
    """A text in the order of typing as its picture shows it from the left, which is how a recogniser reads; and back.

    Arabic and Hebrew are turned round, but numbers and Latin words within them are not.
    """
    kinds = "".join(_KINDS.get(unicodedata.bidirectional(character), " ") for character in text)

    def turned(start: int, end: int) -> str:
        runs = re.finditer("L([^R]*[LD])?|D(S?D)*|.", kinds[start:end])
        pieces = (text[start + run.start() : start + run.end()] for run in runs)
        return "".join(piece if piece[1:] else piece.translate(_MIRRORED) for piece in reversed(list(pieces)))

    if "R" in kinds and kinds.count("R") >= kinds.count("L"):
        return turned(0, len(text))
    for run in re.finditer("R([^L]*R)?", kinds):
        text = text[: run.start()] + turned(*run.span()) + text[run.end() :]
    return text


class Transcripts:
    """The classes of each line's text, for a model that gives `columns` columns."""

    def __init__(self, classes: Sequence[str], columns: int) -> None:
        self._numbers = {entry: number for number, entry in enumerate(classes)}
        self._longest, self._columns = max(map(len, classes)), columns
        self._classes, self._lengths = array.array("i"), array.array("i")

    def add(self, text: str, where: str) -> None:
        spellings = [self._spelled(reordered(form)) for form in (unicodedata.normalize("NFC", text), text)]
        classes = next((found for found in spellings if isinstance(found, list)), None)
        if classes is None:
            missing = str(spellings[0])
            raise GraphrtError(
                f"{where} has the character {missing!r} (U+{ord(missing):04X}), which the dictionary lacks. "
                "Give a --dictionary that has it."
            )
        needed = len(classes) + sum(a == b for a, b in zip(classes, classes[1:], strict=False))  # A blank parts twins.
        if needed > self._columns:
            raise GraphrtError(
                f"{where} has a text that needs {needed} columns, but the model gives {self._columns} at this width. "
                "Give a wider --size, or cut the line in two."
            )
        self._classes.extend(classes)
        self._lengths.append(len(classes))

    def padded(self) -> np.ndarray:
        lengths = np.array(self._lengths)
        targets = np.full((len(lengths), lengths.max()), BLANK, np.min_scalar_type(max(self._numbers.values())))
        targets[np.arange(lengths.max()) < lengths[:, None]] = self._classes
        return targets

    def _spelled(self, text: str) -> list[int] | str:
        """The classes, or the first character that has none. An entry of several code points is taken whole."""
        classes, start = [], 0
        while start < len(text):
            pieces = (text[start : start + size] for size in range(self._longest, 0, -1))
            if (piece := next(filter(self._numbers.__contains__, pieces), None)) is None:
                return text[start]
            classes.append(self._numbers[piece])
            start += len(piece)
        return classes
