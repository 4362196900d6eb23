import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jaxrl.errors import InputError
from jaxrl.kernels.attention import AttentionOptions, TreeMask
from jaxrl.kernels.backends import choose_kernels
from jaxrl.kernels.gpu.attention import Layout, hopper_packed_attention
from jaxrl.kernels.gpu.by_sequence import cudnn_attention
from jaxrl.kernels.shapes import Heads, KernelShapes
from jaxrl.kernels.tpu.attention import tpu_packed_attention
from jaxrl.kernels.tpu.sweep import Tiling
from jaxrl.kernels.xla.attention import packed_attention
from jaxrl.kernels.xla.tiled import cpu_tiled_attention, tiled_attention

KERNELS = {
    "xla": packed_attention,
    "tiles": cpu_tiled_attention,
    "padded tiles": functools.partial(tiled_attention, tile=96),
    "by sequence": functools.partial(cudnn_attention, implementation="xla"),
}
PLAIN = AttentionOptions()
WINDOW_AND_CAP = AttentionOptions(window=70, soft_cap=1.5)


def leaves(*lengths):
    return [(length, []) for length in lengths]


def forests(width):
    """Rows of trees. A tree is its root's length and its children. The second row is full."""
    episode = (20, [(70, []), (30, [(3, []), (65, leaves(9, 2))])])
    return [
        [(5, leaves(3, 270)), (4, []), (7, leaves(1, 2)), episode],
        [(128, []), (140, leaves(width - 388, 60, 60))],
        [(1, leaves(*[1] * 5))],
        [],
    ]


def packed(rows, width):
    """The mask of rows of trees, and the row and the indices of each path to a leaf."""
    mask = TreeMask(*np.zeros((2, len(rows), width), np.int32))
    paths = []

    def place(row, trees, end, above):
        for length, children in trees:
            own = range(end, end + length)
            end = place(row, children, own.stop, [*above, *own])
            mask.positions[row, own] = range(len(above), len(above) + length)
            mask.subtree_end[row, own] = end
            if not children:
                paths.append((row, np.array([*above, *own])))
        return end

    for row, trees in enumerate(rows):
        place(row, trees, 0, [])
    return mask, paths


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def causal(q, k, v, d_output, options):
    """One sample's output and the gradients of q, k and v, by dense formulas in NumPy."""
    tokens, _, dim = q.shape
    q, k, v, d_output = (x.swapaxes(0, 1).astype(np.float64) for x in (q, k, v, d_output))
    group = len(q) // len(k)
    k = k.repeat(group, axis=0)
    v = v.repeat(group, axis=0)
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
    dk = (d_scores.mT @ q).reshape(-1, group, tokens, dim).sum(1)
    dv = (weights.mT @ d_output).reshape(-1, group, tokens, dim).sum(1)
    return [x.swapaxes(0, 1) for x in (weights @ v, d_scores @ k, dk, dv)]


def assert_equals_one_causal_row_per_path(
    kernel, rows, width, heads, dim, options, dtype="float32", tolerance=1e-4
):
    """`heads` are those of the queries and of the keys."""
    mask, paths = packed(rows, width)
    q, k, v, probe = (
        normal(seed, len(rows), width, count, dim).astype(jnp.dtype(dtype)).astype(np.float32)
        for seed, count in enumerate((*heads, *heads[::-1]))
    )

    # The loss is the sum over paths of `probe * output`, so a prefix counts once for each.
    cotangent = np.zeros_like(probe)
    for at in paths:
        cotangent[at] += probe[at]

    @jax.jit
    def with_gradients(mask, *arrays):
        *inputs, cotangent = (x.astype(dtype) for x in arrays)
        output, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, mask, options), *inputs)
        return [x.astype(jnp.float32) for x in (output, *pull_back(cotangent))]

    output, *gradients = jax.device_get(with_gradients(mask, q, k, v, cotangent))

    assert np.isfinite(output).all()
    close = {"atol": tolerance, "rtol": 0 if dtype == "float32" else tolerance, "equal_nan": False}
    expected_gradients = [np.zeros(x.shape) for x in (q, k, v)]
    for at in paths:
        expected, *path_gradients = causal(q[at], k[at], v[at], probe[at], options)
        np.testing.assert_allclose(output[at], expected, **close)
        for total, gradient in zip(expected_gradients, path_gradients, strict=True):
            total[at] += gradient
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(gradient, expected, **close)


