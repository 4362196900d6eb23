"""A loss is traced on every call: its numbers are fresh, and only a new computation compiles.

This file needs only pytest and jaxrl, so that it also runs against the newest JAX.
"""

import logging
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.trainer.loss import LossInputs, Outputs, trace_loss
from jaxrl.trainer.sequence import FieldType

RANDOM = np.random.default_rng(0)
SHAPE = (2, 6)
SEGMENT = np.array([[1, 2, 2, 3, 3, 0], [1, 1, 2, 2, 0, 0]], np.int32)
MASK = SEGMENT > 1
LOGPROBS = -RANDOM.uniform(0.1, 3, SHAPE).astype(np.float32)
ENTROPY = RANDOM.uniform(0.1, 2, SHAPE).astype(np.float32)
FIELDS = {
    "advantage": RANDOM.normal(size=SHAPE).astype(np.float32),
    "kind": RANDOM.integers(3, size=SHAPE).astype(np.int32),
    "is_good": RANDOM.integers(2, size=SHAPE).astype(bool),
    "features": RANDOM.normal(size=(*SHAPE, 3)).astype(np.float32),
}
TYPES = {name: FieldType(x.dtype, x.shape[2:]) for name, x in FIELDS.items()}


class Program:
    """Takes a loss as the trainer's program does, without the model, and counts compilations."""

    def __init__(self):
        self.compilations = 0

        @jax.jit
        def differentiate(traced, inputs):
            self.compilations += 1

            def total(logprobs, entropy):
                return traced(inputs._replace(logprobs=logprobs, entropy=entropy))["loss"]

            return jax.value_and_grad(total, (0, 1))(inputs.logprobs, inputs.entropy)

        self._differentiate = differentiate

    def assert_computes(self, loss_fn):
        """The loss and its gradient are those of calling `loss_fn` directly."""
        traced = trace_loss(loss_fn, SHAPE, TYPES)
        inputs = LossInputs(
            logprobs=LOGPROBS,
            entropy=ENTROPY * traced.uses_entropy,
            segment=SEGMENT,
            loss_mask=MASK,
            fields={name: FIELDS[name] for name, _ in traced.used_types},
        )

        def directly(logprobs, entropy, fields):
            outputs = Outputs(logprobs=logprobs, entropy=entropy, segment=SEGMENT, loss_mask=MASK)
            return jnp.where(MASK, loss_fn(outputs, fields), 0).sum(dtype=jnp.float32)

        found = self._differentiate(traced, inputs)
        expected = jax.jit(jax.value_and_grad(directly, (0, 1)))(LOGPROBS, ENTROPY, FIELDS)
        for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def with_numpy_array(number):
    table = number * np.array([1.0, 2.0, 3.0])
    return lambda out, f: out.logprobs * (f["features"] @ table)


def with_jax_array(number):
    table = number * jnp.array([1.0, 2.0, 3.0])
    return lambda out, f: out.logprobs * table[f["kind"]]


def with_jax_scalar(number):
    scale = jnp.float32(number)
    return lambda out, f: scale * out.logprobs


def with_random_key(number):
    key = jax.random.key(int(10 * number))
    return lambda out, f: out.logprobs * jax.random.uniform(key, SHAPE)


@jax.jit
def scaled_square(x, scale):
    return scale * x**2


NUMBERS_ARE_INPUTS = {
    "float": lambda c: lambda out, f: -f["advantage"] * out.logprobs - c * out.entropy,
    "int": lambda c: lambda out, f: int(10 * c) * out.logprobs,
    "numpy scalar": lambda c: lambda out, f: out.logprobs / np.float64(c),
    "jax scalar": with_jax_scalar,
    "numpy array": with_numpy_array,
    "jax array": with_jax_array,
    "random key": with_random_key,
    "where": lambda c: lambda out, f: jnp.where(f["is_good"], c, -2 * c) * out.logprobs,
    "comparison": lambda c: lambda out, f: jnp.where(out.entropy > c, out.logprobs, 0),
    "clip": lambda c: lambda out, f: jnp.clip(jnp.exp(out.logprobs), c / 2, c),
    "sequence mean": lambda c: lambda out, f: jax.nn.softplus(c * out.sequence_mean(out.logprobs)),
    "argument of a jitted function": lambda c: lambda out, f: scaled_square(out.logprobs, c),
}


