"""The block manager: who holds which page of a replica's KV cache, and what each page contains.

It is pure bookkeeping. A page is found by a key that covers its tokens and all tokens before them,
so a group's prompt, a common system prompt and an episode's history are shared in the same way.
Where routes are kept, the "tokens" here are a `Sequence.content`, which covers their routes too.
"""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

Key = tuple[int, bytes]
"""The number of a page table, and a digest of a sequence up to the last token in the page."""


@dataclass
class PageTable:
    """A sequence's pages for one group of layers."""

    pages: list[int] = field(default_factory=list)
    first: int = 0
    """How many pages come before these. They lie behind a sliding window, and are not held."""

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass
class Allocation:
    """The pages of a running sequence."""

    tables: list[PageTable]
    cached_tokens: int
    """The tokens that were found in the cache when it was admitted. The rest must be computed."""
    copies: list[tuple[int, int]]
    """Partly filled pages to copy, from and to, before the sequence is decoded."""
    copied_tokens: int
    digests: list[bytes]
    """One for each of the full pages that it had then."""


class BlockManager:
    """Gives out the pages of one pool, and counts the references to them.

    A page that nobody holds keeps its content until its room is needed, the oldest first. Only
    full pages are shared; a partly filled one is copied, or taken over if nobody holds it.
    """

    def __init__(self, pages: int, page_tokens: int, windows: tuple[int | None, ...]) -> None:
        """A sequence has one page table for each entry of `windows`."""
        self._pages = pages
        self._page_tokens = page_tokens
        self._windows = windows
        self._references: dict[int, int] = {}
        self._untouched = 0  # No page from this one on has been used.
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_by_key: dict[Key, int] = {}
        self._keys_by_page: dict[int, list[Key]] = {}  # The key of its longest content is last.

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self._pages - len(self._references)

    def digests(self, tokens: array) -> list[bytes]:
        """The digest of each full page of these tokens."""
        return self._extend_digests([], tokens)

    def cached_pages(self, digests: list[bytes]) -> int:
        """How many of a sequence's full pages need not be computed."""
        count = len(digests)
        for table, window in enumerate(self._windows):
            if window is None:
                missing = (i for i in range(count) if (table, digests[i]) not in self._page_by_key)
                count = next(missing, count)
        # A table with a window needs only the last pages, so look for a place where it has those.
        windowed = [table for table, window in enumerate(self._windows) if window]
        while gaps := [gap for t in windowed if (gap := self._last_gap(t, digests, count)) >= 0]:
            count = min(gaps)
        return count

    def cached_tokens(self, tokens: array, digests: list[bytes]) -> int:
        """How many of these tokens `allocate` would find."""
        count = self.cached_pages(digests)
        tail_tokens, _, _ = self._find_tail(tokens, digests, count)
        return count * self._page_tokens + tail_tokens

    def allocate(self, tokens: array, length: int, spare_pages: int) -> Allocation | None:
        """Pages for `length` tokens that begin with `tokens`, if `spare_pages` then remain.

        The pages of `tokens` can be found at once, so the caller must compute allocations in the
        order in which it got them, and make the copies after that. Then it calls `settle`.
        """
        digests = self.digests(tokens)
        count = self.cached_pages(digests)
        tables = []
        for table in range(len(self._windows)):
            first = self._first_needed(table, count)
            pages = [self._page_by_key[table, digest] for digest in digests[first:count]]
            tables.append(PageTable(pages=pages, first=first))
        tail_tokens, tail_pages, is_copied = self._find_tail(tokens, digests, count)

        found = [page for table in tables for page in table.pages] + tail_pages
        new_pages = len(tables) * (self._page_count(length) - count)
        new_pages -= 0 if is_copied else len(tail_pages)
        revived = sum(page not in self._references for page in found)
        if new_pages + revived + spare_pages > self.available:
            return None

        for page in found:
            self._hold(page)
        allocation = Allocation(
            tables=tables,
            cached_tokens=count * self._page_tokens + tail_tokens,
            copies=[],
            copied_tokens=tail_tokens if is_copied else 0,
            digests=digests,
        )
        for page_table, page in zip(tables, tail_pages, strict=False):
            page_table.pages.append(self._take() if is_copied else page)
            if is_copied:
                allocation.copies.append((page, page_table.pages[-1]))
        self.grow(allocation, length)
        self._publish(allocation, tokens)
        return allocation

    def forgo_copies(self, allocation: Allocation) -> None:
        """Have the tokens of a new allocation's last page computed, and not copied."""
        for source, _ in allocation.copies:
            self._release(source)
        allocation.cached_tokens -= allocation.copied_tokens
        allocation.copies = []
        allocation.copied_tokens = 0

    def settle(self, allocation: Allocation, position: int) -> None:
        """Let go of the pages that were copied from, and of those behind a sliding window.

        The sequence has been computed up to `position`, or will be before any page is used again.
        """
        for source, _ in allocation.copies:
            self._release(source)
        allocation.copies = []
        for number, table in enumerate(allocation.tables):
            behind = self._first_needed(number, position // self._page_tokens) - table.first
            if behind > 0:
                for page in table.pages[:behind]:
                    self._release(page)
                del table.pages[:behind]
                table.first += behind

    def grow(self, allocation: Allocation, length: int) -> bool:
        """Make room for `length` tokens. If the pool lacks the pages, change nothing."""
        missing = self._page_count(length) - allocation.tables[0].end
        if missing * len(allocation.tables) > self.available:
            return False
        for _ in range(missing):
            for table in allocation.tables:
                table.pages.append(self._take())
        return True

    def growth(self, length: int, final_length: int) -> int:
        """About how many more pages a sequence holds at `final_length` than at `length`."""
        return sum(
            self._page_count(min(final_length, window or final_length))
            - self._page_count(min(length, window or length))
            for window in self._windows
        )

    def free(self, allocation: Allocation, tokens: array | None) -> None:
        """Give the pages back. With the `tokens` that they hold, they can be found again."""
        if tokens is not None:
            self._extend_digests(allocation.digests, tokens)
            self._publish(allocation, tokens)
        # The end goes first, because a page is of no use without those before it.
        for index in range(1, 1 + max(len(table.pages) for table in allocation.tables)):
            for table in allocation.tables:
                if index <= len(table.pages):
                    self._release(table.pages[-index])

    def _page_count(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _first_needed(self, table: int, page: int) -> int:
        """The first page that the tokens of page number `page` can see."""
        window = self._windows[table]
        return max(0, page - self._page_count(window - 1)) if window else 0

    def _last_gap(self, table: int, digests: list[bytes], count: int) -> int:
        """The last page that is needed to go on after `count` pages and is not cached, or -1."""
        needed = reversed(range(self._first_needed(table, count), count))
        return next((i for i in needed if (table, digests[i]) not in self._page_by_key), -1)

    def _digest(self, digests: list[bytes], tokens: array, page: int, end: int) -> bytes:
        """That of the tokens before `end`, the last of which are in page number `page`."""
        parent = digests[page - 1] if page else b""
        content = tokens[page * self._page_tokens : end].tobytes()
        return hashlib.sha256(parent + content, usedforsecurity=False).digest()

    def _extend_digests(self, digests: list[bytes], tokens: array) -> list[bytes]:
        for page in range(len(digests), len(tokens) // self._page_tokens):
            digests.append(self._digest(digests, tokens, page, (page + 1) * self._page_tokens))
        return digests

    def _find_tail(
        self, tokens: array, digests: list[bytes], count: int
    ) -> tuple[int, list[int], bool]:
        """Find partly filled pages that go on after `count` full ones.

        Returns the number of their tokens, the page of each table, and whether to copy them.
        """
        start = count * self._page_tokens
        for end in range(min(len(tokens), start + self._page_tokens - 1), start, -1):
            digest = self._digest(digests, tokens, count, end)
            keys = [(table, digest) for table in range(len(self._windows))]
            if not all(key in self._page_by_key for key in keys):
                continue
            pages = [self._page_by_key[key] for key in keys]
            can_take_over = all(
                page not in self._references and self._keys_by_page[page][-1] == key
                for page, key in zip(pages, keys, strict=True)
            )
            # Copies are made after new tokens are computed, so no new token may follow a copy.
            if can_take_over or end == len(tokens):
                return end - start, pages, not can_take_over
        return 0, [], False

    def _publish(self, allocation: Allocation, tokens: array) -> None:
        """Let others find the pages of these tokens, unless equal pages are known already."""
        digests = allocation.digests
        if len(tokens) % self._page_tokens:
            digests = [*digests, self._digest(digests, tokens, len(digests), len(tokens))]
        for number, table in enumerate(allocation.tables):
            for page, digest in zip(table.pages, digests[table.first :], strict=False):
                if (number, digest) not in self._page_by_key:
                    self._page_by_key[number, digest] = page
                    self._keys_by_page.setdefault(page, []).append((number, digest))

    def _hold(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._references[page] = self._references.get(page, 0) + 1

    def _release(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page]:
            return
        del self._references[page]
        if page in self._keys_by_page:
            self._evictable[page] = None
        else:
            self._empty.append(page)

    def _take(self) -> int:
        """Hold a new page. One that was used before comes first, as on a CPU it costs no memory."""
        if self._empty:
            page = self._empty.pop()
        elif self._untouched < self._pages:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            for key in self._keys_by_page.pop(page):
                del self._page_by_key[key]
        self._references[page] = 1
        return page
