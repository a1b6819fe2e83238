"""One lane's page allocator: each page's reference counts, and whether it is on the device, host or both."""

import collections
import dataclasses
import heapq
from collections.abc import Iterable

from mimo_jax.sampling.offload import Mover


@dataclasses.dataclass(eq=False)
class Page:
    """A full page never changes, so sequences share it, and it is copied to the host at most once."""

    row: int | None  # Its index in the device's pool, or None if it is offloaded.
    key: int | None = None  # The key of its copy on the host, if it has one.
    users: int = 0  # How many running requests hold it.


class PagePool:
    """Idle contexts' pages stay on the device until their room is needed; the oldest are offloaded first."""

    def __init__(self, lane: int, size: int, mover: Mover) -> None:
        self._lane, self._size, self._mover = lane, size, mover
        self._free = list(range(size))  # A heap.
        self._idle: dict[Page, None] = {}  # An ordered set.
        self.kept = collections.Counter[Page]()  # How many idle contexts hold each page, wherever it lies.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def used(self) -> int:
        return self._size - self.available

    def take(self, count: int) -> list[Page]:
        return [Page(self._empty_row(), users=1) for _ in range(count)]

    def share(self, pages: list[Page]) -> list[Page]:
        """Adds a user to existing pages, and loads back those that are only on the host."""
        for page in pages:
            page.users += 1
            self._idle.pop(page, None)
        for page in pages:
            if page.row is None:
                assert page.key is not None
                page.row = self._empty_row()
                self._mover.load("pages", self._lane, page.row, page.key)
        return list(pages)

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.users -= 1
            self._let_go(page)

    def keep(self, pages: Iterable[Page]) -> None:
        self.kept.update(pages)

    def forget(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self.kept[page] -= 1
            if not self.kept[page]:
                del self.kept[page]
            self._let_go(page)

    def will_change(self, page: Page) -> None:
        """Drops the host's copy of a partly filled page that is about to be written to."""
        self._mover.discard(page.key)
        page.key = None

    def _let_go(self, page: Page) -> None:
        if page.users:
            return
        if page not in self.kept:
            self._idle.pop(page, None)
            self._mover.discard(page.key)
            if page.row is not None:
                heapq.heappush(self._free, page.row)
        elif page.row is not None:
            self._idle.setdefault(page)

    def _empty_row(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        page = next(iter(self._idle))
        del self._idle[page]
        row, page.row = page.row, None
        assert row is not None
        if page.key is None:
            page.key = self._mover.save("pages", self._lane, row)
        return row
