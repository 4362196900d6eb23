import jax
import numpy as np
import pytest

from jaxrl.kernels.logprobs import Distribution
from jaxrl.sampler.sampling import RowParams, Truncation, choose_tokens

DRAWS = 20_000


def choose(probabilities, truncation, temperature=1.0, top_p=1.0, top_k=0):
    logits = np.tile(np.log(probabilities).astype(np.float32) + 30, (DRAWS, 1))
    index, position = np.divmod(np.arange(DRAWS), 100)
    settings = (np.full(DRAWS, value) for value in (temperature, top_p, top_k))
    params = RowParams(np.ones((DRAWS, 2), np.uint32), index, position, *settings)
    distribution = Distribution(len(probabilities), 1.0)
    return jax.jit(choose_tokens, static_argnums=(2, 3))(logits, params, distribution, truncation)


@pytest.mark.parametrize(
    ("settings", "probabilities", "expected"),
    [
        ({}, np.arange(1, 38) / 703, np.arange(1, 38) / 703),
        ({"temperature": 0.5}, [0.25, 0.75], [0.1, 0.9]),
        ({"top_p": 0.75}, [0.5, 0.3, 0.2], [0.625, 0.375, 0]),
        ({"top_p": 1e-6}, [0.3, 0.5, 0.2], [0, 1, 0]),
        ({"top_p": 1e-50}, [0.3, 0.5, 0.2], [0, 1, 0]),
        ({"top_k": 2}, [0.2, 0.3, 0.5], [0, 0.375, 0.625]),
        ({"top_k": 9}, [0.2, 0.3, 0.5], [0.2, 0.3, 0.5]),
        ({"top_k": 2, "top_p": 0.6}, [0.2, 0.3, 0.5], [0, 0, 1]),
        ({"temperature": 0.0}, [0.3, 0.4, 0.3], [0, 1, 0]),
        ({"temperature": 0.0}, [0.2, 0.2, 0.2, 0.1, 0.3], [0, 0, 0, 0, 1]),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, probabilities, expected):
    truncation = Truncation(top_p="top_p" in settings, max_top_k=settings.get("top_k", 0))
    tokens, _ = choose(probabilities, truncation, **settings)
    shares = np.bincount(tokens, minlength=len(expected)) / DRAWS
    expected = np.array(expected)
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_a_row_without_truncation_is_not_truncated_by_a_program_that_could():
    probabilities = np.arange(1, 38) / 703
    plain, _ = choose(probabilities, Truncation())
    tokens, fields = choose(probabilities, Truncation(top_p=True, max_top_k=2))
    np.testing.assert_array_equal(tokens, plain)
    np.testing.assert_allclose(fields["sampled_logprobs"], np.log(probabilities[tokens]), atol=1e-5)
    entropy = -(probabilities * np.log(probabilities)).sum()
    np.testing.assert_allclose(fields["entropies"], entropy, atol=1e-5)
