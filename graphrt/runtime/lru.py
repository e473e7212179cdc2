"""A cache that several threads can share."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from graphrt.forks import Lock

T = TypeVar("T")


class LRU(Generic[T]):
    """It keeps the `size` items that were last used, or with None all."""

    def __init__(self, size: int | None) -> None:
        self._size = size
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._building = Lock()

    def get(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """The item under `key`, or `build(*args)`. It is built once however many threads ask. Hits take no lock."""
        if (item := self._items.get(key)) is None:
            item = self._built(key, build, args)
        if self._size is not None:
            with contextlib.suppress(KeyError):  # Another thread may have evicted it.
                self._items.move_to_end(key)
        return item

    def _built(self, key: Hashable, build: Callable[..., T], args: tuple[Any, ...]) -> T:
        with self._building():
            if (item := self._items.get(key)) is None:
                item = self._items[key] = build(*args)
                if self._size is not None and len(self._items) > self._size:
                    self._items.popitem(last=False)
            return item

    def drop(self, key: Hashable) -> None:
        with self._building():
            self._items.pop(key, None)

    def __len__(self) -> int:
        return len(self._items)
