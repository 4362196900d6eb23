"""Lay a schedule out as the arrays that the device programs take.

Every array has the replicas one after another along its first axis. Its shape depends on the
sampler's sizes and on the bucket of the batch, never on the length of a sequence.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxrl.sampler.prefix_runs import SHARED_LEVELS, Run, cut_runs, split_by_sharing
from jaxrl.sampler.sampling import RowParams
from jaxrl.sampler.schedule import Extension, Row, Schedule
from jaxrl.sampler.sizes import RouteSizes, SamplerSizes
from jaxrl.sampler.state_layout import state_blocks, state_rows

Array = Any
"""A NumPy array on the host, and a JAX array in a program."""

_COPIED_PAGES = 64
_SHORTEST_LIST = 256


class RunLayout(NamedTuple):
    """Runs of pages, and the tokens of the batch whose queries read each."""

    pages: Int[Array, " listed"]
    offset: Int[Array, " runs"]
    page_count: Int[Array, " runs"]
    position: Int[Array, " runs"]
    """That of each run's first key."""
    tokens: Int[Array, "runs seats"]
    """Indices into the batch, with -1 for an empty seat."""
    parts: Int[Array, "batch parts"]
    """Each token's seats, as indices into the flattened `tokens`, or -1."""


class PageAccess(NamedTuple):
    """Where a batch writes and reads through one page table."""

    write_pages: Int[Array, "batch 2"]
    """The page of each token's position, and the page after it. One beyond the pool is dropped."""
    reads: tuple[RunLayout, ...]


class Replay(NamedTuple):
    """The routes that some tokens of a batch must take."""

    routes: Int[Array, "batch routes"]
    is_given: Bool[Array, " batch"]


class ExtendBatch(NamedTuple):
    """Runs of known tokens, packed end to end."""

    tokens: Int[Array, " batch"]
    positions: Int[Array, " batch"]
    """-1 for padding."""
    access: list[PageAccess]
    states: Any
    """The `StateBlocks`, or None for a model without linear layers."""
    replay: Replay | None
    """None if no routes are kept."""


class CopyBatch(NamedTuple):
    """The pages to copy, for sequences that fork from a partly filled one."""

    sources: Int[Array, " copies"]
    targets: Int[Array, " copies"]
    """Beyond the pool for padding."""


class DecodeBatch(NamedTuple):
    """One row for each sequence."""

    tokens: Int[Array, " batch"]
    previous_rows: Int[Array, " batch"]
    """Where the dispatch before this one leaves the row's token; -1 if `tokens` has it."""
    positions: Int[Array, " batch"]
    steps: Int[Array, " batch"]
    """The most tokens to sample; 0 for padding."""
    params: RowParams
    access: list[PageAccess]
    states: Any
    """The `StateRows`, or None for a model without linear layers."""
    replay: Replay | None
    """For the first step: a prompt's last token has routes if an earlier turn went on from it."""


class Dispatch(NamedTuple):
    """The inputs of the programs that carry out one schedule, in their order."""

    extends: list[ExtendBatch]
    copies: list[CopyBatch]
    decode: DecodeBatch


def lay_out(schedules: list[Schedule], sizes: SamplerSizes) -> Dispatch:
    chunks = [list(_chunks(schedule.extensions, sizes)) for schedule in schedules]
    most_copies = max(len(schedule.copies) for schedule in schedules)
    return Dispatch(
        extends=[extend_batch(c, sizes) for c in itertools.zip_longest(*chunks, fillvalue=[])],
        copies=[
            copy_batch([s.copies[start : start + _COPIED_PAGES] for s in schedules], sizes)
            for start in range(0, most_copies, _COPIED_PAGES)
        ],
        decode=decode_batch([schedule.rows for schedule in schedules], sizes),
    )


def without_padding(extends: list[ExtendBatch], results: list[Array], replicas: int) -> list[Array]:
    """From results for each token of each batch, those of each replica's extensions in order."""
    by_replica: list[list[Array]] = [[] for _ in range(replicas)]
    for batch, result in zip(extends, results, strict=True):
        parts = by_replica, np.split(batch.positions, replicas), np.split(result, replicas)
        for own, positions, rows in zip(*parts, strict=True):
            own.append(rows[positions >= 0])
    return [np.concatenate(own) for own in by_replica]


def copy_batch(copies: Sequence[list[tuple[int, int]]], sizes: SamplerSizes) -> CopyBatch:
    pairs = np.full((len(copies), _COPIED_PAGES, 2), (0, sizes.pages), np.int32)
    for replica, of_replica in enumerate(copies):
        pairs[replica, : len(of_replica)] = np.reshape(of_replica, (-1, 2))
    return CopyBatch(sources=pairs[..., 0].ravel(), targets=pairs[..., 1].ravel())