@pytest.mark.parametrize("name", NUMBERS_ARE_INPUTS)
def test_a_new_number_gives_the_new_result_without_compiling(name):
    program = Program()
    for number in (0.3, 1.0, 0.7):
        program.assert_computes(NUMBERS_ARE_INPUTS[name](number))
    assert program.compilations == 1


def inside_jit(number):
    return lambda out, f: jax.jit(lambda x: number * x**2)(out.logprobs)


def whole_loss_jitted(number):
    return jax.jit(lambda out, f: number * out.logprobs * f["advantage"])


def array_inside_jit(number):
    table = jnp.ones(5000).at[2500].set(number)  # too long for JAX to print it whole
    return lambda out, f: jax.jit(lambda x, kind: x * table[2500 + kind])(out.logprobs, f["kind"])


def numpy_array_inside_jit(number):
    table = np.ones(5000, np.float32)
    table[2500] = number
    return jax.jit(lambda out, f: out.logprobs * jnp.take(table, 2500 + f["kind"]))


def inside_cond(number):
    def loss(out, f):
        return jax.lax.cond(f["is_good"].any(), lambda x: number * x, jnp.sin, out.logprobs)

    return loss


def inside_custom_jvp(number):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], number * tangents[0]))
    return lambda out, f: identity(out.logprobs)


def inside_custom_vjp(number):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (number * cotangent,))
    return lambda out, f: identity(out.logprobs)


def array_inside_custom_vjp(number):
    scales = np.full((*SHAPE, 100), number, np.float32)
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, back: ((back[..., None] * scales).mean(-1),))
    return lambda out, f: identity(out.logprobs)


def keys_inside_jit(number):
    keys = jax.random.split(jax.random.key(int(10 * number)), 100)
    draw = jax.vmap(jax.random.uniform)
    return jax.jit(lambda out, f: out.logprobs * draw(keys)[f["kind"]])


def as_exponent(number):
    return lambda out, f: out.logprobs ** int(10 * number)


@pytest.mark.parametrize(
    "make",
    [
        inside_jit,
        whole_loss_jitted,
        array_inside_jit,
        numpy_array_inside_jit,
        inside_cond,
        inside_custom_jvp,
        inside_custom_vjp,
        array_inside_custom_vjp,
        keys_inside_jit,
        as_exponent,
    ],
)
def test_a_number_deep_in_a_loss_is_never_stale_and_the_same_one_compiles_once(make):
    program = Program()
    for number in (0.2, 0.3, 0.2):
        program.assert_computes(make(number))
    assert program.compilations <= 2


def test_one_function_sees_the_present_value_of_what_it_reads():
    schedule = {"weight": 0.5}

    def loss(out, f):
        return schedule["weight"] * out.entropy

    program = Program()
    program.assert_computes(loss)
    schedule["weight"] = 0.25
    program.assert_computes(loss)
    assert program.compilations == 1


def test_each_different_loss_compiles():
    losses = [
        lambda out, f: out.logprobs,
        lambda out, f: out.entropy,
        lambda out, f: jax.lax.stop_gradient(out.logprobs),
        lambda out, f: f["advantage"],
        lambda out, f: f["kind"],
        lambda out, f: f["is_good"],
        lambda out, f: out.logprobs - out.entropy,
        lambda out, f: out.entropy - out.logprobs,
        lambda out, f: out.logprobs * f["features"][..., 0],
        lambda out, f: out.logprobs * f["features"][..., 1],
    ]
    program = Program()
    for count, loss in enumerate(losses, start=1):
        program.assert_computes(loss)
        assert program.compilations == count


