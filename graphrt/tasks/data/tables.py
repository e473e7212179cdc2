"""CSV, TSV and JSON Lines, read row by row. Every complaint names the line."""

import csv
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.errors import GraphrtError
from graphrt.tasks.data.decoding import has_picture_suffix

_DELIMITERS = "\t,;|"
_HEADER_WITHIN = 30  # Lines. A title and notes may stand above the header.
_QUOTED = re.compile('"([^"]|"")+"')
_SPACED = re.compile(r"(.*\S) +(-?\d+)")
_LONGEST_CELL = 2**31 - 1
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Row(NamedTuple):
    where: str
    cells: list[str]


class Match(NamedTuple):
    """The columns to read, as a row suggests them."""

    positions: list[int]
    named: int  # How many of them it names. With 0, the row is data.


class Misfit(GraphrtError):
    """A header shows that the table is of another kind, so no later line is tried as one."""


Finder = Callable[[Sequence[str]], Match]
"""Takes a row that may be the header, and raises a GraphrtError if it is of no use."""


def lines_of(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, with their endings. Files that were joined may each have had a byte-order mark."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for number, line in enumerate(file, 1):
                if _NOT_TEXT.search(line):
                    found = "has a zero byte, as UTF-16 has" if "\0" in line else "has bytes of another encoding"
                    raise GraphrtError(f"{path}, line {number} is not UTF-8 text: it {found}. Save the file as UTF-8.")
                yield line.removeprefix("\ufeff") or line
    except OSError as error:
        raise GraphrtError(f"Cannot read {path}: {error.strerror}.") from error


def read_table(path: Path, find: Finder, several: bool = False, gaps: bool = False) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns that `find` chooses, and each row's cells in them. None of those is empty.

    With `several`, the last holds any number of labels: it may be empty, and a list stays one, as JSON. With `gaps`,
    any may be empty.
    """
    with closing(lines_of(path)) as lines:  # type: ignore[type-var]
        top = list(itertools.islice(((n, line) for n, line in enumerate(lines) if line.strip()), _HEADER_WITHIN))
    if not top:
        raise GraphrtError(f"{path} is empty.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or top[0][1].lstrip().startswith('{"'):
        header = list(next(objects_in(path))[1])
        try:
            names = [header[position] for position in find(header).positions]
        except GraphrtError as error:
            raise GraphrtError(f"{path}, line {top[0][0] + 1}: {error}") from None
        rows = ((where, [item.get(name) for name in names]) for where, item in objects_in(path))
        return names, (_checked(where, values, names, several, gaps) for where, values in rows)
    start, delimiter, header, match = _header(path, top, find)
    names = [header[position] if match.named else f"column {position + 1}" for position in match.positions]
    chosen = _rows(path, start, delimiter, header, match)
    return names, (_checked(where, values, names, several, gaps) for where, values in chosen)


def read_tabbed(path: Path) -> Iterator[Row]:
    """Lines of a path, a tab and a text, as PaddleOCR reads them. Quotes are text, unless surely a spreadsheet's."""
    warned = False
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        where, cells = f"{path}, line {number}", _trimmed(line.split("\t"))
        if "\t" not in line or len(cells) > 2:
            found = "more than one tab" if "\t" in line else "no tab"
            raise GraphrtError(f"{where} has {found}: {line.strip()[:80]!r}. Write a path, a tab, and the text.")
        name, text = [*cells, ""][:2]
        if _QUOTED.fullmatch(name) or (_QUOTED.fullmatch(text) and '""' in text[1:-1]):
            name, text = (cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in (name, text))
        elif _QUOTED.fullmatch(text) and not warned:
            warned = True
            warnings.warn(
                f"{where}: the quotes in {text} count as text. If a spreadsheet added them, save the file as .csv.",
                stacklevel=2,
            )
        yield _checked(where, [name, text], ["path", "text"])


def read_spaced(path: Path) -> Iterator[Row] | None:
    """Lines of a path, a space and a class number, as PaddleClas reads them; or None if the file starts otherwise."""

    def rows() -> Iterator[Row]:
        for number, line in enumerate(lines_of(path), 1):
            if match := _SPACED.fullmatch(line.strip()):
                yield Row(f"{path}, line {number}", list(match.groups()))
            elif line.strip():
                raise GraphrtError(
                    f"{path}, line {number} holds {line.strip()[:80]!r}. Write a path, a space and a number."
                )

    with closing(lines_of(path)) as lines:  # type: ignore[type-var]
        first = _SPACED.fullmatch(next(filter(None, map(str.strip, lines)), ""))
    return rows() if first and has_picture_suffix(first[1]) else None


def _header(path: Path, top: list[tuple[int, str]], find: Finder) -> tuple[int, str, list[str], Match]:
    """The earliest of the lines that name the most columns: its index, its delimiter, its cells and its match.

    A title is narrower than the table. Below a line that is not, one familiar word does not make a header.
    """
    found, failures, widest = [], [], dict.fromkeys(_DELIMITERS, 0)
    for (index, line), delimiter in itertools.product(top, _DELIMITERS):
        cells = _trimmed(next(csv.reader([line[:100_000].strip("\r\n")], delimiter=delimiter, skipinitialspace=True)))
        width = sum(map(bool, cells))
        try:
            if (match := find(cells)).named != 1 or width > widest[delimiter]:
                found.append(((-match.named, index, -width), (index, delimiter, cells, match)))
        except Misfit as error:
            raise GraphrtError(f"{path}, line {index + 1}: {error}") from None
        except GraphrtError as error:
            failures.append((width < 2, index, -width, str(error)))
        widest[delimiter] = max(widest[delimiter], width)
    if not found:
        _, index, _, reason = min(failures)
        raise GraphrtError(f"{path}, line {index + 1}: {reason}")
    return min(found, key=lambda item: item[0])[1]


def _rows(path: Path, start: int, delimiter: str, header: list[str], match: Match) -> Iterator[Any]:
    """Where each row is, and its chosen cells. One that the row is too short for is None."""
    quoted = delimiter != "\t" or _is_well_quoted(path, start)
    for where, written in _records(path, start, delimiter, quoted):
        cells = _trimmed(written)
        if match.named and sorted(map(str.casefold, cells)) == sorted(map(str.casefold, header)):
            places = [cell.casefold() for cell in cells]  # Of a table that was joined on, whose order may be another.
            moved = [places.index(header[position].casefold()) for position in match.positions]
            header, match = cells, match if cells == header else match._replace(positions=moved)
            continue
        if not cells:
            continue
        if len(cells) > len(header):
            raise GraphrtError(
                f"{where} has {len(cells)} cells, but line {start + 1} has {len(header)}. "
                f"Put double quotes around a text that holds {delimiter!r}."
            )
        yield (where, [written[at].strip() if at < len(written) else None for at in match.positions])


def _records(path: Path, start: int, delimiter: str, quoted: bool) -> Iterator[Row]:
    lines, quoting = itertools.islice(lines_of(path), start, None), csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    number = start + 1
    try:
        for cells in reader:
            yield Row(f"{path}, line {number}", cells)
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise GraphrtError(
            f"{path}, line {number} cannot be read ({error}). "
            'A cell that starts with " must end with one, and have each " inside it doubled.'
        ) from error


def _is_well_quoted(path: Path, start: int) -> bool:
    """Spreadsheets quote the cells of a TSV file, and scripts mostly do not. Then a quote must not swallow a tab."""
    with suppress(GraphrtError):
        return not any("\t" in cell.strip() for row in _records(path, start, "\t", True) for cell in row.cells)
    return False


def objects_in(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(lines_of(path), 1):
        if line.strip():
            where, advice = f"{path}, line {number}", "Write JSON Lines: one whole {...} object on each line."
            try:
                item = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise GraphrtError(f"{where} is not JSON ({getattr(error, 'msg', error)}). {advice}") from error
            if not isinstance(item, dict):
                raise GraphrtError(f"{where} is not a JSON object. {advice}")
            yield where, item


def _trimmed(cells: list[str]) -> list[str]:
    """Without the spaces around each cell, and the empty cells at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _checked(where: str, values: Sequence[Any], names: Sequence[str], several: bool = False, gaps: bool = False) -> Row:
    cells: list[str] = []
    for name, value in zip(names, values, strict=True):
        if several and len(cells) == len(names) - 1 and (isinstance(value, list) or value == ""):
            cells.append(value if value == "" else json.dumps(value))
            continue
        if isinstance(value, list | dict) or (isinstance(value, str) and _NOT_TEXT.search(value)):
            raise GraphrtError(f"{where} has {ascii(value)[:60]} as its {name!r}, which must be one text or number.")
        cell = value.strip() if isinstance(value, str) else "" if value is None or value != value else json.dumps(value)
        if not (cell or gaps):
            raise GraphrtError(f"{where} has nothing as its {name!r}. Fill that in, or remove the line.")
        cells.append(cell.replace("\r\n", "\n"))
    return Row(where, cells)
