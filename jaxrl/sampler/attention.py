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


class _Access(NamedTuple):
    """What all layers of a page table have in common in one forward pass."""

    write_pages: Int[Array, " batch"]
    write_places: Int[Array, " batch"]
    reads: list[_Read]


class PagedLayers:
    """The cache of each layer during one forward pass, as the transformer reads and sets it."""

    def __init__(
        self,
        spec: CacheSpec,
        cache: KVCache,
        access: list[PageAccess],
        first_positions: Int[Array, " batch"],
        positions: Int[Array, " batch"],
        query_group: int,
    ) -> None:
        """`access` was laid out for `first_positions`. A position of -1 is an idle row."""
        self.cache = list(cache)
        self._places = spec.places
        pool_pages, _, page_tokens, _ = cache[0].shape
        is_on_next_page = positions // page_tokens > first_positions // page_tokens
        self._access = []
        for window, (pages, layouts) in zip(spec.windows, access, strict=True):
            write_pages = jnp.where(is_on_next_page, pages[:, 1], pages[:, 0])
            reads = [_read(x, positions, window, page_tokens, query_group) for x in layouts]
            self._access.append(
                _Access(
                    write_pages=jnp.where(positions < 0, pool_pages, write_pages),
                    write_places=positions % page_tokens,
                    reads=reads,
                )
            )

    def __getitem__(self, layer: int) -> tuple[Pages, _Access]:
        table, array = self._places[layer]
        return self.cache[array], self._access[table]

    def __setitem__(self, layer: int, pages: Pages) -> None:
        _, array = self._places[layer]
        self.cache[array] = pages


def attend(
    kernel: PagedAttention,
    q: Float[Array, "batch heads dim"],
    k: Float[Array, "batch kv_heads dim"],
    v: Float[Array, "batch kv_heads dim"],
    layer: tuple[Pages, _Access],
    sight: AttentionOptions,
) -> tuple[Float[Array, "batch heads dim"], Pages]:
    """The transformer's `Attend`. Writing comes first, so a batch's tokens see one another."""
    pages, access = layer
    batch, kv_heads, dim = k.shape
    # Indexing the heads too, where a slice would do, spares the compiler a transposed copy.
    index = access.write_pages[:, None], jnp.arange(kv_heads), access.write_places[:, None]
    pages = pages.at[index].set(jnp.concatenate([k, v], axis=-1), mode="drop")

    by_head = q.reshape(batch, kv_heads, -1, dim)
    parts = []
    for read in access.reads:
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
