"""No setting is accepted and then ignored."""

import json

import numpy as np
import pytest

from jaxrl.config.parse import SETTINGS
from jaxrl.learning.packing import Batch
from tests import helpers

pytestmark = pytest.mark.usefixtures("shared_programs")

BASE = {
    "data__eval": "example:reverse/eval.jsonl",
    "rollout__prompts_per_step": 5,
    "optimizer__passes_per_step": 2,
    "optimizer__learning_rate": 0.01,
    "optimizer__decay": "linear",
    "eval__temperature": 1.0,
    "checkpoint__every_steps": 1,
}
CHANGES = {
    "run.seed": 1,
    "run.max_steps": 1,
    "model.dtype": "bfloat16",
    "data.train": "example:reverse/train.jsonl",
    "data.eval": None,
    "data.prompt_key": "answer",
    "data.answer_key": "prompt",
    "data.shuffle": False,
    "data.system_prompt": "7",
    "data.prompt_template": "7{prompt}",
    "model.lora_rank": 2,
    "rollout.stop_strings": ["1"],
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 7,
    "rollout.temperature": 0.5,
    "rollout.top_p": 0.5,
    "rollout.top_k": 2,
    "rollout.slots_per_replica": 2,
    "rollout.cache_tokens_per_replica": 48,
    "reward.functions": "exact",
    "reward.weights": [2],
    "algorithm.advantage": "group_mean",
    "algorithm.aggregation": "token_mean",
    "algorithm.clip_low": 0.01,
    "algorithm.clip_high": 0.01,
    "algorithm.kl_weight": 1,
    "algorithm.entropy_weight": 1,
    "algorithm.name": "dr_grpo",
    "algorithm.surrogate": "cispo",
    "algorithm.dual_clip": 1.01,
    "algorithm.mask_truncated": True,
    "algorithm.overlong_tokens": 4,
    "rollout.prompts_in_flight": 7,
    "rollout.group_filter": helpers.own("keep_odd_draws"),
    "optimizer.function": "optax:sgd",
    "optimizer.minibatches_per_step": 2,
    "optimizer.learning_rate": 0.02,
    "optimizer.warmup_updates": 2,
    "optimizer.decay": "cosine",
    "optimizer.decay_updates": 9,
    "optimizer.final_rate_fraction": 0.5,
    "optimizer.beta1": 0.1,
    "optimizer.beta2": 0.1,
    "optimizer.epsilon": 0.1,
    "optimizer.weight_decay": 1,
    "optimizer.max_grad_norm": 1e-7,
    "optimizer.passes_per_step": 1,
    "optimizer.micro_batch_tokens_per_shard": 32,
    "eval.every_steps": 1,
    "eval.temperature": 0,
    "eval.samples_per_prompt": 2,
    "checkpoint.every_steps": None,
    "checkpoint.keep": 1,
    "log.samples": False,
}
TESTED_ELSEWHERE = {
    "run.max_epochs": "run/test_limits.py",
    "model.path": "models/test_loading.py",
    "model.random_weights": "models/test_loading.py",
    "model.kernels": "run/test_layouts.py",
    "model.remat": "below",
    **{f"model.lora_{x}": "models/test_against_transformers.py" for x in ("alpha", "path")},
    "model.lora_targets": "learning/test_lora.py",
    **dict.fromkeys(("model.template_arguments", "data.long_prompts"), "run/test_own_files.py"),
    "log.profile_steps": "run/test_records.py",
    "log.wandb_project": "run/test_own_files.py",
    "reward.max_unscored_share": "run/test_limits.py",
    **{f"reward.{x}_pattern": "rewards/test_built_in.py" for x in ("answer", "format")},
    "checkpoint.every_seconds": "run/test_limits.py",
    "data.max_prompt_tokens": "data/test_prompts.py",
    "rollout.max_refills": "rollout/test_collector.py",
    "reward.timeout_seconds": "rewards/test_pool.py",
    "reward.workers_per_host": "rewards/test_pool.py",
    **{
        f"algorithm.correction{x}": "learning/test_loss.py" for x in ("", "_level", "_high", "_low")
    },
    "algorithm.kl_estimator": "learning/test_loss.py",
    "algorithm.normaliser_tokens": "learning/test_presets.py",
    "algorithm.overlong_penalty": "learning/test_advantages.py",
    **{f"algorithm.teacher_{x}": "run/test_distillation.py" for x in ("path", "weight")},
    **{
        f"rollout.{x}": "run/test_episodes.py"
        for x in ("agent", "endpoint", "max_turns", "max_context_tokens", "agent_timeout_seconds")
    },
    "rollout.round_tokens": "run/test_asynchronous.py",
    "rollout.max_staleness_updates": "rollout/test_collector.py",
    "rollout.drop_uniform_groups": "rollout/test_collector.py",
    **{f"mesh.{x}": "parallel/test_mesh.py" for x in ("data", "fsdp", "tensor", "sampler_tensor")},
}


def observe(run):
    layout = json.loads((run.path / "config.json").read_text())["layout"]
    return run.metrics, run.samples, run.evaluations, run.saved_steps, layout


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return observe(helpers.train(tmp_path_factory.mktemp("base"), **BASE))


def test_every_setting_is_listed():
    assert CHANGES.keys() | TESTED_ELSEWHERE.keys() == SETTINGS.keys()


def test_changing_nothing_changes_nothing(train, base):
    assert observe(train(**BASE)) == base


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_changes_the_run(train, base, name):
    assert observe(train(**BASE | {name.replace(".", "__"): CHANGES[name]})) != base


@pytest.mark.parametrize("remat", [False, True])
def test_remat_recomputes_the_layers(remat):
    setup = helpers.setup(model__remat=remat)
    batch = Batch(*np.ones((6, 1, 8), np.int32), *np.ones((3, 1, 8), np.float32))
    traced = setup.gradients(np.array([4])).logprobs.trace(setup.model.abstract(setup.mesh), batch)
    assert ("prevent_cse" in str(traced.jaxpr)) == remat