def extend_batch(
    chunks: Sequence[list[Extension]], sizes: SamplerSizes, at_least: int = 0
) -> ExtendBatch:
    """One chunk of each replica, in the smallest bucket that holds them all."""
    width = next(
        width
        for width in sizes.extend_widths
        if width >= at_least and all(_fits(chunk, width, sizes) for chunk in chunks)
    )
    return _join([_extend_replica(chunk, width, sizes) for chunk in chunks])


def decode_batch(rows: Sequence[list[Row]], sizes: SamplerSizes, at_least: int = 0) -> DecodeBatch:
    """The rows of each replica, in the smallest bucket that holds them all."""
    width = next(width for width in sizes.decode_widths if width >= max(at_least, *map(len, rows)))
    by_table: list[list[PageAccess]] = []
    for table, window in enumerate(sizes.windows):
        alike = sizes.windows.index(window)
        if alike == table:
            by_table.append(_decode_access(rows, table, width, sizes))
        else:
            pairs = zip(by_table[alike], rows, strict=True)
            by_table.append([_through_table(*pair, table, sizes.page_tokens) for pair in pairs])
    by_replica = zip(rows, *by_table, strict=True)
    return _join([_decode_replica(own, access, width, sizes) for own, *access in by_replica])


class _Capacity(NamedTuple):
    """The shape of a `RunLayout`, but for its list of pages."""

    runs: int
    seats: int
    parts: int


