from unittest import mock

import jax
import numpy as np
import pytest

from jaxrl.errors import RunError
from jaxrl.kernels.backends import Kernels
from jaxrl.sampling.sampler import Decoding
from jaxrl.sampling.scheduler import Request
from tests import helpers

PROMPTS = [[1, 3, 4], [1], [1, *[5, 6, 7] * 45], [1, 8, 2, 0, 9], [1, 3, 4]]


def make(stop_ids=(2,), group_size=4, **settings):
    setup = helpers.setup(**settings)
    setup.tokenizer.stop_ids = stop_ids
    lengths = np.array([len(prompt) for prompt in PROMPTS])
    return setup, setup.rollout_sampler(lengths, len(PROMPTS), group_size)


def sample(sampler, weights, prompts=PROMPTS, first=0):
    size = sampler.sizes.seats
    requests = [Request(p, range(i * size, (i + 1) * size)) for i, p in enumerate(prompts, first)]
    finished = [r for part in sampler.generate(weights, 0, requests) for r in part]
    return sorted(finished, key=lambda r: r.sample_index)


def tokens_of(responses):
    return [r.tokens.tolist() for r in responses]


def assert_plain_logprobs(setup, weights, prompt, response, temperature=1.0):
    sequence = np.zeros(256, int)
    sequence[: len(prompt) + len(response.tokens)] = [*prompt, *response.tokens]
    plain = plain_logprobs(setup.model.architecture, weights, sequence, temperature)
    plain = np.asarray(plain)[len(prompt) - 1 :][: len(response.tokens)]
    picked = plain[range(len(plain)), response.tokens]
    np.testing.assert_allclose(response.logprobs, picked, atol=1e-5)
    np.testing.assert_allclose(response.entropies, -(np.exp(plain) * plain).sum(-1), atol=1e-5)


plain_logprobs = jax.jit(helpers.plain_logprobs, static_argnums=0)


