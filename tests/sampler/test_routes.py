"""The routes of a real mixture of experts, against the plain operations on whole sequences."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from tests import helpers
from tests.models import tiny

SYSTEM = [1, *[5, 6, 7] * 7]
PROMPTS = [[*SYSTEM, 3, 4, 9], [*SYSTEM, 8]]
LONGEST = 96


def make(folder, name, devices=1, **settings):
    config = helpers.config(
        **tiny.save_config(name, folder), rollout__max_new_tokens=50, **settings
    )
    model = helpers.model(config, devices)
    model.tokenizer.stop_ids = ()
    sampler = helpers.sampler(config, model, [[1] * (LONGEST - 50)] * len(PROMPTS), 3)
    plain = jax.jit(functools.partial(tiny.plain_logprobs, model.network))
    return SimpleNamespace(config=config, model=model, sampler=sampler, plain=plain)


@pytest.fixture(
    scope="module",
    params=[("qwen3_moe", 1), pytest.param(("qwen3_5_moe", 2), marks=pytest.mark.slow)],
    ids=["qwen3_moe", "qwen3_5_moe-split"],
)
def case(request, tmp_path_factory):
    """Its pool is too small for a group, and some of its replies end at a stop string."""
    name, tensor = request.param
    return make(
        tmp_path_factory.mktemp(name),
        name,
        devices=tensor**2,
        mesh__sampler_tensor=tensor,
        rollout__cache_tokens_per_replica=LONGEST,
        rollout__stop_strings=["12"],
    )


def groups(case, **options):
    params = rollout_params(case.config)
    return [
        Request(sample_index=i, prompt=PROMPTS[i // 3], params=params, group=i // 3, **options)
        for i in range(3 * len(PROMPTS))
    ]


def generate_and_check(case, params, requests):
    """The given routes are replayed, the others are the routers', and the output has both."""
    outputs = {new.sample_index: new for step in case.sampler.generate(requests) for new in step}
    spec = case.model.spec
    for request in requests:
        output = outputs[request.sample_index]
        tokens = [*request.prompt, *request.reply, *output.tokens.tolist()]
        given = np.full((LONGEST, len(spec.expert_layers), spec.experts.active), -1)
        if request.routes is not None:
            given[: len(request.routes)] = request.routes
        logprobs, chosen = case.plain(params, np.pad(tokens, (0, LONGEST - len(tokens))), given)
        assert output.routes.dtype == np.uint8
        expected_routes = np.where(given < 0, chosen, given)[: len(tokens) - 1]
        np.testing.assert_array_equal(output.routes, expected_routes)
        new = np.arange(len(tokens) - len(output.tokens), len(tokens))
        expected = np.asarray(logprobs)[new - 1, output.tokens]
        np.testing.assert_allclose(output.fields["sampled_logprobs"], expected, atol=1e-5)
    return [outputs[request.sample_index] for request in requests]


def test_forks_cache_hits_preemption_and_stop_strings_keep_the_routers_choices(case):
    params = tiny.noisy_params(case.model)
    case.sampler.set_params(params)
    outputs = generate_and_check(case, params, groups(case))
    assert {output.stop_reason for output in outputs} == {"stop", "length"}
    counts = case.sampler.counts
    assert counts.preemptions > 0
    assert counts.prefill_tokens - counts.preempted_tokens < 3 * len(SYSTEM) * case.sampler.replicas


def test_a_carried_sample_keeps_its_routes_under_new_weights_and_a_new_one_has_others(case):
    old, new = (tiny.noisy_params(case.model, seed) for seed in (0, 1))
    requests = groups(case, budget=9)
    case.sampler.set_params(old)
    first, *_ = generate_and_check(case, old, requests)
    requests[0] = dataclasses.replace(requests[0], reply=first.tokens.tolist(), routes=first.routes)
    case.sampler.set_params(new)
    carried, fresh, *_ = generate_and_check(case, new, requests)
    assert (carried.routes[: len(SYSTEM)] != fresh.routes[: len(SYSTEM)]).mean() > 0.5


@pytest.mark.parametrize("positions", [5, 20, len(PROMPTS[0])])
def test_given_routes_are_replayed_though_the_cache_has_the_tokens(case, positions):
    """The prompt's last token is read by `decode`, and the others by `extend`."""
    params = tiny.noisy_params(case.model)
    case.sampler.set_params(params)
    request = groups(case, budget=3)[0]
    (own,) = generate_and_check(case, params, [request])
    routes = own.routes[:positions].copy()
    routes[-1] = (routes[-1] + 1) % case.model.spec.experts.count
    (given,) = generate_and_check(case, params, [dataclasses.replace(request, routes=routes)])
    assert np.abs(given.fields["entropies"][0] - own.fields["entropies"][0]) > 1e-5


def test_a_completion_has_its_routes(case):
    case.sampler.set_params(tiny.noisy_params(case.model))
    ((completion,),) = case.sampler.sample([SYSTEM], max_new_tokens=4)
    positions = len(SYSTEM) + len(completion.tokens) - 1
    assert completion.routes.shape == (positions, 2, 2)


@pytest.mark.parametrize(("name", "replays"), [("qwen3", True), ("qwen3_moe", False)])
def test_without_replay_or_experts_no_program_takes_or_gives_routes(tmp_path, name, replays):
    sampler = make(tmp_path, name, model__replay_routing=replays).sampler
    for function, arguments in sampler.programs().values():
        arrays = jax.tree.leaves((arguments, function.eval_shape(*arguments)))
        assert not any(array.dtype == np.uint8 for array in arrays)
