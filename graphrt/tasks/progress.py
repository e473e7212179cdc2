"""A bar for a stream of items. Predicting needs no extra, so it does without tqdm."""

import sys
import time
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")
_WIDTH = 24


def counting(items: Iterator[Item], total: int | None, shown: bool) -> Iterator[Item]:
    """The same items. After the first second, stderr shows how far they are: a terminal always, and a log rarely."""
    if not shown:
        yield from items
        return
    live, start, line = sys.stderr.isatty(), time.monotonic(), ""
    due = start + (1 if live else 30)
    try:
        for done, item in enumerate(items, 1):
            if (now := time.monotonic()) >= due:
                line, due = _line(done, total, now - start).ljust(len(line)), now + (0.2 if live else 30)
                print(line, end="\r" if live else "\n", file=sys.stderr, flush=True)
            yield item
    finally:
        if live and line:
            print(" " * len(line), end="\r", file=sys.stderr, flush=True)


def _line(done: int, total: int | None, seconds: float) -> str:
    rate = f"{done / seconds:,.1f} a second"
    if not total:
        return f"{done:,} done, {rate}"
    minutes, rest = divmod(round(seconds * (total - done) / done), 60)
    return f"[{'#' * (_WIDTH * done // total):{_WIDTH}}] {done:,} of {total:,}, {rate}, {minutes}:{rest:02} left"
