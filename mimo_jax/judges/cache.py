"""Caches a judge's latest rulings, so that a repeated question is free and gets the same answer."""

import collections
import concurrent.futures
import threading
from collections.abc import Callable, Hashable

Ruling = tuple[float, ...]


class RulingCache:
    """An LRU cache in which concurrent requests for one key share one call. Failures are not cached."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._rulings = collections.OrderedDict[Hashable, concurrent.futures.Future[Ruling]]()
        self._counts = dict.fromkeys(("rulings", "cache_hits", "failures"), 0.0)

    def get(self, key: Hashable, make: Callable[[], Ruling]) -> Ruling:
        own: concurrent.futures.Future[Ruling] = concurrent.futures.Future()
        with self._lock:
            future = self._rulings.setdefault(key, own)
            self._rulings.move_to_end(key)
            while len(self._rulings) > self._size:
                self._rulings.popitem(last=False)
        if future is own:
            try:
                own.set_result(make())
            except BaseException as error:
                with self._lock:
                    self._rulings.pop(key, None)
                own.set_exception(error)
        outcome = "failures" if future.exception() else "rulings" if future is own else "cache_hits"
        with self._lock:
            self._counts[outcome] += 1
        return future.result()

    def counts(self) -> dict[str, float]:
        with self._lock:
            return dict(self._counts)
