"""Labels as people write them, turned into targets."""

import array
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.recipe import literal

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label)) and math.fabs(float(label)) < 1e38


def quantity(label: str, where: str) -> float:
    if not is_number(plain := label.replace("\N{MINUS SIGN}", "-")):
        raise GraphrtError(f"{where} has the label {label!r}, but regression needs a number, such as 1234.5.")
    return float(plain)


def holds_several(cell: str) -> bool:
    return ";" in cell or (cell.startswith("[") and isinstance(literal(cell), list))


def several(cell: str, where: str) -> tuple[str, ...]:
    """The labels in `a;b`, or in a list as JSON or Python writes it."""
    listed = literal(cell) if cell.startswith("[") else None
    parts = listed if isinstance(listed, list) else cell.split(";")
    if not all(isinstance(part, str | int) for part in parts):
        raise GraphrtError(f"{where} has the labels {cell[:60]}, but each must be a text or a whole number.")
    if len(parts) > 2 and set(parts) == {0, 1}:
        raise GraphrtError(f"{where} has the labels {cell[:60]}, a 0 or 1 for each class. List the classes that apply.")
    return tuple(sorted({unicodedata.normalize("NFC", str(part).strip()) for part in parts} - {""}))


class Labels:
    """The label of each example, in four bytes."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, str]] = {}  # Each label's code, and where it first stood.
        self._codes = array.array("i")

    def add(self, label: str, where: str) -> None:
        label = unicodedata.normalize("NFC", label)
        self._codes.append(self._seen.setdefault(label, (len(self._seen), where))[0])

    def classes(self) -> list[str]:
        """The labels in order: by value if all are numbers."""
        return sorted(self._seen, key=float if all(map(_NUMBER.fullmatch, self._seen)) else str)

    def refuse_near_twins(self) -> None:
        """Such as "Good" and "good", or "1" and "1.0". Single letters may differ in case alone."""
        firsts: dict[str | float, str] = {}
        for label, (_, where) in self._seen.items():
            if (first := firsts.setdefault(_gist(label), label)) != label:
                raise GraphrtError(
                    f"{where} has the label {label!r}, and {self._seen[first][1]} has {first!r}. "
                    "Spell them alike if they are one class, and further apart if they are two."
                )

    def numbered(self, classes: Sequence[str]) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(classes)}
        for label, (_, where) in self._seen.items():
            if label not in numbers:
                raise GraphrtError(f"{where} has the label {label!r}, which no training example has.")
        return np.array([numbers[label] for label in self._seen], np.int32)[self._codes]


def _gist(label: str) -> str | float:
    """What is left of a label without its spelling. Codes such as "007" stay apart from numbers."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.0*)?", label, re.ASCII):
        return float(label)
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")
    return label if len(label) == 1 else plain