def test_logprobs_are_the_plain_models_at_the_temperature_and_ignore_top_p():
    setup, sampler = make(
        rollout__temperature=0.7,
        rollout__top_p=0.8,
        rollout__max_new_tokens=40,
        rollout__slots_per_replica=5,
    )
    weights = setup.starting_weights()
    for response in sample(sampler, weights):
        assert_plain_logprobs(setup, weights, PROMPTS[response.sample_index // 4], response, 0.7)


def test_a_response_longer_than_a_cache_block_and_a_dispatch():
    setup, sampler = make(stop_ids=(), group_size=1, rollout__max_new_tokens=200)
    weights = setup.starting_weights()
    (response,) = sample(sampler, weights, PROMPTS[:1])
    assert (len(response.tokens), response.stop_reason) == (200, "length")
    assert_plain_logprobs(setup, weights, PROMPTS[0], response)


@pytest.fixture(scope="module")
def baseline():
    setup, sampler = make(rollout__max_new_tokens=40)
    return setup, sampler, sample(sampler, setup.starting_weights())


@pytest.mark.parametrize(
    "layout",
    [
        {"rollout__slots_per_replica": 1},
        {"rollout__slots_per_replica": 3, "devices": 2},
        {"rollout__slots_per_replica": 6, "devices": 8, "mesh__sampler_tensor": 4},
    ],
)
def test_slots_and_replicas_change_no_token(baseline, layout):
    setup, sampler = make(rollout__max_new_tokens=40, **layout)
    assert tokens_of(sample(sampler, setup.starting_weights())) == tokens_of(baseline[2])


@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_batch_that_shrinks_as_it_drains_gives_the_same_samples(monkeypatch, kernels):
    settings = {"group_size": 8, "rollout__max_new_tokens": 130, "model__kernels": kernels}
    setup, whole = make(**settings)
    monkeypatch.setattr("jaxrl.sampling.sizes._WORTH_SHRINKING", 0)
    _, shrinking = make(**settings, devices=2)
    assert (whole.sizes.narrower, shrinking.sizes.narrower) == ((), (16,))
    narrow = shrinking.programs.narrower[16] = mock.Mock(wraps=shrinking.programs.narrower[16])
    expected = sample(whole, setup.starting_weights())
    responses = sample(shrinking, helpers.setup(2).starting_weights())
    assert narrow.call_count > 1
    assert tokens_of(responses) == tokens_of(expected)
    for ours, theirs in zip(responses, expected, strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


def test_a_cache_of_paired_heads_gives_the_plain_logprobs_also_when_rebuilt(monkeypatch):
    monkeypatch.setattr("jaxrl.run.layout.choose_kernels", lambda *_: Kernels(pairs_heads=True))
    setup, sampler = make(stop_ids=(), group_size=1)
    assert sampler.programs.empty_caches.eval_shape()[1][0].keys.shape[1::2] == (1, 32)
    weights = setup.starting_weights()
    (whole,) = sample(sampler, weights, PROMPTS[:1])
    assert_plain_logprobs(setup, weights, PROMPTS[0], whole)
    carried = Request(PROMPTS[0], [0], {0: whole.tokens[:3]})
    (rest,) = (r for part in sampler.generate(weights, 0, [carried]) for r in part)
    np.testing.assert_allclose(rest.logprobs, whole.logprobs[3:], atol=1e-5)


def test_members_and_later_draws_of_one_prompt_all_differ():
    setup, sampler = make(stop_ids=(), group_size=8, rollout__max_new_tokens=16)
    answers = tokens_of(sample(sampler, setup.starting_weights(), PROMPTS[:1] * 2))
    assert len(set(map(tuple, answers))) == 16


def test_every_stop_token_ends_a_sample_and_is_its_last():
    setup, sampler = make(stop_ids=(2, 5))
    responses = sample(sampler, setup.starting_weights())
    for r in responses:
        assert not {2, 5} & set(r.tokens[:-1])
        assert r.stop_reason == ("stop" if r.tokens[-1] in (2, 5) else "length")
        assert r.stop_reason == "stop" or len(r.tokens) == 8
    assert {2, 5} < {r.tokens[-1] for r in responses}


def test_greedy_tokens_do_not_depend_on_the_batch():
    setup, sampler = make(stop_ids=(), group_size=1, rollout__temperature=0)
    weights = setup.starting_weights()
    firsts = [tokens_of(sample(sampler, weights, PROMPTS[:n]))[0] for n in (1, 2, 3)]
    assert firsts == [firsts[0]] * 3
    assert len(firsts[0]) == 8


def test_nothing_of_old_weights_survives(baseline):
    setup, sampler, _ = baseline
    other = setup.model.random_weights(setup.abstract_weights, seed=1)
    assert_plain_logprobs(setup, other, PROMPTS[0], sample(sampler, other)[0])


def test_a_model_that_gives_nan_stops_the_run(baseline):
    setup, sampler, _ = baseline
    with pytest.raises(RunError, match="not finite"):
        sample(sampler, jax.tree.map(lambda w: w * np.nan, setup.starting_weights()))


@pytest.mark.parametrize("layout", [{}, {"rollout__slots_per_replica": 3, "devices": 2}])
def test_a_stop_string_ends_a_response_at_the_token_that_completes_it(layout):
    strings, options = ["12", "3=", "777"], {"stop_ids": (), "rollout__max_new_tokens": 70}
    setup, sampler = make(**options)
    weights, decode = setup.starting_weights(), setup.tokenizer.decode
    expected = []
    for tokens in tokens_of(sample(sampler, weights)):
        ends = (n for n in range(71) if any(s in decode(tokens[:n]) for s in strings))
        expected.append(tokens[: next(ends, None)])
    assert {min(len(tokens) // 17, 1) for tokens in expected} == {0, 1}

    setup, sampler = make(rollout__stop_strings=strings, **options, **layout)
    responses = sample(sampler, setup.starting_weights())
    assert tokens_of(responses) == expected
    for r in responses:
        assert len(r.logprobs) == len(r.tokens)
        assert (r.stop_reason == "stop") == setup.tokenizer.completion(r.tokens.tolist()).endswith(
            tuple(strings)
        )


def in_rounds(sampler, decodings, tokens):
    """Each round is by the next of `decodings`. Gives (tokens, log-probabilities) by sample."""
    size = sampler.sizes.seats
    so_far = {i: (np.zeros(0, int), np.zeros(0)) for i in range(len(PROMPTS) * size)}
    left = set(so_far)
    while left:
        requests = [
            Request(prompt, indices, {i: so_far[i][0] for i in indices})
            for group, prompt in enumerate(PROMPTS)
            if (indices := sorted(i for i in left if i // size == group))
        ]
        for gain in (r for part in next(decodings).round(requests, tokens) for r in part):
            index = gain.sample_index
            so_far[index] = tuple(map(np.append, so_far[index], (gain.tokens, gain.logprobs)))
            left -= {index} if gain.stop_reason else set()
    return list(so_far.values())


@pytest.mark.parametrize(
    ("layout", "keeps_caches"),
    [
        ({}, False),
        ({"rollout__slots_per_replica": 3, "devices": 4, "mesh__sampler_tensor": 2}, True),
    ],
)
def test_rounds_and_rebuilt_caches_change_no_token(layout, keeps_caches):
    options = {"stop_ids": (), "rollout__max_new_tokens": 150, "rollout__stop_strings": ["123"]}
    setup, sampler = make(**options, **layout)
    weights = setup.starting_weights()
    kept = Decoding(sampler, weights, 0)
    decodings = iter(lambda: kept if keeps_caches else Decoding(sampler, weights, 0), None)
    whole = sample(sampler, weights)
    assert {r.stop_reason for r in whole} == {"stop", "length"}
    for (tokens, logprobs), response in zip(in_rounds(sampler, decodings, 45), whole, strict=True):
        assert tokens.tolist() == response.tokens.tolist()
        np.testing.assert_allclose(logprobs, response.logprobs, atol=1e-5)


def test_a_carried_sample_goes_on_as_if_the_new_weights_had_read_it():
    setup, sampler = make(stop_ids=(), rollout__max_new_tokens=40)
    old, new = setup.starting_weights(), setup.model.random_weights(setup.abstract_weights, 1)
    decodings = iter([Decoding(sampler, old, 0), Decoding(sampler, new, 1)])
    for index, (tokens, logprobs) in enumerate(in_rounds(sampler, decodings, 21)):
        prompt = PROMPTS[index // 4]
        sequence = np.pad([*prompt, *tokens], (0, 216 - len(prompt)))
        for weights, span in ((old, range(21)), (new, range(21, 40))):
            plain = np.asarray(plain_logprobs(setup.model.architecture, weights, sequence))
            expected = plain[len(prompt) - 1 :][span, tokens[span]]
            np.testing.assert_allclose(logprobs[span], expected, atol=1e-5)
