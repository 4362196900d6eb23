"""The sampler with a real model."""

import dataclasses
import json
import re
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl.errors import InputError, RunError
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from jaxrl.sampler.sizes import Sizer
from jaxrl.storage.paths import locate
from tests import helpers

pytestmark = pytest.mark.usefixtures("shared_programs")

PROMPTS = [[1, 3, 4], [1], [1, *[5, 6, 7] * 45], [1, 8, 2, 0, 9], [1, 3, 4]]
LONGEST = max(map(len, PROMPTS))


def make(stop_ids=(2,), group_size=4, devices=1, **settings):
    """A config with its model, and a sampler for them."""
    config = helpers.config(**settings)
    model = helpers.model(config, devices)
    model.tokenizer.stop_ids = stop_ids
    case = SimpleNamespace(config=config, model=model)
    return case, helpers.sampler(config, model, PROMPTS, group_size)


def sample(case, sampler, params=None, prompts=PROMPTS, group_size=4):
    params = params or case.model.starting_params()
    return helpers.sample(case.config, sampler, params, prompts, group_size)


def change_sizes(monkeypatch, **changes):
    choose = Sizer.choose_sizes
    monkeypatch.setattr(
        Sizer, "choose_sizes", lambda *inputs: dataclasses.replace(choose(*inputs), **changes)
    )


def tokens_of(responses):
    return [r.tokens.tolist() for r in responses]


def assert_plain_logprobs(case, params, prompt, response, temperature=1.0):
    sequence = np.zeros(256, int)
    sequence[: len(prompt) + len(response.tokens)] = [*prompt, *response.tokens]
    plain = plain_logprobs(case.model.spec, params, sequence, temperature)
    plain = np.asarray(plain)[len(prompt) - 1 :][: len(response.tokens)]
    picked = plain[range(len(plain)), response.tokens]
    np.testing.assert_allclose(response.fields["sampled_logprobs"], picked, atol=1e-5)
    np.testing.assert_allclose(
        response.fields["entropies"], -(np.exp(plain) * plain).sum(-1), atol=1e-5
    )


plain_logprobs = jax.jit(helpers.plain_logprobs, static_argnums=0)


