"""Every paged kernel against a dense NumPy formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrl.kernels.cpu.paged import cpu_attention
from jaxrl.kernels.gpu.paged import hopper_attention
from jaxrl.kernels.paged import Runs
from jaxrl.kernels.tpu.paged import tpu_attention
from jaxrl.kernels.xla.paged import looped_attention, reference_attention

CASES = [(64, 3, None, None), (128, 12, 50, None), (256, 2, 90, 3.0), (128, 64, None, 3.0)]
LENGTHS = [0, 150, 1, 0, 64, 600, 17, 0]


def make_inputs(dim, rows, window, dtype, page_tokens=16, heads=2):
    """Pages in a shuffled order, among pages of NaN that no run lists."""
    rng = np.random.default_rng(dim)
    lengths = np.int32(LENGTHS)
    count = -(-lengths // page_tokens)
    pages = rng.permutation(count.sum() + 5)[: count.sum()].astype(np.int32)
    cache = np.full((len(pages) + 5, heads, page_tokens, 2 * dim), np.nan, np.float32)
    cache[pages] = rng.normal(size=cache[pages].shape)
    end = np.maximum(lengths[:, None] - 7 * np.arange(rows, dtype=np.int32), 0)
    runs = Runs(
        pages, np.cumsum(count, dtype=np.int32) - count, count, end, window and end - window
    )
    q = rng.normal(size=(len(lengths), heads, rows, dim))
    return jnp.asarray(q, dtype), jnp.asarray(cache, dtype), runs


def assert_matches_numpy(kernel, inputs, cap, tolerance):
    result = jax.jit(kernel, static_argnums=3)(*inputs, cap)
    output, logsumexp, q, cache = (np.asarray(x, np.float64) for x in (*result, *inputs[:2]))
    runs = inputs[2]
    dim = q.shape[-1]
    for run in np.flatnonzero(runs.page_count):
        listed = runs.pages[runs.offset[run] :][: runs.page_count[run]]
        both = np.concatenate(cache[listed], axis=1)
        for row, end in enumerate(runs.end[run]):
            if end == 0:
                assert (logsumexp[run, :, row] < -1e29).all()
                assert np.isfinite(output[run, :, row]).all()
                continue
            seen = both[:, 0 if runs.first is None else max(0, runs.first[run, row]) : end]
            scores = np.einsum("hd,hkd->hk", q[run, :, row], seen[..., :dim]) / dim**0.5
            weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
            total = weights.sum(-1)
            expected = np.einsum("hk,hkd->hd", weights, seen[..., dim:]) / total[:, None]
            np.testing.assert_allclose(output[run, :, row], expected, atol=tolerance)
            np.testing.assert_allclose(logsumexp[run, :, row], np.log(total), atol=tolerance)


@pytest.mark.parametrize("kernel", [reference_attention, looped_attention, cpu_attention])
@pytest.mark.parametrize(("dim", "rows", "window", "cap"), CASES)
def test_the_xla_kernels(kernel, dim, rows, window, cap):
    with jax.default_matmul_precision("highest"):
        assert_matches_numpy(kernel, make_inputs(dim, rows, window, "float32"), cap, 1e-5)


@pytest.mark.parametrize(("dim", "rows", "window", "cap"), CASES)
def test_the_tpu_kernel_in_interpret_mode(dim, rows, window, cap):
    inputs = make_inputs(dim, rows, window, "float32", page_tokens=64)
    with pltpu.force_tpu_interpret_mode():
        assert_matches_numpy(tpu_attention, inputs, cap, 1e-5)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its interpreter needs jax 0.11")
@pytest.mark.parametrize(("dim", "rows", "window", "cap"), [*CASES, (512, 12, 50, None)])
def test_the_hopper_kernel_in_interpret_mode(dim, rows, window, cap):
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    kernel = functools.partial(hopper_attention, interpret=InterpretGPUParams())
    assert_matches_numpy(kernel, make_inputs(dim, rows, window, "bfloat16"), cap, 0.02)


def test_the_reference_has_no_loop():
    inputs = make_inputs(64, 2, 50, "float32")
    assert "while" not in jax.jit(reference_attention).lower(*inputs, None).as_text()


def test_the_reference_takes_a_list_that_is_longer_than_the_pool_in_parts():
    q, cache, runs = make_inputs(64, 2, 50, "float32")
    inputs = q, cache, runs._replace(pages=np.resize(runs.pages, 3 * len(cache)))
    with jax.default_matmul_precision("highest"):
        assert_matches_numpy(reference_attention, inputs, None, 1e-5)
    assert "while" in jax.jit(reference_attention).lower(*inputs, None).as_text()
