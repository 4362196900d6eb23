"""A row: the forest of some sequences, laid out depth first.

In that order all that follows a prefix lies in one stretch behind it, so "may this query see that
key" is a test of an interval.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrl.trainer.forest import Forest, Node
from jaxrl.trainer.sequence import CheckedSequence


class PlacedNode(NamedTuple):
    """A node of a row's forest, and where it lies."""

    node: Node
    span: slice
    subtree_end: int
    parent: int
    """The index of the token before the node's first, or -1 if there is none."""
    level: int
    """At how many forks the way to the node takes another child than the last."""


class Row:
    """The layout of the sequences that share a row."""

    def __init__(self, sequences: Sequence[CheckedSequence], members: Sequence[int]) -> None:
        self.nodes = _depth_first(Forest(sequences, sorted(members)))
        self.positions = self.nodes[-1].span.stop
        self.levels = 1 + max(placed.level for placed in self.nodes)
        self.attention_pairs = sum(
            placed.node.length * (placed.node.start + placed.node.end + 1) // 2
            for placed in self.nodes
        )
        """The keys that its queries see, summed. Rows of one width differ in cost by this."""


def _depth_first(forest: Forest) -> list[PlacedNode]:
    """Of a node's children the one with the most levels comes last, which keeps the levels few.

    A linear-attention layer holds a state for each level. With n leaves there are at most
    1 + log2(n), however many turns an episode has.
    """
    sizes: dict[Node, int] = {}
    levels: dict[Node, int] = {}
    children: dict[Node, list[Node]] = {}
    for node in reversed(forest.parents_first()):
        children[node] = sorted(node.children.values(), key=levels.__getitem__)
        sizes[node] = node.length + sum(sizes[child] for child in children[node])
        needs = [levels[child] + (child is not children[node][-1]) for child in children[node]]
        levels[node] = max(needs, default=1)

    placed = []
    end = 0
    waiting = [(tree, -1, 0) for tree in reversed(children[forest.root])]
    while waiting:
        node, parent, level = waiting.pop()
        span = slice(end, end + node.length)
        placed.append(
            PlacedNode(
                node=node, span=span, subtree_end=end + sizes[node], parent=parent, level=level
            )
        )
        end = span.stop
        for child in reversed(children[node]):
            waiting.append((child, end - 1, level + (child is not children[node][-1])))
    return placed
