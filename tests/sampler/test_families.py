"""The sampler with each kind of layer, against transformers on whole sequences."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxrl.sampler.kv_cache import CacheSpec
from jaxrl.sampler.recurrence import DecodingLayer
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from jaxrl.types import shared_length
from tests import helpers
from tests.models import saved, tiny

SYSTEM = [1, *[5, 6, 7] * 7]
PROMPTS = [[*SYSTEM, *[3, 4, 9, 8] * 30], [1], [*SYSTEM, 8, 9], [1, 4]]
LONGEST = 192
SPLIT = {"devices": 8, "mesh__sampler_tensor": 2}
MORE_LOCAL_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
"""Two narrow heads share a wide one, and a local layer takes four places to a global one's one."""
CASES = {
    "qwen3_5": ("qwen3_5", {}, {}),
    "qwen3_next-split": ("qwen3_next", {}, SPLIT),
    "gemma4": ("gemma4", {}, {}),
    "gemma4_moe-split": ("gemma4_moe", MORE_LOCAL_HEADS, SPLIT),
}
SLOW_CASES = {
    f"{name}{suffix}": (name, {}, layout)
    for name in tiny.MODELS
    for suffix, layout in {"": {}, "-split": SPLIT}.items()
    if name + suffix not in CASES
} | {
    "qwen3_moe-more-shards-than-kv-heads": ("qwen3_moe", {}, SPLIT | {"mesh__sampler_tensor": 4}),
    "qwen3_moe-experts-that-do-not-divide": ("qwen3_moe", {"num_experts": 7}, SPLIT),
}


def make(folder, name, changes, devices=1, **settings):
    """A sampler, its config, and the same model in transformers."""
    theirs = tiny.in_transformers(name, **changes)
    config = helpers.config(**saved.save(theirs, folder), rollout__max_new_tokens=20, **settings)
    model = helpers.model(config, devices)
    sampler = helpers.sampler(config, model, [[1] * (LONGEST - 20)] * len(PROMPTS), 3)
    sampler.set_params(model.starting_params())
    return sampler, config, theirs


def converse(sampler, config, theirs):
    """Groups pause, go on, and take a turn that continues or rewrites."""
    requests = [
        Request(
            sample_index=index,
            prompt=PROMPTS[index // 3],
            params=rollout_params(config),
            group=index // 3,
            budget=11,
            keeps_pages=True,
        )
        for index in range(3 * len(PROMPTS))
    ]
    while requests:
        outputs = {new.sample_index: new for step in sampler.generate(requests) for new in step}
        following = []
        for request in requests:
            output = outputs[request.sample_index]
            reply = [*request.reply, *output.tokens.tolist()]
            tokens = [*request.prompt, *reply]
            logprobs = saved.their_logprobs(theirs, tokens).detach().numpy()
            new = np.arange(len(tokens) - len(output.tokens), len(tokens))
            expected = logprobs[new - 1, output.tokens]
            np.testing.assert_allclose(
                output.fields["sampled_logprobs"], expected, rtol=0, atol=1e-4
            )
            if not output.stop_reason:
                following.append(dataclasses.replace(request, reply=reply, routes=output.routes))
            elif request.turn == 0:
                history = tokens if request.sample_index % 2 else request.prompt[:-2]
                prompt = [*history, 10, 11, 3]
                shared = shared_length(tokens, prompt)
                routes = None if output.routes is None else output.routes[:shared]
                turn = dataclasses.replace(request, prompt=prompt, reply=(), routes=routes, turn=1)
                following.append(turn)
        requests = following


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_CASES)]
)
def test_forks_pauses_and_turns_have_transformers_logprobs(tmp_path, case):
    name, changes, layout = (CASES | SLOW_CASES)[case]
    converse(*make(tmp_path, name, changes, **layout))


def test_an_accelerators_decode_with_tiny_pools_of_nan_has_transformers_logprobs(
    tmp_path, monkeypatch
):
    def full_of_nan(like, on_device):
        return jax.device_put(np.full(like.shape, np.nan, like.dtype), on_device.sharding)

    start = DecodingLayer.start
    monkeypatch.setattr(DecodingLayer, "start", lambda *given: start(*given[:3], by_row=False))
    monkeypatch.setattr("jaxrl.sampler.kv_cache._unwritten", full_of_nan)
    monkeypatch.setattr("jaxrl.sampler.sizes.Sizer._state_slots", lambda *_: 5)
    sampler, config, theirs = make(
        tmp_path,
        "qwen3_5",
        {},
        rollout__cache_tokens_per_replica=LONGEST,
        rollout__stop_strings=["12", "7"],
    )
    sampler.sizes = dataclasses.replace(sampler.sizes, lookahead=True)
    converse(sampler, config, theirs)
    assert sampler.counts.recomputed_tokens > 0


def spec_of(folder, name, **changes):
    return helpers.model(helpers.config(**tiny.save_config(name, folder, **changes))).spec


@pytest.mark.parametrize(
    ("layers", "shared", "local_heads", "global_heads", "most_waste"),
    [(42, 18, 2, 2, 1.15), (60, 0, 16, 4, 1), (30, 0, 8, 2, 1)],
    ids=["E4B", "31B", "26B-A4B"],
)
def test_gemma_4_keeps_little_beside_the_keys_and_values_of_its_own_layers(
    tmp_path, layers, shared, local_heads, global_heads, most_waste
):
    spec = spec_of(
        tmp_path,
        "gemma4_moe",
        num_hidden_layers=layers,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        num_kv_shared_layers=shared,
        num_attention_heads=32,
        num_key_value_heads=local_heads,
        num_global_key_value_heads=global_heads,
        head_dim=256,
        global_head_dim=512,
    )
    needed = (layers - shared) // 6 * (5 * local_heads * 256 + global_heads * 512) * 2 * 2
    assert needed <= CacheSpec.of(spec, 1, "bfloat16").token_bytes <= most_waste * needed
