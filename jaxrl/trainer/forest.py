"""The forest of token prefixes: the sequences of an update, with each distinct prefix once.

A system prompt that groups share, a group's prompt and an episode's history are all just prefixes.
The forest is a radix tree under an empty root. In a mixture of experts, two prefixes are the same
only if their routes agree too.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from jaxrl.trainer.sequence import CheckedSequence


@dataclass(eq=False, kw_only=True)
class Node:
    """The positions from `start` to `end` of all the sequences that pass through here."""

    sequence: int
    """The index of one of those sequences, which has the node's tokens."""
    start: int
    end: int
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    """By what they read first."""
    endings: list[int] = field(default_factory=list)
    """The indices of the sequences that end here."""

    @property
    def length(self) -> int:
        return self.end - self.start


class Forest:
    """The distinct prefixes of some sequences. One that has no loss is left out."""

    def __init__(
        self, sequences: Sequence[CheckedSequence], indices: Iterable[int] | None = None
    ) -> None:
        """With `indices`, the forest has only those of the sequences."""
        self.sequences = sequences
        self.root = Node(sequence=-1, start=0, end=0)
        self.first_own: dict[int, int] = {}
        """For each sequence, the first position that no earlier sequence shares."""
        self.positions = 0
        """How many distinct prefixes there are."""
        self._path = [self.root]
        """The nodes of the latest sequence."""
        for index in range(len(sequences)) if indices is None else indices:
            if sequences[index].prediction_count:
                self._insert(index)

    def parents_first(self) -> list[Node]:
        """All nodes, each before its children."""
        nodes = [self.root]
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _insert(self, index: int) -> None:
        sequence = self.sequences[index]
        node = self._back_up(sequence)
        first_own = sequence.positions
        while node.end < sequence.positions:
            key = sequence.key_at(node.end)
            child = node.children.get(key)
            if child is None:
                first_own = node.end
                child = Node(sequence=index, start=node.end, end=sequence.positions)
            else:
                other = self.sequences[child.sequence]
                fork = sequence.first_difference(other, child.start, child.end)
                child = self._split(child, fork) if fork < child.end else child
            node.children[key] = child
            self._path.append(child)
            node = child
        node.endings.append(index)
        self.first_own[index] = first_own
        self.positions += sequence.positions - first_own

    def _back_up(self, sequence: CheckedSequence) -> Node:
        """Go back along the latest sequence to a node that this one has too.

        That spares each turn of an episode the walk through all its history. Routes are quicker to
        compare node by node, so with them the walk starts at the root.
        """
        end = self._path[-1].end
        shared = 0
        if end and sequence.routes is None:
            latest = self.sequences[self._path[-1].sequence]
            if latest.routes is None:
                shared = sequence.first_difference(latest, 0, end)
        while self._path[-1].end > shared:
            self._path.pop()
        return self._path[-1]

    def _split(self, node: Node, fork: int) -> Node:
        """Cut a node in two before the position `fork`, and return the upper part."""
        upper = Node(sequence=node.sequence, start=node.start, end=fork)
        upper.children[self.sequences[node.sequence].key_at(fork)] = node
        node.start = fork
        return upper
