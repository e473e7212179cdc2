"""The items that a command line names, and their results as files."""

import csv
import functools
import glob
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.formats.durable import writing
from graphrt.tasks.data.columns import unlabelled_texts
from graphrt.tasks.data.decoding import decoded, is_picture
from graphrt.tasks.data.labels import is_number
from graphrt.tasks.data.pictures import files_under
from graphrt.tasks.data.tables import lines_of, read_table
from graphrt.tasks.prediction import Predictor
from graphrt.tasks.task import Result

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")


def items_in(names: Sequence[str], predictor: Predictor) -> Iterator[Any]:
    """A folder stands for its pictures, a table or a .txt for its texts, and "-" for the lines of stdin."""
    for name in names:
        suffix = Path(name).suffix.lower() if os.path.isfile(name) else None
        if name == "-":
            yield from filter(None, (line.strip("\r\n") for line in sys.stdin))
        elif predictor.recipe.picture:
            yield from _pictures(name)
        elif suffix in (".jsonl", ".ndjson") and predictor.task.items and not predictor.options.text_column:
            yield from predictor.task.items(Path(name))
        elif suffix in _TABLES:
            find = functools.partial(unlabelled_texts, texts=predictor.options.text_column)
            rows = read_table(Path(name), find, gaps=True)[1]
            yield from (tuple(cells) if cells[1:] else cells[0] for _, cells in rows)
        else:
            yield from filter(None, map(str.strip, lines_of(Path(name)))) if suffix == ".txt" else [name]


@contextmanager
def results_file(path: Path, keys: Sequence[str]) -> Iterator[Callable[[Result], Any]]:
    """A function that adds a row. The file is replaced only once all are written."""
    if (suffix := path.suffix.lower()) not in (".csv", ".jsonl"):
        raise GraphrtError(f"Cannot write {path}: results are written as .csv or .jsonl. End the name in one of those.")
    with writing(path) as raw:
        encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"  # Excel needs the mark.
        file = io.TextIOWrapper(raw, encoding, "backslashreplace", newline="")
        if suffix == ".csv":
            (table := csv.writer(file)).writerow(columns := ["item", *keys, "error"])
            yield lambda row: table.writerow([_cell(name, row.get(name, "")) for name in columns])
        else:
            yield lambda row: file.write(as_json(row) + "\n")
        file.detach()


def as_json(value: Any, encoding: str | None = "utf-8") -> str:
    """In ASCII where a terminal would act on the text, or where the encoding may not hold it."""
    dumped = functools.partial(json.dumps, value, default=lambda array: array.tolist())
    text = dumped(ensure_ascii=False)
    return text if text.isprintable() and (encoding == "utf-8" or text.isascii()) else dumped()


def draw_into(folder: Path, predictor: Predictor) -> Callable[[str, Result], None]:
    """A function that writes a picture with its result on it. It replaces no file."""
    if not (predictor.task.draw and predictor.recipe.picture):
        raise GraphrtError(
            f"--draw needs pictures with results that can be drawn, and the task is {predictor.task.name}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    draw = predictor.task.draw

    def write(path: str, result: Result) -> None:
        names = (f"{Path(path).stem}{f'-{number}' * (number > 1)}.png" for number in itertools.count(1))
        target = next(folder / name for name in names if not os.path.lexists(folder / name))
        with writing(target) as file:
            draw(decoded(path, "RGB"), result, predictor.recipe).save(file, "PNG", compress_level=1)

    return write


def _pictures(name: str) -> Iterator[str]:
    """Windows' shells leave a pattern to the program, and elsewhere quotes let it pass the limit on arguments."""
    matches = [] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    for match in matches or [name]:
        yield from filter(is_picture, files_under(Path(match))) if os.path.isdir(match) else [match]


def _cell(name: str, value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula, but shows one that starts with a quote."""
    if name == "labels" and isinstance(value, list):
        value = ";".join(value)
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not is_number(value) else value
    return value if isinstance(value, int | float) else as_json(value)
