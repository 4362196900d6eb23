"""A layer's attention in the sampler: write the new keys and values, then read the pages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import AttentionOptions
from jaxrl.kernels.paged import Attended, PagedAttention, Pages, Runs, merge
from jaxrl.sampler.batches import PageAccess, RunLayout
from jaxrl.sampler.kv_cache import CacheSpec, KVCache


class _Read(NamedTuple):
    """One call of the kernel, as `RunLayout` describes it, at the tokens' present positions."""

    runs: Runs
    tokens: Int[Array, "runs seats"]
    parts: Int[Array, "batch parts"]


class _Place(NamedTuple):
    """The pages of some heads of a layer, and what one forward pass does with them."""

    pages: Pages
    write: tuple[Int[Array, " batch"], Int[Array, " batch"]] | None
    """Each token's page and its place in it. A layer with a `kv_source` writes nothing."""
    reads: list[_Read]


class PagedLayers:
    """The cache of each attention layer during one forward pass."""

    def __init__(
        self,
        spec: CacheSpec,
        cache: KVCache,
        access: list[PageAccess],
        first_positions: Int[Array, " batch"],
        positions: Int[Array, " batch"],
    ) -> None:
        """`access` was laid out for `first_positions`. A position of -1 is an idle row."""
        self.cache = list(cache)
        self._spec = spec
        pool_pages, _, page_tokens, _ = cache[0].shape
        is_on_next_page = positions // page_tokens > first_positions // page_tokens
        self._writes = []
        self._reads = []
        tables = zip(spec.windows, spec.query_groups, access, strict=True)
        for window, query_group, (pages, layouts) in tables:
            write_pages = jnp.where(is_on_next_page, pages[:, 1], pages[:, 0])
            reads = [_read(x, positions, window, page_tokens, query_group) for x in layouts]
            write_pages = jnp.where(positions < 0, pool_pages, write_pages)
            self._writes.append((write_pages, positions % page_tokens))
            self._reads.append(reads)

    def __getitem__(self, layer: int) -> list[_Place]:
        return [
            _Place(
                pages=self.cache[array],
                write=None if layer in self._spec.borrowers else self._writes[table],
                reads=self._reads[table],
            )
            for table, array in self._spec.places[layer]
        ]

    def __setitem__(self, layer: int, pages: list[Pages]) -> None:
        for place, written in zip(self._spec.places[layer], pages, strict=True):
            self.cache[place.array] = written


def attend(
    kernel: PagedAttention,
    q: Float[Array, "batch heads dim"],
    k: Float[Array, "batch kv_heads dim"],
    v: Float[Array, "batch kv_heads dim"],
    places: list[_Place],
    sight: AttentionOptions,
) -> tuple[Float[Array, "batch heads dim"], list[Pages]]:
    """The transformer's `attend`, with the layer's heads brought into the shape of the pages."""
    batch, kv_heads, dim = k.shape
    _, page_heads, _, key_and_value = places[0].pages.shape
    wide_dim = key_and_value // 2
    wide_heads = page_heads * len(places)
    if (wide_heads, wide_dim, len(places)) == (kv_heads, dim, 1):
        output, pages = _attend_place(kernel, q, k, v, places[0], sight)
        return output, [pages]

    def widened(x: Array, heads: int) -> list[Array]:
        x = x.reshape(batch, heads, -1)
        padded = jnp.pad(x, [(0, 0), (0, 0), (0, wide_dim - x.shape[-1])])
        return jnp.split(padded, len(places), axis=1)

    # A query is 0 beside its own head's key, and takes only its own head's part of the values.
    pack = kv_heads // wide_heads
    is_own = jnp.eye(pack, dtype=bool)[:, None, :, None]
    scaled = q.astype(jnp.float32) * (wide_dim / dim) ** 0.5  # Kernels scale by the width.
    spread = jnp.where(
        is_own, scaled.astype(q.dtype).reshape(batch, wide_heads, pack, -1, 1, dim), 0
    )
    parts = widened(spread, q.shape[1]), widened(k, wide_heads), widened(v, wide_heads), places
    results = [_attend_place(kernel, *part, sight) for part in zip(*parts, strict=True)]
    wide = jnp.concatenate([output for output, _ in results], axis=1)
    output = jnp.where(is_own, wide[..., : pack * dim].reshape(spread.shape), 0).sum(axis=-2)
    return output.reshape(q.shape), [pages for _, pages in results]


def _attend_place(
    kernel: PagedAttention, q: Array, k: Array, v: Array, place: _Place, sight: AttentionOptions
) -> tuple[Array, Pages]:
    """Writing comes first, so a batch's tokens see one another."""
    pages = place.pages
    batch, kv_heads, dim = k.shape
    if place.write is not None:
        write_pages, write_places = place.write
        # Indexing the heads too, where a slice would do, spares the compiler a transposed copy.
        index = write_pages[:, None], jnp.arange(kv_heads), write_places[:, None]
        pages = pages.at[index].set(jnp.concatenate([k, v], axis=-1), mode="drop")

    by_head = q.reshape(batch, kv_heads, -1, dim)
    parts = []
    for read in place.reads:
        run_count, seats = read.tokens.shape
        queries = by_head.at[read.tokens].get(mode="clip").swapaxes(1, 2)
        rows = queries.reshape(run_count, kv_heads, -1, dim)
        attended = kernel(rows, pages, read.runs, sight.soft_cap)
        run, seat = jnp.divmod(jnp.maximum(read.parts, 0), seats)
        by_token = Attended(
            output=attended.output.reshape(queries.shape)[run, :, seat],
            logsumexp=attended.logsumexp.reshape(queries.shape[:-1])[run, :, seat],
        )
        parts.append((by_token, read.parts >= 0))
    return merge(parts).astype(q.dtype).reshape(q.shape), pages


def _read(
    layout: RunLayout, positions: Array, window: int | None, page_tokens: int, query_group: int
) -> _Read:
    """Narrow each run to the keys that exist by now, and that each of its queries may see."""
    seated = jnp.where(layout.tokens >= 0, positions[layout.tokens], -1)
    after_query = jnp.repeat(seated + 1 - layout.position[:, None], query_group, axis=1)
    end = jnp.clip(after_query, 0, layout.page_count[:, None] * page_tokens)
    count = -(-end.max(axis=1) // page_tokens)
    runs = Runs(
        pages=layout.pages,
        offset=layout.offset,
        page_count=count,
        end=end,
        first=after_query - window if window else None,
    )
    is_read = count[layout.parts // layout.tokens.shape[1]] > 0
    read = _Read(runs=runs, tokens=layout.tokens, parts=jnp.where(is_read, layout.parts, -1))
    # Without the barrier the compiler would repeat this arithmetic in every layer.
    return jax.lax.optimization_barrier(read)
