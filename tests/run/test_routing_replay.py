"""In bfloat16, rounding makes the trainer's routers choose otherwise than the sampler's did."""

from dataclasses import replace

import numpy as np
import pytest

import jaxrl
from tests import helpers
from tests.models import tiny

EXPERTS = 32
SIZES = {"num_experts": EXPERTS, "num_experts_per_tok": 4, "mlp_only_layers": []}


def test_routers_disagree_without_replay_and_the_samplers_experts_are_used_with_it(tmp_path):
    tiny.save_config("qwen3_moe", tmp_path, initializer_range=0.2, **SIZES)
    with helpers.only_devices(1):
        model = jaxrl.load_model(tmp_path, random_weights=True, dtype="bfloat16")
    trainer = jaxrl.Trainer(model)
    sampler = jaxrl.Sampler(model, max_context_tokens=64)
    sampler.set_params(trainer.params)
    prompts = np.random.default_rng(0).integers(3, 14, (64, 8)).tolist()
    samples = [sample for (sample,) in sampler.sample(prompts, max_new_tokens=48)]
    replayed = [
        jaxrl.TrainSequence(prompt, sample.tokens, routes=sample.routes)
        for prompt, sample in zip(prompts, samples, strict=True)
    ]

    def run(sequences):
        result = trainer.forward_backward(sequences, lambda x, _: x.logprobs, return_logprobs=True)
        sampled = np.concatenate([sample.logprobs for sample in samples])
        return result, np.abs(np.concatenate(result["logprobs"]) - sampled)

    result, gaps = run(replayed)
    _, own_gaps = run([replace(sequence, routes=None) for sequence in replayed])
    print(f"{len(gaps)} tokens; the routers differ on {result['moe/route_mismatch']:.2%}")
    print(f"gap with replay: mean {gaps.mean():.4f}, largest {gaps.max():.3f}")
    print(f"gap without: mean {own_gaps.mean():.4f}, largest {own_gaps.max():.3f}")

    assert result["moe/route_mismatch"] > 0.001
    by_prefix = {}  # A prefix that samples share counts once.
    for sequence in replayed:
        tokens = (*sequence.prompt_tokens, *sequence.tokens)
        for end, routes in enumerate(sequence.routes, start=1):
            by_prefix[tokens[:end], sequence.routes[:end].tobytes()] = routes
    by_layer = np.stack(list(by_prefix.values()), axis=1)
    loads = np.array([np.bincount(routes.ravel(), minlength=EXPERTS) for routes in by_layer])
    assert result["moe/load_max"] == pytest.approx(loads.max() / loads.mean())
    assert gaps.mean() < own_gaps.mean()
    assert gaps.max() < own_gaps.max() / 2
