"""A bounded cache that several threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRU(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._access, self._building = threading.Lock(), threading.RLock()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The item under `key`. It is built once however many threads ask, and a build does not hold up hits."""
        if (item := self._find(key)) is not None:
            return item
        with self._building:
            if (item := self._find(key)) is None:
                item = build()
                with self._access:
                    self._items[key] = item
                    if len(self._items) > self._size:
                        self._items.popitem(last=False)
        return item

    def drop(self, key: Hashable) -> None:
        with self._access:
            self._items.pop(key, None)

    def _find(self, key: Hashable) -> T | None:
        with self._access:
            item = self._items.get(key)
            if item is not None:
                self._items.move_to_end(key)
            return item

    def __len__(self) -> int:
        return len(self._items)
