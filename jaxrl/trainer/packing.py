"""Cut a forest into rows of one width, so that there are few rows and few prefixes are repeated."""

import bisect
from dataclasses import dataclass

from jaxrl.trainer.forest import Forest, Node

_MOST_EXCESS = 1 / 64
"""The share of positions that may be counted more than once, for the sake of fuller rows."""


@dataclass(kw_only=True)
class Bundle:
    """Sequences that will share a row."""

    members: list[int]
    positions: int
    """The room that they take. While the forest is being packed, only that below some node."""
    predictions: int


def pack(forest: Forest, row_tokens: int) -> list[Bundle]:
    """The rows. Each has room for `row_tokens` positions, and for as many predictions.

    Bundles are joined from the leaves up, so the sequences that share the most are joined first.
    But long answers that share a few first words are left apart, since small bundles pack better.
    """
    packed: dict[Node, list[Bundle]] = {}
    excess: dict[Node, int] = {}
    for node in reversed(forest.parents_first()):
        bundles = [bundle for child in node.children.values() for bundle in packed.pop(child)]
        for index in node.endings:
            predictions = forest.sequences[index].prediction_count
            bundles.append(Bundle(members=[index], positions=0, predictions=predictions))
        excess[node] = sum(excess.pop(child) for child in node.children.values())
        if len(bundles) > 1:
            excess_if_apart = excess[node] + (len(bundles) - 1) * node.length
            allowed = _MOST_EXCESS * sum(bundle.positions for bundle in bundles)
            if node is not forest.root and excess_if_apart <= allowed:
                excess[node] = excess_if_apart
            else:
                bundles = _join(bundles, positions=row_tokens - node.end, predictions=row_tokens)
        for bundle in bundles:
            bundle.positions += node.length
        packed[node] = bundles
    return packed[forest.root]


def _join(bundles: list[Bundle], *, positions: int, predictions: int) -> list[Bundle]:
    """Join bundles up to these sizes: the largest first, each where it fits best."""

    def room(bundle: Bundle) -> int:
        return positions - bundle.positions

    joined: list[Bundle] = []  # the fullest first
    for bundle in sorted(bundles, key=lambda x: max(x.positions, x.predictions), reverse=True):
        tightest = bisect.bisect_left(joined, bundle.positions, key=room)
        for place in range(tightest, len(joined)):
            if joined[place].predictions + bundle.predictions <= predictions:
                other = joined.pop(place)
                bundle = Bundle(
                    members=other.members + bundle.members,
                    positions=other.positions + bundle.positions,
                    predictions=other.predictions + bundle.predictions,
                )
                break
        bisect.insort(joined, bundle, key=room)
    return joined
