"""Reading ahead on other threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8


def ahead(function: Callable[[Item], Result], items: Iterable[Item], per_thread: int = 1) -> Iterator[Result]:
    """`map`, in order. Only `per_thread` results a thread wait to be taken, however many the items are."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    pool, waiting = ThreadPoolExecutor(threads, "graphrt-data"), deque[Future[Result]]()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > threads * per_thread:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
