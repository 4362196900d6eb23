import contextlib
import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.backends import choose_kernels, flash_attention
from jaxrl.kernels.cpu.tiled import tiled_attention
from jaxrl.kernels.shapes import Heads, KernelShapes
from jaxrl.kernels.tpu.splash import splash_attention
from jaxrl.kernels.xla.attention import packed_attention

KERNELS = {
    "xla": packed_attention,
    "tiles": tiled_attention,
    "splash": functools.partial(splash_attention, block=128),
    "by sequence": functools.partial(flash_attention, implementation="xla"),
}


@pytest.fixture(autouse=True)
def _interpret_tpu_kernels():
    with pltpu.force_tpu_interpret_mode():
        yield


def packed(rows, width):
    """The mask of rows of (prompt length, response lengths), and each sample's places in it."""
    mask, samples = TreeMask(*np.zeros((2, len(rows), width), np.int32)), []
    for row, groups in enumerate(rows):
        end = 0
        for prompt, responses in groups:
            shared = range(end, end + prompt)
            mask.positions[row, shared] = range(prompt)
            end = shared.stop
            for length in responses:
                own = range(end, end + length)
                mask.positions[row, own] = range(prompt, prompt + length)
                mask.subtree_end[row, own] = end = own.stop
                samples.append((row, np.array([*shared, *own])))
            mask.subtree_end[row, shared] = end
    return mask, samples


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def causal(q, k, v, d_output, options):
    """One sample's output and the gradients of q, k and v, by dense formulas in NumPy."""
    tokens, _, dim = q.shape
    q, k, v, d_output = (x.swapaxes(0, 1).astype(np.float64) for x in (q, k, v, d_output))
    k = k.repeat(2, axis=0)
    v = v.repeat(2, axis=0)
    scores = q @ k.mT / dim**0.5
    slope = 1 / dim**0.5
    if options.soft_cap:
        squeezed = np.tanh(scores / options.soft_cap)
        scores = options.soft_cap * squeezed
        slope = slope * (1 - squeezed**2)
    visible = np.tri(tokens) - np.tri(tokens, k=-(options.window or tokens))
    weights = visible * np.exp(scores)
    weights /= weights.sum(-1, keepdims=True)

    d_weights = d_output @ v.mT
    d_scores = slope * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    dk = (d_scores.mT @ q).reshape(-1, 2, tokens, dim).sum(1)
    dv = (weights.mT @ d_output).reshape(-1, 2, tokens, dim).sum(1)
    return [x.swapaxes(0, 1) for x in (weights @ v, d_scores @ k, dk, dv)]


