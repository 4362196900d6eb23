"""Bring per-sample records together by their index, never by their position."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from jaxrl.distributed.processes import exchange


class _Indexed(Protocol):
    @property
    def sample_index(self) -> int: ...


Record = TypeVar("Record", bound=_Indexed)


def gather_by_index(local: Sequence[Record], expected: Iterable[int]) -> dict[int, Record]:
    """The records of all hosts in index order. Raises unless each came exactly once."""
    records = [record for shard in exchange(list(local)) for record in shard]
    seen, wanted = Counter(record.sample_index for record in records), Counter(iter(expected))
    if seen != wanted:
        raise RuntimeError(
            f"Samples were lost or repeated between shards: missing {sorted(wanted - seen)[:10]}, "
            f"surplus {sorted(seen - wanted)[:10]}."
        )
    return {r.sample_index: r for r in sorted(records, key=lambda r: r.sample_index)}
