"""A cache of arrays that threads may share."""

import collections
import threading
from collections.abc import Callable, Hashable

import numpy as np


class Recent:
    """An LRU cache of up to `limit` bytes. The newest array always stays, whatever its size."""

    def __init__(self, limit: int) -> None:
        self._limit, self._bytes, self._lock = limit, 0, threading.Lock()
        self._held = collections.OrderedDict[Hashable, np.ndarray]()

    def get(self, key: Hashable) -> np.ndarray | None:
        with self._lock:
            if key in self._held:
                self._held.move_to_end(key)
            return self._held.get(key)

    def put(self, key: Hashable, value: np.ndarray) -> None:
        with self._lock:
            self._bytes += 0 if key in self._held else value.nbytes
            self._held[key] = value
            while self._bytes > self._limit and len(self._held) > 1:
                self._bytes -= self._held.popitem(last=False)[1].nbytes

    def get_or_make(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        if (value := self.get(key)) is None:
            self.put(key, value := make())
        return value
