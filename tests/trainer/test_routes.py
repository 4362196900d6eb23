"""Routing replay: the trainer takes the experts that it is given, and counts what they did."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.trainer.forest import Forest
from jaxrl.trainer.routes import JoinedRoutes
from jaxrl.trainer.sequence import check_sequences
from tests import helpers
from tests.models import tiny
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

PROMPT = [1, 5, 9, 4, 13]
LAYERS = 2
EXPERTS = 8
ACTIVE = 2
LONGEST = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save_config("qwen3_moe", folder)
    with helpers.only_devices(1):
        return jaxrl.load_model(folder, random_weights=True)


def make_trainer(model, **settings):
    trainer = jaxrl.Trainer(model, **settings)
    trainer.load().params = model.place(tiny.noisy_params(model))
    return trainer


def make_sequences():
    """Three share a prompt, one has other routes for the same prompt, and one has no routes."""
    random = np.random.default_rng(0)

    def draw(positions):
        return random.random((positions, LAYERS, EXPERTS)).argsort()[..., :ACTIVE]

    shared = draw(len(PROMPT) - 1)
    routes = [np.concatenate([shared, draw(length)]) for length in (7, 4, 6)]
    routes += [draw(len(PROMPT) - 1 + 5), None]
    return [
        jaxrl.TrainSequence(PROMPT, random.integers(14, size=length), routes=own)
        for length, own in zip((7, 4, 6, 5, 3), routes, strict=True)
    ]


def likelihood(outputs, fields):
    return -outputs.logprobs


@pytest.fixture(scope="module")
def expected(model):
    """By the definition, one sequence at a time."""
    params = tiny.noisy_params(model)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def run(params, tokens, routes, mask):
        every, own_routes = tiny.plain_logprobs(model.network, params, tokens[:-1], routes)
        logprobs = every[np.arange(LONGEST), tokens[1:]]
        return -(logprobs * mask).sum(), (logprobs, own_routes)

    result = {"logprobs": [], "own_routes": [], "gradient": dict.fromkeys(params, 0)}
    for sequence in make_sequences():
        positions = len(PROMPT) + len(sequence.tokens) - 1
        tokens = np.pad([*PROMPT, *sequence.tokens], (0, LONGEST - positions))
        routes = np.full((LONGEST, LAYERS, ACTIVE), -1)
        if sequence.routes is not None:
            routes[:positions] = sequence.routes
        mask = np.isin(np.arange(LONGEST), range(len(PROMPT) - 1, positions))
        gradient, (logprobs, own_routes) = jax.device_get(run(params, tokens, routes, mask))
        result["logprobs"].append(logprobs[mask])
        result["own_routes"].append(own_routes[:positions])
        result["gradient"] = jax.tree.map(np.add, result["gradient"], gradient)
    return result


@pytest.mark.parametrize("budget", [None, LONGEST], ids=["one row", "a prompt in several rows"])
def test_given_routes_are_used_and_counted_and_the_router_still_learns(model, expected, budget):
    trainer = make_trainer(model, micro_batch_tokens_per_shard=budget)
    sequences = make_sequences()
    result = trainer.forward_backward(sequences, likelihood, return_logprobs=True)
    for found, logprobs in zip(result["logprobs"], expected["logprobs"], strict=True):
        np.testing.assert_allclose(found, logprobs, atol=2e-5)
    gradient = support.take_gradient(trainer)
    assert np.abs(gradient["model.layers.1.mlp.gate.weight"]).max() > 0.01
    support.assert_same_gradient(gradient, expected["gradient"])

    loads = np.zeros((LAYERS, EXPERTS))
    agrees = []
    for index, (sequence, own) in enumerate(zip(sequences, expected["own_routes"], strict=True)):
        used = own if sequence.routes is None else sequence.routes
        first = len(PROMPT) - 1 if index in (1, 2) else 0  # A shared prompt counts once.
        for position, layer, choice in np.ndindex(used[first:].shape):
            expert = used[first + position, layer, choice]
            loads[layer, expert] += 1
            if sequence.routes is not None:
                agrees.append(expert in own[first + position, layer])
    assert result["moe/load_max"] == pytest.approx((loads.max(1) / loads.mean(1)).max())
    assert result["moe/route_mismatch"] == pytest.approx(1 - np.mean(agrees))


def test_forward_replays_too_and_needs_one_program_with_routes_or_without(model, expected):
    trainer = make_trainer(model, micro_batch_tokens_per_shard=LONGEST)
    replayed = make_sequences()[0]
    (with_routes,) = trainer.forward([replayed])
    programs = trainer._programs.logprobs._cache_size()
    (without,) = trainer.forward([dataclasses.replace(replayed, routes=None)])
    assert trainer._programs.logprobs._cache_size() == programs
    np.testing.assert_allclose(with_routes, expected["logprobs"][0], atol=2e-5)
    assert np.abs(with_routes - without).max() > 0.01


def test_prompts_are_shared_only_where_their_routes_agree(model):
    sequences = check_sequences(model, make_sequences())
    prefixes = {
        (x.read_tokens[:end].tobytes(), None if x.routes is None else x.routes[:end].tobytes())
        for x in sequences
        for end in range(1, x.positions + 1)
    }
    assert Forest(sequences).positions == len(prefixes) > len({tokens for tokens, _ in prefixes})


def test_routes_in_parts_read_as_one_array_and_are_not_copied_within_a_part():
    whole = np.arange(24).reshape(6, 2, 2)
    joined = JoinedRoutes([whole[:2], whole[2:2], whole[2:5], whole[5:]])
    for start, stop in itertools.combinations(range(7), 2):
        np.testing.assert_array_equal(joined[start:stop], whole[start:stop])
    assert np.shares_memory(joined[2:5], whole)


def test_the_programs_take_routes_in_one_byte(model):
    trainer = jaxrl.Trainer(model)
    shape = trainer.sizer.shapes_for(check_sequences(model, make_sequences()))[0]
    *_, batch = trainer.programs(shape)["forward"].arguments
    assert batch.routes.routes.dtype == np.uint8
    assert batch.routes.routes.shape == (*batch.tokens.shape, LAYERS, ACTIVE)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (np.zeros((4, LAYERS, ACTIVE), int), r"shape \(4, 2, 2\), and must have \(3, 2, 2\)"),
        (np.zeros((3, LAYERS, ACTIVE)), "whole numbers"),
        (np.full((3, LAYERS, ACTIVE), EXPERTS), "expert 8, out of the range 0 to 7"),
        (np.full((3, LAYERS, ACTIVE), -1), "expert -1"),
        ([[[0, 1]], []], "not an array"),
    ],
)
def test_bad_routes_are_refused(model, routes, message):
    with pytest.raises(jaxrl.InputError, match=rf"sequences\[0\]\.routes .*{message}"):
        jaxrl.Trainer(model).forward([jaxrl.TrainSequence([1, 3], [4, 5], routes=routes)])


def test_a_dense_model_refuses_routes():
    sequence = jaxrl.TrainSequence([1], [4], routes=np.zeros((1, LAYERS, ACTIVE), int))
    with pytest.raises(jaxrl.InputError, match="has no experts"):
        jaxrl.Trainer(support.load()).forward([sequence])