@pytest.mark.parametrize(
    ("kernel", "width", "options"),
    [
        ("xla", 500, PLAIN),
        ("xla", 1280, WINDOW_AND_CAP),
        ("tiles", 512, PLAIN),
        ("padded tiles", 500, WINDOW_AND_CAP),
        ("by sequence", 500, PLAIN),
        ("by sequence", 500, AttentionOptions(window=70)),
    ],
)
def test_outputs_and_gradients_equal_one_causal_row_per_path(kernel, width, options):
    assert_equals_one_causal_row_per_path(
        KERNELS[kernel], forests(width), width, (4, 2), 8, options
    )


@pytest.mark.parametrize(
    ("tiling", "heads", "dim", "options"),
    [
        (Tiling(tokens=128, heads=2), (8, 2), 8, PLAIN),
        (None, (4, 2), 8, WINDOW_AND_CAP),
        pytest.param(
            Tiling(tokens=128, heads=1), (4, 2), 128, WINDOW_AND_CAP, marks=pytest.mark.slow
        ),
        pytest.param(None, (7, 1), 64, PLAIN, marks=pytest.mark.slow),
    ],
)
def test_the_tpu_kernel_in_interpret_mode(tiling, heads, dim, options):
    kernel = functools.partial(tpu_packed_attention, tiling=tiling)
    # The stricter interpreter, which finds reads of unwritten memory, is far slower.
    with pltpu.force_tpu_interpret_mode(True if dim == 8 else pltpu.InterpretParams()):
        assert_equals_one_causal_row_per_path(kernel, forests(500), 500, heads, dim, options)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="its interpreter needs jax 0.12")
@pytest.mark.parametrize(
    ("is_long", "heads", "dim", "options"),
    [
        (False, (2, 1), 64, WINDOW_AND_CAP),
        (True, (1, 1), 64, PLAIN),
        pytest.param(False, (4, 2), 128, PLAIN, marks=pytest.mark.slow),
        pytest.param(True, (3, 1), 128, WINDOW_AND_CAP, marks=pytest.mark.slow),
        pytest.param(True, (2, 1), 256, PLAIN, marks=pytest.mark.slow),
    ],
)
def test_the_hopper_kernel_in_interpret_mode(is_long, heads, dim, options):
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    kernel = functools.partial(
        hopper_packed_attention, is_long=is_long, interpret=InterpretGPUParams()
    )
    rows = forests(500)[:2]
    assert_equals_one_causal_row_per_path(kernel, rows, 500, heads, dim, options, "bfloat16", 0.04)


@pytest.mark.parametrize(("is_long", "window"), [(False, None), (False, 70), (True, None)])
def test_hoppers_tiles_hold_each_pair_that_a_path_has(is_long, window):
    """The last row would need more gaps than it has room for."""
    rows = [*forests(500), [(2, leaves(*[65] * 7))]]
    mask, paths = packed(rows, 500)
    layout = Layout.of(500, 128, is_long)
    alignment, comparisons = jax.jit(layout.arrange, static_argnums=(1, 2))(mask, window, 3)
    place = np.asarray(alignment.place)
    expected = np.zeros((len(rows), layout.width, layout.width), bool)
    for row, path in paths:
        in_window = np.tri(len(path)) > np.tri(len(path), k=-(window or 500))
        expected[row][np.ix_(place[row, path], place[row, path])] = in_window
    expected = expected.repeat(3, axis=1)

    queries, keys = jax.device_get(comparisons)
    np.testing.assert_array_equal((queries[..., None] < keys[:, :, None]).all(1), expected)
    for tiling in (layout.forward, layout.keys):
        pairs = expected if tiling.owns_queries else expected.mT
        pairs = pairs.reshape(
            len(rows), -1, tiling.rows, pairs.shape[2] // tiling.columns, tiling.columns
        )
        tiles = jax.device_get(jax.jit(tiling.tiles)(comparisons))
        np.testing.assert_array_equal(tiles.needs_mask, ~pairs.all((2, 4)))
        assert (tiles.visible >= pairs.any((2, 4))).all()
        assert window or (tiles.visible == pairs.any((2, 4))).all()


