"""The route tree: which experts the cached tokens of a replica took.

It is pure bookkeeping, like the block manager. Equal tokens give equal keys, values and states only
if they also took the same experts. So each sequence follows the tree as far as it agrees with it,
and grows a *branch* of its own from there. The block manager and the state manager then see each
token together with the number of its branch, and so share only what agrees in both.

Here a position's routes are one flat row, with those of all layers.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

Routes = Int[np.ndarray, "positions routes"]

_TOKEN_BITS = 32


class Branch:
    """The positions from `start` on that one sequence was the first to compute.

    Its routes may be *pending*: they arrive a dispatch or two after the tokens are scheduled.
    """

    def __init__(
        self, parent: "Branch | None", start: int, number: int, tokens: array, given: Routes
    ) -> None:
        """`tokens` and `given` are those of the whole sequence, from its position 0."""
        self.parent = parent
        self.start = start
        self.number = number
        self.tokens = tokens[start:-1]
        """Those that other sequences can follow."""
        self.first_token = tokens[start] if tokens else -1
        self.given_end = max(start, len(given))
        """Its positions before this had their routes from a request, perhaps of older weights."""
        self.children: dict[int, dict[int, list[Branch]]] = {}
        """By their first position, and then by their first token."""
        self.is_open = True
        """Whether its sequence has still to end."""
        self._dtype = given.dtype
        self._width = given.shape[1]
        self._rows = bytearray(given[start:].tobytes())

    @property
    def known_end(self) -> int:
        """The first position of its sequence whose routes are pending, or not yet scheduled."""
        ends = (branch._own_end for branch, end in self._path() if branch._own_end < end)
        return min(ends, default=self._own_end)

    def content(self, tokens: array) -> array:
        """Its sequence's tokens, each with the number of the branch that it lies on."""
        content = np.array(tokens, np.int64)
        for branch, end in self._path(len(tokens)):
            content[branch.start : end] += branch.number << _TOKEN_BITS
        return array("q", content.tobytes())

    def routes(self, start: int, end: int) -> Routes:
        """A copy of its sequence's routes between two positions, as far as they are known."""
        end = max(start, min(end, self.known_end))
        routes = np.empty((end - start, self._width), self._dtype)
        for branch, branch_end in self._path(end):
            first = max(start, branch.start)
            if first < branch_end:
                own = branch._routes[first - branch.start : branch_end - branch.start]
                routes[first - start : branch_end - start] = own
        return routes

    def record(self, start: int, routes: Routes) -> None:
        """Take in the routers' choices from a position on. A token keeps its first routes."""
        if start <= self._own_end:  # Otherwise it was cancelled, and has forgotten its reply.
            self._rows.extend(routes[self._own_end - start :].tobytes())

    def forget_reply(self) -> None:
        """Keep only the routes that other sequences can follow."""
        self._rows = bytearray(self._routes[: len(self.tokens)].tobytes())

    def agrees_until(self, tokens: array, given: Routes) -> int:
        """The position at which a sequence that has come to this branch's start must leave it."""
        own_tokens = np.frombuffer(self.tokens, np.int32)
        end = self.start + _equal_rows(own_tokens, np.frombuffer(tokens, np.int32)[self.start : -1])
        if len(given) > self.start:
            given_end = self.start + _equal_rows(self._routes, given[self.start : end])
            if given_end < max(len(given), self.given_end):
                return given_end
        elif self.given_end > self.start:
            return self.start  # The present routers might choose otherwise.
        return end

    @property
    def _routes(self) -> Routes:
        return np.frombuffer(self._rows, self._dtype).reshape(-1, self._width)

    @property
    def _own_end(self) -> int:
        return self.start + len(self._rows) // (self._width * self._dtype.itemsize)

    def _path(self, end: int | None = None) -> Iterator[tuple["Branch", int]]:
        """This branch and its ancestors, each with the position at which the sequence leaves it."""
        branch: Branch | None = self
        end = self._own_end if end is None else end
        while branch is not None:
            yield branch, end
            end = min(end, branch.start)
            branch = branch.parent


class RouteTree:
    """The branches of the running sequences, and of the last ones that have ended."""

    def __init__(self, no_routes: Routes, capacity: int) -> None:
        """Ended branches have at most `capacity` positions, which is what the pool can hold."""
        self._root = Branch(parent=None, start=0, number=0, tokens=array("i"), given=no_routes)
        self._capacity = capacity
        self._next_number = 1
        self._ended_positions = 0
        self._evictable: OrderedDict[Branch, None] = OrderedDict()  # Ended, and with no child.

    def match(self, tokens: array, given: Routes) -> tuple[Branch, int]:
        """The branch on which a sequence follows the tree furthest, and the position up to which.

        Of two that are as good, it is the newer.
        """
        best = self._root, 0
        reached = [best]
        while reached:
            branch, end = reached.pop()
            if (end, branch.number) > (best[1], best[0].number):
                best = branch, end
            for start, by_token in branch.children.items():
                for child in by_token.get(tokens[start], ()) if start <= end else ():
                    child_end = child.agrees_until(tokens, given) if child.tokens else start
                    if child_end > start:
                        reached.append((child, child_end))
        return best

    def new_branch(self, matched: Branch, start: int, tokens: array, given: Routes) -> Branch:
        """A branch that leaves a match at `start`. It is not part of the tree until `add`."""
        while matched.parent is not None and matched.start >= start:
            matched = matched.parent
        number = self._next_number
        return Branch(parent=matched, start=start, number=number, tokens=tokens, given=given)

    def add(self, branch: Branch) -> None:
        assert branch.parent is not None
        assert branch.number == self._next_number
        self._next_number += 1
        self._evictable.pop(branch.parent, None)
        by_token = branch.parent.children.setdefault(branch.start, {})
        by_token.setdefault(branch.first_token, []).append(branch)

    def end(self, branch: Branch, tokens: array | None) -> None:
        """The sequence has ended. With its `tokens`, later ones can follow its reply too."""
        if tokens is None:
            branch.forget_reply()
        else:
            branch.tokens = tokens[branch.start : -1]
        branch.is_open = False
        self._ended_positions += len(branch.tokens)
        if not branch.tokens:
            self._remove(branch)
        elif not branch.children:
            self._evictable[branch] = None
        while self._evictable and self._ended_positions > self._capacity:
            self._remove(self._evictable.popitem(last=False)[0])

    def _remove(self, branch: Branch) -> None:
        parent = branch.parent
        assert parent is not None
        self._ended_positions -= len(branch.tokens)
        by_token = parent.children[branch.start]
        by_token[branch.first_token].remove(branch)
        if not by_token[branch.first_token]:
            del by_token[branch.first_token]
        if not by_token:
            del parent.children[branch.start]
        if not (parent.is_open or parent.children):
            self._evictable[parent] = None


def _equal_rows(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the longest prefix that two arrays share."""
    length = min(len(a), len(b))
    if not length:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first // (differs.size // length) if differs.flat[first] else length
