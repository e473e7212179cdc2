"""Printing. A model's names are a stranger's text, so whatever a terminal would act on is shown as an escape."""

import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from graphrt.wording import counted as counted
from graphrt.wording import size_of as size_of

_CLEAR_LINE = "\r\x1b[K"


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: str = "") -> None:
    """Print a result, on stdout."""
    _write(sys.stdout, text)


def show_piece(text: str) -> None:
    """Print a part of a result that is still being made. Tabs, hard spaces and joiners are part of prose and code."""
    _write(sys.stdout, text, "\n\t\u00a0\u200c\u200d", end="")
    sys.stdout.flush()


def tell(text: str) -> None:
    """Print a remark, on stderr."""
    _write(sys.stderr, text)


def show_table(rows: Iterable[Sequence[object]], right: Collection[int] = (), indent: str = "") -> None:
    """Print aligned columns; those in `right` to the right. One long cell does not widen every row."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        show(indent + "  ".join(aligned).rstrip())


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """On a terminal, show what is going on and for how long, until it is over."""
    start, over = time.monotonic(), threading.Event()

    def tick() -> None:
        while True:
            print(f"{_CLEAR_LINE}{activity}... {time.monotonic() - start:.0f} s", end="", file=sys.stderr, flush=True)
            if over.wait(1):
                return print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        yield
        return
    (ticker := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        ticker.join()


def _write(stream: TextIO, text: str, kept: str = "\n", end: str = "\n") -> None:
    text = "".join(c if c in kept else printable(c) for c in text) if not text.isprintable() else text
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, end=end)
