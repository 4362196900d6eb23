"""Tree attention from a kernel that knows only plain causal rows, as cuDNN's does.

Each segment is gathered, behind its prompt, into a sequence of its own. Sequences are sorted into
a few widths and run a row's worth at a time, so memory does not depend on how many there are.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import PrefixMask

Causal = Callable[[Array, Array, Array], Array]

_WIDTHS = 4
_MULTIPLE = 128


def attention_by_sequence(
    causal: Causal, q: Array, k: Array, v: Array, tree: PrefixMask
) -> Float[Array, "rows tokens heads dim"]:
    flat = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v))
    return _attend(causal, tree, *flat).reshape(q.shape)


def _for_each_batch(tree: PrefixMask, step: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
    """Fold `step(source, target, carry)` over batches of sequences.

    Both are [sequences, width] indices of tokens: those to read, and those whose output this is.
    An index past the end stands for none.
    """
    rows, tokens = tree.segment.shape
    nothing = rows * tokens
    offsets = jnp.arange(0, nothing, tokens)[:, None]
    start, end, prefix_start, prefix_end = (
        (x + offsets).ravel() for x in jax.vmap(PrefixMask.spans)(tree)
    )
    prefix = prefix_end - prefix_start
    is_first = (start == jnp.arange(nothing)) & (tree.segment.ravel() > 0)
    lengths = jnp.where(is_first, prefix + end - start, 0)
    longest_first = jnp.argsort(-lengths)

    def run(width: int, low: Array, high: Array, carry: Any) -> Any:
        size = max(1, nothing // width)

        def batch(number: Array, carry: Any) -> Any:
            rank: Int[Array, "size 1"] = low + number * size + jnp.arange(size)[:, None]
            first, place = longest_first[jnp.minimum(rank, nothing - 1)], jnp.arange(width)
            own = place >= prefix[first]
            source = jnp.where(own, first - prefix[first], prefix_start[first]) + place
            source = jnp.where((rank < high) & (place < lengths[first]), source, nothing)
            return step(source, jnp.where(own, source, nothing), carry)

        return jax.lax.fori_loop(0, -((low - high) // size), batch, carry)

    widths = sorted({-(-tokens // (_MULTIPLE << i)) * _MULTIPLE for i in range(_WIDTHS)})
    for narrower, width in zip([0, *widths], widths, strict=False):
        carry = run(width, (lengths > width).sum(), (lengths > narrower).sum(), carry)
    return carry


def _read(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="fill", fill_value=0)


# JAX cannot differentiate a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(causal: Causal, tree: PrefixMask, q: Array, k: Array, v: Array) -> Array:
    def step(source: Array, target: Array, output: Array) -> Array:
        return output.at[target].set(causal(*(_read(x, source) for x in (q, k, v))), mode="drop")

    return _for_each_batch(tree, step, jnp.zeros_like(q))


def _forward(causal: Causal, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return _attend(causal, *inputs), inputs


def _backward(causal: Causal, inputs: tuple[Any, ...], cotangent: Array) -> tuple[Any, ...]:
    tree, q, k, v = inputs

    def step(source: Array, target: Array, sums: list[Array]) -> list[Array]:
        _, pull_back = jax.vjp(causal, *(_read(x, source) for x in (q, k, v)))
        dq, *dkv = pull_back(_read(cotangent, target))
        added = (x.at[source].add(d, mode="drop") for x, d in zip(sums[1:], dkv, strict=True))
        return [sums[0].at[target].set(dq, mode="drop"), *added]

    zeros = [jnp.zeros_like(q), *[jnp.zeros(k.shape, jnp.float32)] * 2]
    return None, *(x.astype(q.dtype) for x in _for_each_batch(tree, step, zeros))


_attend.defvjp(_forward, _backward)