def test_logprobs_are_the_plain_models_at_the_temperature_and_ignore_top_p():
    case, sampler = make(
        rollout__temperature=0.7,
        rollout__top_p=0.8,
        rollout__max_new_tokens=40,
        rollout__slots_per_replica=5,
    )
    params = case.model.starting_params()
    for response in sample(case, sampler, params):
        assert_plain_logprobs(case, params, PROMPTS[response.sample_index // 4], response, 0.7)


def test_a_response_longer_than_a_page_and_a_dispatch():
    case, sampler = make(stop_ids=(), group_size=1, rollout__max_new_tokens=200)
    params = case.model.starting_params()
    (response,) = sample(case, sampler, params, PROMPTS[:1], 1)
    assert (len(response.tokens), response.stop_reason) == (200, "length")
    assert_plain_logprobs(case, params, PROMPTS[0], response)


@pytest.fixture(scope="module")
def baseline():
    case, sampler = make(rollout__max_new_tokens=40)
    return case, sampler, sample(case, sampler, case.model.starting_params())


@pytest.mark.parametrize(
    "layout",
    [
        {"rollout__slots_per_replica": 1},
        {"rollout__slots_per_replica": 3, "devices": 2},
        {"rollout__slots_per_replica": 6, "devices": 8, "mesh__sampler_tensor": 4},
    ],
)
def test_slots_and_replicas_change_no_token(baseline, layout):
    case, sampler = make(rollout__max_new_tokens=40, **layout)
    assert tokens_of(sample(case, sampler, case.model.starting_params())) == tokens_of(baseline[2])


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_an_accelerators_buckets_and_lookahead_give_the_same_samples(monkeypatch, kernels):
    settings = {"rollout__max_new_tokens": 100, "stop_ids": (2,)}
    expected = sample(*make(**settings))
    change_sizes(monkeypatch, decode_widths=(2, 12), lookahead=True, spare_runs=8)
    monkeypatch.setattr("jaxrl.sampler.prefix_runs._SHORTEST_PIECE", 1)
    responses = sample(*make(**settings, devices=2, model__kernels=kernels))
    assert tokens_of(responses) == tokens_of(expected)
    for ours, theirs in zip(responses, expected, strict=True):
        np.testing.assert_allclose(
            ours.fields["sampled_logprobs"], theirs.fields["sampled_logprobs"], atol=1e-5
        )


@pytest.mark.parametrize("has_windows", [False, True])
def test_a_pool_for_one_longest_sequence_gives_the_samples_of_a_large_one(tmp_path, has_windows):
    settings = {"stop_ids": (), "rollout__max_new_tokens": 100}
    if has_windows:
        model = shutil.copytree(locate("example:reverse"), tmp_path / "model")
        windows = {"model_type": "gemma3_text", "sliding_window": 20, "sliding_window_pattern": 3}
        config = json.loads((model / "config.json").read_text()) | windows
        (model / "config.json").write_text(
            json.dumps(config | {"num_hidden_layers": 3, "head_dim": 8})
        )
        settings["model__path"] = model
    case, large = make(**settings)
    expected = sample(case, large)
    case, small = make(**settings, rollout__cache_tokens_per_replica=LONGEST + 100)
    assert tokens_of(sample(case, small)) == tokens_of(expected)
    assert large.counts.preemptions == 0 < small.counts.preemptions
    assert len(small.sizes.windows) == (3 if has_windows else 1)
    with pytest.raises(InputError, match=r"rollout\.cache_tokens_per_replica=235 cannot hold the"):
        make(**settings, rollout__cache_tokens_per_replica=LONGEST + 99)


def test_what_an_unwritten_pool_holds_changes_no_token(monkeypatch):
    def full_of_nan(like, on_device):
        return jax.device_put(np.full(like.shape, np.nan, like.dtype), on_device.sharding)

    expected = sample(*make())
    monkeypatch.setattr("jaxrl.sampler.kv_cache._unwritten", full_of_nan)
    assert tokens_of(sample(*make())) == tokens_of(expected)


def test_no_shape_depends_on_the_longest_prompt_or_on_the_limit():
    def shapes(longest_prompt, max_new_tokens):
        config = helpers.config(
            rollout__max_new_tokens=max_new_tokens, rollout__cache_tokens_per_replica=1024
        )
        prompts = [[1] * longest_prompt] * 4
        programs = helpers.sampler(config, helpers.model(config), prompts, 4).programs()
        return {name: program.arguments for name, program in programs.items()}

    assert shapes(3, 4) == shapes(700, 200)


def test_no_collective_in_the_decode_loop_joins_two_replicas():
    _, sampler = make(devices=8, mesh__sampler_tensor=2)
    function, arguments = sampler.programs()[f"decode_{sampler.sizes.slots}"]
    text = str(function.trace(*arguments).jaxpr)
    axes = re.findall(r"\b(?:axes|axis_name)=\(?'?(\w+)", text)
    assert "tensor" in axes
    assert "replica" not in axes


def test_members_and_later_draws_of_one_prompt_all_differ():
    case, sampler = make(stop_ids=(), group_size=8, rollout__max_new_tokens=16)
    answers = tokens_of(sample(case, sampler, case.model.starting_params(), PROMPTS[:1] * 2, 8))
    assert len(set(map(tuple, answers))) == 16


def test_every_stop_token_ends_a_sample_and_is_its_last():
    case, sampler = make(stop_ids=(2, 5))
    responses = sample(case, sampler, case.model.starting_params())
    for r in responses:
        assert not {2, 5} & set(r.tokens[:-1])
        assert r.stop_reason == ("stop" if r.tokens[-1] in (2, 5) else "length")
        assert r.stop_reason == "stop" or len(r.tokens) == 8
    assert {2, 5} < {r.tokens[-1] for r in responses}


def test_greedy_tokens_do_not_depend_on_the_batch():
    case, sampler = make(stop_ids=(), group_size=1, rollout__temperature=0)
    params = case.model.starting_params()
    firsts = [tokens_of(sample(case, sampler, params, PROMPTS[:n], 1))[0] for n in (1, 2, 3)]
    assert firsts == [firsts[0]] * 3
    assert len(firsts[0]) == 8


def test_nothing_of_old_params_survives(baseline):
    case, sampler, _ = baseline
    other = case.model.network.random_params(case.model.abstract_params, seed=1)
    assert_plain_logprobs(case, other, PROMPTS[0], sample(case, sampler, other)[0])


def test_a_model_that_gives_nan_stops_the_run(baseline):
    case, sampler, _ = baseline
    with pytest.raises(RunError, match="not finite"):
        sample(case, sampler, jax.tree.map(lambda w: w * np.nan, case.model.starting_params()))


@pytest.mark.parametrize("layout", [{}, {"rollout__slots_per_replica": 3, "devices": 2}])
def test_a_stop_string_ends_a_response_at_the_token_that_completes_it(layout):
    strings, options = ["12", "3=", "777"], {"stop_ids": (), "rollout__max_new_tokens": 70}
    case, sampler = make(**options)
    params, decode = case.model.starting_params(), case.model.tokenizer.decode
    expected = []
    for tokens in tokens_of(sample(case, sampler, params)):
        ends = (n for n in range(71) if any(s in decode(tokens[:n]) for s in strings))
        expected.append(tokens[: next(ends, None)])
    assert {min(len(tokens) // 17, 1) for tokens in expected} == {0, 1}

    case, sampler = make(rollout__stop_strings=strings, **options, **layout)
    responses = sample(case, sampler, case.model.starting_params())
    assert tokens_of(responses) == expected
    for r in responses:
        assert len(r.fields["sampled_logprobs"]) == len(r.tokens)
        assert (r.stop_reason == "stop") == case.model.tokenizer.completion(
            r.tokens.tolist()
        ).endswith(tuple(strings))


def in_rounds(case, sampler, params_of_rounds, tokens):
    """A round with None for its params keeps the cache. Gives (tokens, logprobs) by sample."""
    so_far = {i: (np.zeros(0, int), np.zeros(0)) for i in range(len(PROMPTS) * 4)}
    left = set(so_far)
    while left:
        if params := next(params_of_rounds, None):
            sampler.set_params(params, 0)
        requests = [
            Request(
                sample_index=index,
                prompt=PROMPTS[index // 4],
                params=rollout_params(case.config),
                reply=so_far[index][0].tolist(),
                budget=tokens,
                group=index // 4,
            )
            for index in sorted(left)
        ]
        for gain in (output for new in sampler.generate(requests) for output in new):
            index = gain.sample_index
            so_far[index] = tuple(
                map(np.append, so_far[index], (gain.tokens, gain.fields["sampled_logprobs"]))
            )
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
    case, sampler = make(**options, **layout)
    params = case.model.starting_params()
    whole = sample(case, sampler, params)
    assert {r.stop_reason for r in whole} == {"stop", "length"}
    rounds = in_rounds(case, sampler, iter([params] * (1 if keeps_caches else 4)), 45)
    for (tokens, logprobs), response in zip(rounds, whole, strict=True):
        assert tokens.tolist() == response.tokens.tolist()
        np.testing.assert_allclose(logprobs, response.fields["sampled_logprobs"], atol=1e-5)


def test_a_carried_sample_goes_on_as_if_the_new_params_had_read_it():
    case, sampler = make(stop_ids=(), rollout__max_new_tokens=40)
    old, new = (
        case.model.starting_params(),
        case.model.network.random_params(case.model.abstract_params, 1),
    )
    for index, (tokens, logprobs) in enumerate(in_rounds(case, sampler, iter([old, new]), 21)):
        prompt = PROMPTS[index // 4]
        sequence = np.pad([*prompt, *tokens], (0, 216 - len(prompt)))
        for params, span in ((old, range(21)), (new, range(21, 40))):
            plain = np.asarray(plain_logprobs(case.model.spec, params, sequence))
            expected = plain[len(prompt) - 1 :][span, tokens[span]]
            np.testing.assert_allclose(logprobs[span], expected, atol=1e-5)