def test_only_what_a_loss_reads_is_computed_and_sent():
    traced = trace_loss(lambda out, f: out.logprobs * f.get("kind") * f.get("x", 1), SHAPE, TYPES)
    assert [name for name, _ in traced.used_types] == ["kind"]
    assert not traced.uses_entropy
    assert trace_loss(lambda out, f: (out.logprobs, {"h": out.entropy}), SHAPE, TYPES).uses_entropy


@pytest.fixture(scope="module")
def model():
    with mock.patch("jax.devices", return_value=jax.devices()[:1]):
        return jaxrl.load_model("example:reverse", random_weights=True)


def test_the_trainer_compiles_its_model_again_only_for_a_different_loss(model, caplog):
    trainer = jaxrl.Trainer(model)
    sequences = [jaxrl.TrainSequence([1, 4], [5, 6, 2], {"kind": [0, 1, 2]})]
    (logprobs,) = trainer.forward(sequences)

    def loss_and_norm(loss_fn):
        loss = trainer.forward_backward(sequences, loss_fn)["loss"]
        return np.array([loss, trainer.optim_step(learning_rate=0.0)["grad_norm"]])

    def scaled(scale, table):
        return lambda out, f: scale * out.logprobs * jnp.asarray(table)[f["kind"]]

    with caplog.at_level(logging.DEBUG, logger="jax._src"):
        first = loss_and_norm(scaled(1.0, np.array([1.0, 2.0, 3.0])))
        assert first[0] == pytest.approx(logprobs @ [1, 2, 3], rel=1e-5)
        assert loss_and_norm(scaled(2.5, np.array([1.0, 2.0, 3.0]))) == pytest.approx(2.5 * first)
        assert loss_and_norm(scaled(1.0, np.array([2.0, 4.0, 6.0]))) == pytest.approx(2 * first)
        assert caplog.text.count("compilation of jit(_accumulate)") == 1
        squares, _ = loss_and_norm(lambda out, f: out.logprobs**2)
        assert squares == pytest.approx(logprobs @ logprobs, rel=1e-5)
        assert caplog.text.count("compilation of jit(_accumulate)") == 2


def test_fields_keep_their_types_and_what_has_no_loss_may_be_nan(model):
    """Padding has 0 in every field, so a division by one gives NaN there."""
    trainer = jaxrl.Trainer(model, micro_batch_tokens_per_shard=8)
    table = np.array([[1.0, 2.0], [3.0, 5.0], [7.0, 11.0]])

    def make_sequences(junk):
        first = {"count": [2, 4, 8], "is_good": [True, False, True], "pair": table}
        second = {"count": 2, "is_good": True, "pair": [[junk, junk], [0.0, 1.0]]}
        return [
            jaxrl.TrainSequence([1, 4, 4, 4], [5, 6, 2], first),
            jaxrl.TrainSequence([1, 7, 7], [8, 2], second, loss_mask=[False, True]),
        ]

    def loss(out, f):
        assert (f["count"].dtype, f["is_good"].dtype) == (np.int32, bool)
        weighted = jnp.where(f["is_good"], 1, -1) * f["pair"][..., 1] * out.logprobs / f["count"]
        return weighted, {"good": f["is_good"], "logprob_max": out.logprobs, "n_max": f["count"]}

    results = []
    for junk in (0.0, np.nan):
        metrics = trainer.forward_backward(make_sequences(junk), loss, return_logprobs=True)
        first, second = metrics.pop("logprobs")
        assert second[0] == 0
        expected = {
            "loss": first @ [2 / 2, -5 / 4, 11 / 8] + second[1] / 2,
            "good": 3,
            "logprob_max": max(*first, second[1]),
            "n_max": 8,
        }
        assert metrics == pytest.approx(expected, rel=1e-5)
        results.append(trainer.optim_step(learning_rate=0.0))
    assert results[0] == results[1]
    assert results[0]["skipped"] == 0