def trace_gradient(kernel, tokens, dim, options):
    def loss(q, k, v, mask):
        return kernel(q, k, v, mask, options).astype(jnp.float32).sum()

    q, k = (jax.ShapeDtypeStruct((1, tokens, heads, dim), jnp.bfloat16) for heads in (4, 1))
    index = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    return jax.jit(jax.grad(loss, (0, 1, 2))).trace(q, k, k, TreeMask(index, index))


def test_the_tpu_kernel_lowers_for_a_row_of_256k_tokens_with_one_forward_pass():
    traced = trace_gradient(tpu_packed_attention, 2**18, 128, AttentionOptions(4096, 50.0))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert re.findall(r'kernel_name = "packed_attention_(\w+)', text) == ["forward", "dq", "dkv"]


def test_the_tpu_kernel_names_the_setting_if_its_list_of_tiles_would_not_fit():
    with pytest.raises(
        InputError, match=r"1 x 524288 tokens\. Lower optimizer\.micro_batch_tokens"
    ):
        trace_gradient(tpu_packed_attention, 2**19, 128, PLAIN)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "dim", "names"),
    [
        ("cpu", None, "float32", 128, ("tiles", "blocks")),
        ("tpu", None, "bfloat16", 128, ("Pallas", "Pallas")),
        ("tpu", None, "bfloat16", 64, ("Pallas", "Pallas")),
        ("tpu", None, "bfloat16", 96, ("Pallas", "XLA")),
        ("gpu", "8.0", "bfloat16", 128, ("cuDNN", "XLA")),
        ("gpu", "9.0", "bfloat16", 256, ("Mosaic GPU", "Mosaic GPU")),
        ("gpu", "9.0", "bfloat16", 96, ("cuDNN", "XLA")),
        ("gpu", "10.0", "bfloat16", 128, ("cuDNN", "XLA")),
        ("gpu", "8.0", "bfloat16", 256, ("tiles", "XLA")),
        ("gpu", "9.0", "float32", 128, ("tiles", "XLA")),
        ("gpu", "7.5", "bfloat16", 128, ("tiles", "XLA")),
        ("gpu", "gfx942", "bfloat16", 128, ("tiles", "XLA")),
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
    ("dim", "window", "calls"),
    [
        (128, None, {"fmhaSoftmax", "fmhaSoftmaxBackward"}),
        (128, 100, {"fmhaSoftmax", "fmhaSoftmaxBackward"}),
        (512, None, set()),
    ],
)
def test_each_layer_that_cudnn_can_run_lowers_to_it_forward_and_backward(
    monkeypatch, dim, window, calls
):
    """No GPU is needed to lower, once JAX is told which cuDNN and which GPU to assume."""
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(f"{cudnn}.check_compute_capability", lambda needed: float(needed) <= 8)
    device = SimpleNamespace(platform="gpu", compute_capability="8.0")
    heads = (Heads(query_group=2, dim=128), Heads(query_group=8, dim=512))
    kernels = choose_kernels(device, KernelShapes("bfloat16", heads))
    assert str(kernels) == "cuDNN (tiles for heads of 512) for training, XLA for sampling"
    attend = kernels.packed_attention
    per_device = jax.shard_map(
        lambda *inputs: attend(*inputs, AttentionOptions(window)),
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


def test_a_cpu_skips_tiles_in_a_row_of_any_width():
    assert_equals_one_causal_row_per_path(cpu_tiled_attention, forests(515), 515, (2, 1), 8, PLAIN)
    mask, _ = packed([leaves(5)], 515)
    x = normal(0, 1, 515, 1, 8)
    assert "515,515" not in str(
        jax.make_jaxpr(lambda x: cpu_tiled_attention(x, x, x, mask, PLAIN))(x)
    )
