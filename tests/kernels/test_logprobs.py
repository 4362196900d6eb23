import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.bitmaps import to_bitmaps
from jaxrl.kernels.logprobs import Distribution, target_logprobs
from jaxrl.kernels.matmul import project


def both_paths(distribution, hidden, head, token):
    """As the sampler gets it, and as the policy and the reference do."""
    trained, _ = target_logprobs(
        distribution,
        hidden[None, None],
        head[None],
        jnp.array([[token]]),
        jnp.array([[True]]),
        chunk_tokens=4,
        with_entropy=False,
    )
    logits = distribution.scale(project(hidden, head, jnp.float32), distribution.temperature)
    return [float(jax.nn.log_softmax(logits)[token]), float(trained[0, 0])]


def test_the_temperature_is_in_every_logprob():
    result = both_paths(Distribution(2, 0.5), jnp.ones(1), jnp.array([[0], [math.log(3)]]), 1)
    assert result == pytest.approx([math.log(0.9)] * 2, abs=1e-6)


def test_logits_are_float32_when_the_model_is_not():
    head = jnp.array([[20, 0], [20, 0.046875]], jnp.bfloat16)
    result = both_paths(Distribution(2, 1.0), jnp.ones(2, jnp.bfloat16), head, 1)
    assert result == pytest.approx([-0.67] * 2, abs=1e-4)


def test_rows_of_the_head_beyond_the_tokenizer_get_no_probability():
    result = both_paths(Distribution(2, 1.0), jnp.ones(1), jnp.array([[0.0], [0.0], [9.0]]), 1)
    assert result == pytest.approx([math.log(0.5)] * 2)


@pytest.mark.parametrize("chunk", [2, 3, 4, 64])
def test_chunks_give_the_dense_values_and_gradients(chunk):
    random = np.random.default_rng(0)
    hidden, head = (random.normal(size=s).astype(np.float32) for s in ((2, 10, 6), (11, 6)))
    targets = random.integers(11, size=(2, 10))
    wanted = np.arange(10) < np.array([[4], [7]])
    probe = random.normal(size=(2, 2, 10))

    def chunked(hidden, head):
        options = {"chunk_tokens": chunk, "with_entropy": True}
        heads = jnp.stack([head] * 2)
        both = target_logprobs(Distribution(11, 0.7), hidden, heads, targets, wanted, **options)
        return (jnp.stack(both) * probe).sum()

    def dense(hidden, head):
        logprobs = jax.nn.log_softmax(hidden @ head.T / 0.7)
        picked = jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0]
        return (jnp.stack([picked, -(jnp.exp(logprobs) * logprobs).sum(-1)]) * wanted * probe).sum()

    results = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, head) for f in (chunked, dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *results)


@pytest.mark.parametrize(
    ("block_ids", "cap", "temperature", "has_masks"),
    [(8, None, 1.0, False), (7, 3.0, 0.7, True), (20, None, 0.02, True), (39, None, 1.0, False)],
)
def test_blocks_of_ids_give_the_dense_values_and_gradients(block_ids, cap, temperature, has_masks):
    rows = 40
    vocabulary = 29
    random = np.random.default_rng(1)
    hidden, head = (random.normal(size=s).astype(np.float32) for s in ((32, 6), (rows, 6)))
    targets = np.arange(32) % vocabulary
    probe = random.normal(size=(2, 32))
    is_kept = np.broadcast_to(np.arange(rows) < vocabulary, (32, rows))
    if has_masks:  # So few are kept that whole blocks are masked, the first among them.
        is_kept = is_kept & (random.random((32, rows)) < 0.1) | np.eye(rows, dtype=bool)[targets]

    def in_blocks(hidden, head):
        both = target_logprobs(
            Distribution(vocabulary, temperature, cap),
            hidden[None],
            head[None],
            targets[None],
            np.ones((1, 32), bool),
            chunk_tokens=16,
            with_entropy=True,
            block_ids=block_ids,
            masks=to_bitmaps(is_kept)[None] if has_masks else None,
        )
        return jnp.concatenate(both)

    def dense(hidden, head):
        logits = hidden @ head.T
        logits = cap * jnp.tanh(logits / cap) if cap else logits
        logprobs = jax.nn.log_softmax(jnp.where(is_kept, logits / temperature, -1e9))
        return jnp.stack(
            [logprobs[np.arange(32), targets], -(jnp.exp(logprobs) * logprobs).sum(-1)]
        )

    def with_gradients(function):
        values, pull_back = jax.vjp(function, hidden, head)
        return values, pull_back(jnp.asarray(probe))

    results = jax.jit(lambda: [with_gradients(function) for function in (in_blocks, dense)])()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), *results)


@pytest.mark.parametrize(("block_ids", "positions"), [(None, 512), (512, 64)])
def test_the_backward_pass_never_holds_the_logits_of_so_many_positions(block_ids, positions):
    vocabulary = 151_936

    def loss(hidden, head, targets):
        options = {"chunk_tokens": 64, "with_entropy": True, "block_ids": block_ids}
        policy = Distribution(vocabulary, 1.0)
        return sum(target_logprobs(policy, hidden, head, targets, targets > 0, **options)).sum()

    inputs = jnp.zeros((2, 512, 8)), jnp.zeros((2, vocabulary, 8)), jnp.zeros((2, 512), int)
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * positions * vocabulary * 4


def test_a_frozen_head_gets_no_gradient():
    def loss(hidden, head, targets):
        options = {"chunk_tokens": 16, "with_entropy": False, "block_ids": 64}
        policy = Distribution(4096, 1.0)
        return target_logprobs(policy, hidden, head, targets, targets > 0, **options)[0].sum()

    random = np.random.default_rng(2)
    hidden, head = (random.normal(size=(1, rows, 64)).astype(np.float32) for rows in (32, 4096))
    inputs = (hidden, head, np.arange(1, 33)[None])
    frozen = jax.jit(jax.grad(loss)).lower(*inputs).compile()
    assert frozen.memory_analysis().temp_size_in_bytes < head.nbytes / 2
    np.testing.assert_allclose(frozen(*inputs), jax.grad(loss, (0, 1))(*inputs)[0], atol=1e-5)
