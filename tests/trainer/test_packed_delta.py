"""The delta net on packed rows, against its recurrence on one sequence at a time."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl.kernels.delta import DeltaInputs
from jaxrl.kernels.xla.packed_delta import Chunking, packed_delta
from jaxrl.models.spec import DeltaNetSpec
from tests import forests
from tests.models import tiny

SPEC = DeltaNetSpec(key_heads=2, value_heads=4, key_dim=4, value_dim=3, conv_width=4)
TOKENS = 45
((BATCH, _),) = forests.packed(forests.random_sequences(np.random.default_rng(0), 200, 36), TOKENS)
ROWS = len(BATCH.tokens)


def random_inputs(random):
    heads = (ROWS, TOKENS, SPEC.key_heads)
    inputs = DeltaInputs(
        mixed=random.normal(size=(*heads, SPEC.channels)),
        conv=random.normal(size=(SPEC.conv_width, SPEC.key_heads, SPEC.channels)),
        # Most tokens keep the state, and a few erase it, as in trained models.
        log_decay=-np.exp(random.normal(-3, 2.5, size=(*heads, SPEC.value_group))),
        strength=random.random((*heads, SPEC.value_group)),
    )
    return jax.tree.map(np.float32, inputs)


def by_definition(inputs, indices):
    """The outputs of each sequence. `indices` is padded, as later tokens change nothing."""
    operations = tiny.PlainOperations(SimpleNamespace(delta_net=SPEC))

    def one(index):
        own = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[index], inputs._replace(conv=None))
        return operations.recur(own._replace(conv=inputs.conv), None)[0]

    return jax.vmap(one)(indices)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, inputs, indices, cotangent):
    outputs, pull_back = jax.vjp(lambda inputs: function(inputs, indices), inputs)
    return outputs, pull_back(cotangent)[0]


@pytest.mark.parametrize(("chunk_tokens", "block_chunks"), [(8, 1), (4, 3 * ROWS)])
def test_each_branch_goes_on_from_its_fork(chunk_tokens, block_chunks):
    random = np.random.default_rng(0)
    sequences = [row * TOKENS + path for row, path in forests.leaf_paths(BATCH)]
    slots = int(BATCH.ancestry.level.max()) + 1
    assert slots >= 3
    inputs = random_inputs(random)
    indices = np.array([np.pad(own, (0, TOKENS - len(own))) for own in sequences])
    is_token = np.array([np.arange(TOKENS) < len(own) for own in sequences])
    cotangent = random.normal(
        size=(*indices.shape, SPEC.key_heads, SPEC.value_group, SPEC.value_dim)
    )
    cotangent[~is_token] = 0

    def packed(inputs, indices):
        chunking = Chunking(chunk_tokens=chunk_tokens, block_chunks=block_chunks)
        outputs = packed_delta(
            inputs, BATCH.mask, BATCH.ancestry, key_dim=SPEC.key_dim, slots=slots, chunking=chunking
        )
        return outputs.reshape(-1, *outputs.shape[2:])[indices]

    found, gradients = with_gradients(packed, inputs, indices, cotangent)
    expected, expected_gradients = with_gradients(by_definition, inputs, indices, cotangent)
    np.testing.assert_allclose(found[is_token], expected[is_token], atol=1e-5)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(gradient, expected, atol=1e-5 * np.abs(expected).max())
