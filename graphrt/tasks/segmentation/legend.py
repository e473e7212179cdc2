"""Which class each value of a mask means. Training works it out from all the masks, and the recipe keeps it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.tasks.fields import FLAG, changed, checked, holding, list_of, whole
from graphrt.tasks.labelled import numbers_by_name, shown
from graphrt.tasks.options import Options
from graphrt.tasks.recipe import Recipe
from graphrt.tasks.segmentation.masks import COLOURED, MOST_CLASSES, Mask, code_of, spelled

_VOID = 255  # What Pascal VOC and Cityscapes ignore.
_CODE = whole(-1, 2 * COLOURED)


@dataclass(frozen=True)
class Settings:
    codes: tuple[int, ...] = holding(list_of(_CODE, 0, MOST_CLASSES), ())  # Of each class; -1 if no mask had it.
    ignored: tuple[int, ...] = holding(list_of(_CODE, 0, MOST_CLASSES), ())
    numbered: bool = holding(FLAG, True)  # Whether a grey level, or a place in a palette, is a class's number.


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...]
    settings: Settings
    asked: str | None = None  # --ignore-label

    @property
    def stored(self) -> dict[str, Any]:
        return changed(self.settings)

    def table(self, mask: Mask) -> dict[int, int]:
        """The class of each of the mask's codes, or -1 to ignore it."""
        return {code: self._class_of(code, mask) for code in mask.numbers}

    def numbered(self, mask: Mask) -> np.ndarray:
        codes, classes = zip((-1, -1), *sorted(self.table(mask).items()), strict=True)
        return np.array(classes, np.int16)[np.searchsorted(codes, mask.codes())]

    def _class_of(self, code: int, mask: Mask) -> int:
        number, name, known = mask.numbers[code], _name_of(code, mask), self.settings
        is_drawn = isinstance(mask.origin, str)  # COCO's numbers hold only within its file.
        if _is_asked(self.asked, code, mask) or (is_drawn and code in known.ignored):
            return -1
        if name and (found := numbers_by_name([name], self.classes)):
            return found[name]
        if is_drawn and code in known.codes:
            return known.codes.index(code)
        if known.numbered and number is not None and (is_drawn or not number):
            if number < len(self.classes):
                return number
            if number == _VOID and self.asked is None and len(self.classes) > 2:
                return -1
            if number == _VOID and len(self.classes) == 2 and not known.codes and 1 not in mask.numbers.values():
                return 1
        raise GraphrtError(
            f"{mask.where} has {repr(name) if name else f'the value {spelled(code)}'}, which is none of the model's "
            f"classes, {shown(self.classes)}. Correct the mask, or give that as --ignore-label."
        )


def of_recipe(recipe: Recipe, options: Options) -> Legend:
    settings = checked(Settings, recipe.settings, "setting of the recipe")
    if len(settings.codes) not in (0, len(recipe.classes)):
        raise GraphrtError(f"The recipe has {len(settings.codes)} values for masks, but {len(recipe.classes)} classes.")
    return Legend(recipe.classes, settings, options.ignore_label)


def of_masks(masks: Iterable[Mask], options: Options) -> Legend:
    """Values keep their numbers where they are class numbers. Other greys and colours are numbered in their order."""
    firsts, solid, places, listed = dict[int, Mask](), set[int](), set[tuple[int, int | None]](), dict[str, None]()
    for mask in masks:
        firsts = dict.fromkeys(mask.numbers, mask) | firsts
        solid, places, listed = (
            solid | mask.solid,
            places | set(mask.numbers.items()),
            listed | dict.fromkeys(mask.names.names),
        )
    asked, names = options.ignore_label, mask.names
    if not isinstance(mask.origin, str):
        return Legend(tuple(name for name in listed if name != asked), Settings(), asked)
    numbers = dict(places)
    is_steady = len(places) == len(numbers) == len(set(numbers.values()) - {None})
    levels = {code: (numbers[code] or 0) if is_steady else code for code in sorted(firsts)}
    ignored = [code for code in levels if _is_asked(asked, code, firsts[code])]
    if len(thin := sorted(levels.keys() - solid - set(ignored))) > max(len(solid), 8) and not names.names:
        raise GraphrtError(
            f"{len(thin):,} values occur in the masks only along edges, such as {spelled(thin[0])} in "
            f"{firsts[thin[0]].where}. They look smoothed: save them with one exact value for each class."
        )
    if asked is None and not names.codes:
        ignored = [code for code, level in levels.items() if level == _VOID and _is_void(levels.values(), names.names)]
    codes = sorted(levels.keys() - set(ignored), key=levels.__getitem__)
    if names.codes:
        kept = [(name, code) for name, code in zip(*names, strict=True) if name != asked and code not in ignored]
        classes, codes, numbered = [name for name, _ in kept], [code for _, code in kept], False
    else:
        top = max((levels[code] for code in codes), default=0)
        if numbered := top < (len(names.names) or _dense(len(codes))):
            by_level = {levels[code]: code for code in codes}
            codes = [by_level.get(level, -1) for level in range(len(names.names) or top + 1)]
        classes = list(names.names) or [str(at) if numbered else spelled(code) for at, code in enumerate(codes)]
    if not 2 <= len(codes) == len(classes) <= MOST_CLASSES:
        found = ", ".join(map(spelled, list(levels)[:12]))
        wanted = f"the {len(classes)} classes that the data lists" if names.names else f"2 to {MOST_CLASSES:,} classes"
        raise GraphrtError(f"The masks have the values {found}, which do not make {wanted}.")
    for code in ignored:
        options.report(f"Pixels of the value {levels[code] if is_steady else spelled(code)} are ignored.")
    return Legend(tuple(classes), Settings(tuple(codes), tuple(ignored), numbered), asked)


def _dense(count: int) -> int:
    """So many values are class numbers if they all lie below this, though some classes may be missing."""
    return max(2 * count, 32)


def _is_void(levels: Iterable[int], names: Sequence[str]) -> bool:
    """Beside class numbers, 255 is ignored. Beside 0 alone, among colours, or among even steps of grey, it is white."""
    others = sorted(set(levels) - {_VOID})
    if len(others) < 2 or others[-1] > _VOID or (len(names) == len(others) + 1 and others[-1] >= len(names)):
        return False
    if others[-1] < (len(names) or _dense(len(others))):
        return True
    if np.ptp(np.diff([*others, _VOID])) <= 2:
        return False
    raise GraphrtError(
        f"The masks have the values {', '.join(map(str, others[:12]))} and 255, which may be a class or mark pixels "
        "to ignore. Give --ignore-label 255, or --ignore-label none."
    )


def _name_of(code: int, mask: Mask) -> str | None:
    names, codes = mask.names
    if codes:
        return names[codes.index(code)] if code in codes else None
    return None if isinstance(mask.origin, str) else names[code]


def _is_asked(asked: str | None, code: int, mask: Mask) -> bool:
    """A value may be given by its number, its name, as #rrggbb or as red,green,blue."""
    if asked is None:
        return False
    if match := re.fullmatch(r"#(\w\w)(\w\w)(\w\w)|(\d+), ?(\d+), ?(\d+)", asked.lower()):
        parts = [
            int(part, 16 if match[1] else 10) for part in match.groups() if part and re.fullmatch("[0-9a-f]+", part)
        ]
        return len(parts) == 3 and code == code_of(*parts)
    number, names = mask.numbers[code], mask.names.names
    listed = names[number] if not mask.names.codes and number is not None and number < len(names) else None
    return asked in (str(number), _name_of(code, mask), listed)
