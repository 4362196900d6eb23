import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.logprobs import Distribution, target_logprobs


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
    return [float(distribution.logprobs(hidden, head)[token]), float(trained[0, 0])]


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


def test_the_backward_pass_never_holds_all_logits():
    vocabulary = 151_936

    def loss(hidden, head, targets):
        options = {"chunk_tokens": 64, "with_entropy": True}
        policy = Distribution(vocabulary, 1.0)
        return sum(target_logprobs(policy, hidden, head, targets, targets > 0, **options)).sum()

    inputs = jnp.zeros((2, 512, 8)), jnp.zeros((2, vocabulary, 8)), jnp.zeros((2, 512), int)
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 512 * vocabulary * 4