def _decode_access(
    rows: Sequence[list[Row]], table: int, width: int, sizes: SamplerSizes
) -> list[PageAccess]:
    """Each replica's access to one page table: first the shared runs, then the private ones."""
    # A narrow batch needs more pieces to fill the device, and has the time to merge them.
    pieces = min(sizes.max_pieces, max(2, sizes.max_pieces * sizes.spare_runs // width))
    pieces = pieces if sizes.spare_runs else 1
    # There is room for groups that have lost half of their rows, and for a system prompt.
    prefixes = 2 * math.ceil(width / sizes.shared_seats) + 2
    shared = _Capacity(
        runs=prefixes + sizes.spare_runs // 4,
        seats=sizes.shared_seats,
        parts=max(SHARED_LEVELS, pieces),
    )
    private = _Capacity(runs=width + sizes.spare_runs, seats=1, parts=pieces)

    shared_runs = []
    private_runs = []
    for own_rows in rows:
        tables = [row.tables[table] for row in own_rows]
        together, alone = split_by_sharing(tables, shared.seats, shared.runs)
        if sizes.spare_runs:
            together = cut_runs(together, shared.runs, shared.parts)
            alone = cut_runs(alone, private.runs, private.parts)
        shared_runs.append(together)
        private_runs.append(alone)
    shared_length, private_length = _list_lengths(
        _most_pages(shared_runs), _most_pages(private_runs), sizes.windows[table], width, sizes
    )
    return [
        PageAccess(
            write_pages=_write_pages(own_rows, table, width, sizes.page_tokens),
            reads=(
                _decode_layout(together, _empty_layout(shared_length, shared, width), sizes),
                _decode_layout(alone, _empty_layout(private_length, private, width), sizes),
            ),
        )
        for own_rows, together, alone in zip(rows, shared_runs, private_runs, strict=True)
    ]


def _through_table(access: PageAccess, rows: list[Row], table: int, page_tokens: int) -> PageAccess:
    """The same runs in another page table with the same window. Only the page numbers differ."""
    reads = []
    for layout in access.reads:
        used = layout.page_count > 0
        readers = layout.tokens[used, 0].tolist()
        firsts = (layout.position[used] // page_tokens).tolist()
        counts = layout.page_count[used].tolist()
        listed: list[int] = []
        for row, first, count in zip(readers, firsts, counts, strict=True):
            page_table = rows[row].tables[table]
            start = first - page_table.first
            listed += page_table.pages[start : start + count]
        pages = np.zeros(len(layout.pages), np.int32)
        pages[: len(listed)] = listed
        reads.append(layout._replace(pages=pages))
    write_pages = _write_pages(rows, table, len(access.write_pages), page_tokens)
    return PageAccess(write_pages=write_pages, reads=tuple(reads))


def _join(replicas: list[Any]) -> Any:
    if len(replicas) == 1:
        return replicas[0]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *replicas)


def _padded(values: list[Any], width: int, padding: Any, dtype: Any = np.int32) -> Array:
    return np.array(values + [padding] * (width - len(values)), dtype)


def _empty_layout(list_length: int, capacity: _Capacity, width: int) -> RunLayout:
    return RunLayout(
        pages=np.zeros(list_length, np.int32),
        offset=np.zeros(capacity.runs, np.int32),
        page_count=np.zeros(capacity.runs, np.int32),
        position=np.zeros(capacity.runs, np.int32),
        tokens=np.full((capacity.runs, capacity.seats), -1, np.int32),
        parts=np.full((width, capacity.parts), -1, np.int32),
    )


def _most_pages(runs_by_replica: list[list[Run]]) -> int:
    return max(sum(len(run.pages) for run in runs) for runs in runs_by_replica)


def _list_lengths(
    shared: int, private: int, window: int | None, width: int, sizes: SamplerSizes
) -> tuple[int, int]:
    """The buckets for lists of so many shared and private pages. Each pair is a compilation."""
    if sizes.skips_padding:
        # Pages are listed twice only where sharing is not used, so this is almost never doubled.
        length = sizes.pages + sizes.pages // 2
        if window:
            length = min(length, width * (window // sizes.page_tokens + 4))
        while length < max(shared, private):
            length *= 2
        return length, length
    length = _SHORTEST_LIST
    while length < max(shared, private):
        length *= 2
    short = length // 4
    if shared <= short:
        return short, length
    return length, short if private <= short else length


def _decode_layout(runs: list[Run], layout: RunLayout, sizes: SamplerSizes) -> RunLayout:
    """Fill an empty layout. The longest runs come first, so that none is left to end alone."""
    runs = sorted(runs, key=lambda run: -len(run.pages))
    counts = np.array([len(run.pages) for run in runs], np.int32)
    layout.pages[: counts.sum()] = list(itertools.chain.from_iterable(run.pages for run in runs))
    layout.page_count[: len(runs)] = counts
    layout.offset[: len(runs)] = counts.cumsum() - counts
    layout.position[: len(runs)] = [run.first * sizes.page_tokens for run in runs]
    seats = layout.tokens.shape[1]
    used_parts = [0] * len(layout.parts)
    for number, run in enumerate(runs):
        for seat, row in enumerate(run.rows):
            layout.tokens[number, seat] = row
            layout.parts[row, used_parts[row]] = number * seats + seat
            used_parts[row] += 1
    return layout


def _write_pages(rows: list[Row], table: int, width: int, page_tokens: int) -> np.ndarray:
    pairs = []
    for row in rows:
        pages = row.tables[table].pages
        pairs.append((pages[row.position // page_tokens - row.tables[table].first], pages[-1]))
    return _padded(pairs, width, (0, 0))


def _decode_replica(
    rows: list[Row], access: list[PageAccess], width: int, sizes: SamplerSizes
) -> DecodeBatch:
    requests = [row.sequence.request for row in rows]
    params = [request.params for request in requests]
    return DecodeBatch(
        tokens=_padded([row.sequence.tokens[-1] for row in rows], width, 0),
        previous_rows=_padded([row.previous_row for row in rows], width, -1),
        positions=_padded([row.position for row in rows], width, 0),
        steps=_padded([row.steps for row in rows], width, 0),
        params=RowParams(
            key=_padded([p.key for p in params], width, (0, 0), np.uint32),
            sample_index=_padded([request.sample_index for request in requests], width, 0),
            key_position=_padded([r.position + r.sequence.key_offset for r in rows], width, 0),
            temperature=_padded([p.temperature for p in params], width, 1, np.float32),
            top_p=_padded([p.top_p for p in params], width, 1, np.float32),
            top_k=_padded([p.top_k for p in params], width, 0),
            keeps_mask=_padded([p.keeps_mask for p in params], width, False, bool),
        ),
        access=access,
        states=sizes.states and state_rows(rows, width, sizes.states),
        replay=_decode_replay(rows, width, sizes.routes) if sizes.routes else None,
    )


def _decode_replay(rows: list[Row], width: int, sizes: RouteSizes) -> Replay:
    replay = Replay(routes=sizes.zeros(width), is_given=np.zeros(width, bool))
    for index, row in enumerate(rows):
        given = row.sequence.given_routes
        if given is not None and row.position < len(given):
            replay.routes[index] = given[row.position]
            replay.is_given[index] = True
    return replay


def _extend_replay(chunk: list[Extension], width: int, sizes: RouteSizes) -> Replay:
    replay = Replay(routes=sizes.zeros(width), is_given=np.zeros(width, bool))
    first = 0
    for extension in chunk:
        assert extension.routes is not None
        given = extension.routes[: len(extension.tokens)]
        replay.routes[first : first + len(given)] = given
        replay.is_given[first : first + len(given)] = True
        first += len(extension.tokens)
    return replay


def _max_runs(width: int, sizes: SamplerSizes) -> int:
    """An extension is read in runs of a few tokens, and its last run is seldom full."""
    return -(-width // sizes.extend_seats) + max(1, width // 16)


def _room(width: int, sizes: SamplerSizes) -> np.ndarray:
    """The tokens, runs, listed pages and blocks of linear layers that a chunk has."""
    blocks = sizes.states.max_blocks(width) if sizes.states else 0
    return np.array([width, _max_runs(width, sizes), sizes.pages, blocks])


def _needs(extension: Extension, sizes: SamplerSizes) -> np.ndarray:
    """What an extension takes of a chunk's `_room`."""
    count = len(extension.tokens)
    runs = -(-count // sizes.extend_seats)
    blocks = -(-count // sizes.states.block_tokens) if sizes.states else 0
    return np.array([count, runs, max(len(t.pages) for t in extension.tables), blocks])


def _fits(chunk: list[Extension], width: int, sizes: SamplerSizes) -> bool:
    needs = sum(_needs(extension, sizes) for extension in chunk)
    return bool(np.all(needs <= _room(width, sizes)))


def _chunks(extensions: list[Extension], sizes: SamplerSizes) -> Iterator[list[Extension]]:
    """Fill chunks of the largest bucket in order, and cut an extension where a chunk is full."""
    capacity = _room(sizes.extend_widths[-1], sizes)
    chunk: list[Extension] = []
    room = capacity.copy()
    for rest in extensions:
        while len(rest.tokens):
            tokens, runs, pages, blocks = room.tolist()
            count = min(tokens, runs * sizes.extend_seats, len(rest.tokens))
            if sizes.states:
                count = min(count, blocks * sizes.states.block_tokens)
            piece = rest._replace(tokens=rest.tokens[:count])
            if not count or _needs(piece, sizes)[2] > pages:
                yield chunk
                chunk = []
                room = capacity.copy()
                continue
            chunk.append(piece)
            room -= _needs(piece, sizes)
            rest = rest._replace(
                tokens=rest.tokens[count:],
                start=rest.start + count,
                state=rest.state and rest.state._replace(source=rest.state.target),
                routes=None if rest.routes is None else rest.routes[count:],
            )
    if chunk:
        yield chunk


def _extend_replica(chunk: list[Extension], width: int, sizes: SamplerSizes) -> ExtendBatch:
    tokens = [token for extension in chunk for token in extension.tokens.tolist()]
    positions = [e.start + index for e in chunk for index in range(len(e.tokens))]
    return ExtendBatch(
        tokens=_padded(tokens, width, 0),
        positions=_padded(positions, width, -1),
        access=[_extend_access(chunk, table, width, sizes) for table in range(len(sizes.windows))],
        states=sizes.states and state_blocks(chunk, width, sizes.states),
        replay=_extend_replay(chunk, width, sizes.routes) if sizes.routes else None,
    )


def _extend_access(
    chunk: list[Extension], table: int, width: int, sizes: SamplerSizes
) -> PageAccess:
    """Each run has a few neighbouring tokens, and the pages up to the last of them."""
    seats = sizes.extend_seats
    window = sizes.windows[table]
    layout = _empty_layout(sizes.pages, _Capacity(_max_runs(width, sizes), seats, parts=1), width)
    write_pages = np.zeros((width, 2), np.int32)
    token = 0
    run = 0
    listed = 0
    for extension in chunk:
        page_table = extension.tables[table]
        layout.pages[listed : listed + len(page_table.pages)] = page_table.pages
        base = listed - page_table.first  # Where the sequence's page 0 would be in the list.
        index = np.arange(len(extension.tokens))
        positions = extension.start + index
        write_pages[token + index] = layout.pages[base + positions // sizes.page_tokens, None]
        write_pages[token + index[positions < extension.cached_tokens]] = sizes.pages
        layout.tokens[run + index // seats, index % seats] = token + index
        layout.parts[token + index, 0] = run * seats + index

        starts = positions[::seats]
        first_seen = np.maximum(starts + 1 - window, 0) if window else np.zeros_like(starts)
        first_pages = first_seen // sizes.page_tokens
        last_pages = np.minimum(starts + seats - 1, positions[-1]) // sizes.page_tokens
        runs = slice(run, run + len(starts))
        layout.offset[runs] = base + first_pages
        layout.page_count[runs] = last_pages + 1 - first_pages
        layout.position[runs] = first_pages * sizes.page_tokens
        token += len(index)
        run += len(starts)
        listed += len(page_table.pages)
    return PageAccess(write_pages=write_pages, reads=(layout,))