@pytest.mark.parametrize(
    ("kernel", "width", "dim", "options"),
    [
        ("xla", 500, 8, AttentionOptions()),
        ("xla", 1280, 8, AttentionOptions(70, 1.5)),
        ("tiles", 512, 8, AttentionOptions()),
        ("tiles", 512, 8, AttentionOptions(70, 1.5)),
        ("by sequence", 500, 8, AttentionOptions(70)),
        pytest.param("splash", 500, 128, AttentionOptions(None, 1.5), marks=pytest.mark.pod),
        pytest.param("splash", 512, 64, AttentionOptions(), marks=pytest.mark.slow),
        pytest.param("splash", 500, 128, AttentionOptions(70, 1.5), marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients_equal_one_causal_row_per_sample(kernel, width, dim, options):
    rows = [
        [(5, [3, 270]), (0, [4]), (7, [1, 2])],
        [(128, [0]), (140, [width - 388, 60, 60])],
        [(1, [1] * 5)],
        [],
    ]
    mask, samples = packed(rows, width)
    q, k, v, probe = (normal(i, 4, width, heads, dim) for i, heads in enumerate((4, 2, 2, 4)))

    # The loss is the sum over samples of `probe * output`, so a prompt counts once for each.
    cotangent = np.zeros_like(probe)
    for at in samples:
        cotangent[at] += probe[at]

    @jax.jit
    def with_gradients(q, k, v, mask, cotangent):
        output, pull_back = jax.vjp(lambda *qkv: KERNELS[kernel](*qkv, mask, options), q, k, v)
        return output, pull_back(cotangent)

    # The stricter interpreter cannot run a mapped splash call, which the window takes.
    with pltpu.force_tpu_interpret_mode(True) if options.window else contextlib.nullcontext():
        output, gradients = jax.device_get(with_gradients(q, k, v, mask, cotangent))

    expected_gradients = [np.zeros(x.shape) for x in (q, k, v)]
    for at in samples:
        expected, *sample_gradients = causal(q[at], k[at], v[at], probe[at], options)
        np.testing.assert_allclose(output[at], expected, atol=1e-4)
        for total, gradient in zip(expected_gradients, sample_gradients, strict=True):
            total[at] += gradient
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(gradient, expected, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "dim", "names"),
    [
        ("cpu", None, "float32", 128, ("tiles", "blocks")),
        ("tpu", None, "bfloat16", 128, ("splash", "Pallas")),
        ("tpu", None, "bfloat16", 64, ("splash", "Pallas")),
        ("tpu", None, "bfloat16", 96, ("splash", "XLA")),
        ("gpu", "8.0", "bfloat16", 128, ("cuDNN", "XLA")),
        ("gpu", "9.0", "bfloat16", 256, ("cuDNN", "Mosaic GPU")),
        ("gpu", "9.0", "bfloat16", 96, ("cuDNN", "XLA")),
        ("gpu", "10.0", "bfloat16", 128, ("cuDNN", "XLA")),
        ("gpu", "8.0", "bfloat16", 256, ("XLA", "XLA")),
        ("gpu", "9.0", "float32", 128, ("XLA", "XLA")),
        ("gpu", "7.5", "bfloat16", 128, ("XLA", "XLA")),
        ("gpu", "gfx942", "bfloat16", 128, ("XLA", "XLA")),
    ],
)
def test_kernels_follow_the_device_and_their_limits(platform, capability, dtype, dim, names):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    heads = Heads(query_group=1, dim=dim)
    kernels = choose_kernels(device, KernelShapes(dtype, (heads,)))
    assert (kernels.packed_name, kernels.paged.name) == names
    capped = KernelShapes(dtype, (heads._replace(soft_cap=50.0),))
    assert choose_kernels(device, capped).packed_name != "cuDNN"


@pytest.mark.parametrize(
    ("dim", "calls"), [(256, {"fmhaSoftmax", "fmhaSoftmaxBackward"}), (512, set())]
)
def test_each_layer_that_cudnn_can_run_lowers_to_it_forward_and_backward(monkeypatch, dim, calls):
    """No GPU is needed to lower, once JAX is told which cuDNN and which GPU to assume."""
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(f"{cudnn}.check_compute_capability", lambda needed: float(needed) <= 9)
    device = SimpleNamespace(platform="gpu", compute_capability="9.0")
    gemma4 = (Heads(query_group=2, dim=256), Heads(query_group=8, dim=512))
    kernels = choose_kernels(device, KernelShapes("bfloat16", gemma4))
    assert str(kernels) == "cuDNN (XLA for heads of 512) for training, Mosaic GPU for sampling"
    attend = kernels.packed_attention
    per_device = jax.shard_map(
        lambda *inputs: attend(*inputs, AttentionOptions(100)),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("batch",)),
        in_specs=jax.P("batch"),
        out_specs=jax.P("batch"),
        check_vma=False,
    )
    q, k = (jnp.zeros((2, 256, heads, dim), jnp.bfloat16) for heads in (4, 2))
    gradient = jax.jit(jax.grad(lambda *x: per_device(*x).astype(jnp.float32).sum(), (0, 1, 2)))
    traced = gradient.trace(q, k, k, packed([[], []], 256)[0])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"__cudnn\$(\w+)", text)) == calls
