"""No setting is accepted and then ignored.

Each case observes the cheapest thing that its setting must change, with the setting and without.
An observation holds results only, and never the config.
"""

import contextlib
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxrl.config.parse import SETTINGS, parse
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, RunError
from jaxrl.metrics.progress import Progress
from jaxrl.models import lora
from jaxrl.run.prepare import prepare
from jaxrl.storage.paths import locate
from jaxrl.trainer.loss import Outputs
from jaxrl.trainer.sequence import TrainSequence
from tests import fakes, helpers, hub_stand_in
from tests.helpers import agent, reward
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


# What is observed. Each function takes changes to the tiny run's settings, and a new folder.


def fake_run(changes, folder):
    """The records of a whole run around the fake engine."""
    run = fakes.train(folder, **changes)
    return run.metrics, run.samples, run.evaluations, run.saved_steps


def outcome(changes, folder):
    """Whether a run around the fake engine ends well, and if not by which kind of error."""
    try:
        return fakes.train(folder, **changes).summary
    except (InputError, RunError) as error:
        return type(error)


@contextlib.contextmanager
def built(changes, devices=1):
    """The real parts of a run, with nothing loaded or compiled."""
    with helpers.only_devices(devices), contextlib.ExitStack() as stack:
        config = parse({}, helpers.settings(**changes))
        yield prepare(config, None, HostGroup(), Progress(enabled=False), stack)


def prompts(changes, _):
    with built(changes) as parts:
        return [(draw.prompt.tokens, draw.prompt.answer) for draw in parts.collector.source.take(3)]


def prompts_of_a_hub_model(changes, folder):
    """The model's branch `chat` has a chat template, and `main` has none."""
    with hub_stand_in.running() as hub:
        hub.push("lab/tiny", hub_stand_in.files_in("files/weights"))
        hub.push("lab/tiny", hub_stand_in.files_in("files/chat"), branch="chat")
        return prompts(changes | {"model__path": "lab/tiny"}, folder)


def layout(changes, _):
    """How the work is laid out on eight devices."""
    with built(changes, devices=8) as parts:
        trainer = parts.engine.trainer
        sampler = parts.engine.sampler
        return (
            dict(trainer.model.mesh.shape),
            dict(sampler.runner.mesh.shape),
            sampler.sizes,
            trainer.sizer.expected_shapes,
            trainer.model.kernels,
        )


def layout_of_experts(changes, folder):
    return layout(changes | tiny.save_config("qwen3_moe", folder), folder)


def trained_shapes(changes, _):
    with built(changes) as parts:
        return {name: x.shape for name, x in parts.engine.trainer.model.abstract_trained.items()}


def starting_params(changes, _):
    with built(changes) as parts:
        params = parts.engine.trainer.model.starting_params()
        return {name: np.asarray(param).tobytes() for name, param in params.items()}


def starting_critic(changes, _):
    with built(changes) as parts:
        params = parts.engine.algorithm.critic.trainer.params
        return {name: np.asarray(param).tobytes() for name, param in params.items()}


def noise(abstract, seed=0):
    generator = np.random.default_rng(seed)
    return {name: generator.normal(0, 0.3, x.shape).astype(x.dtype) for name, x in abstract.items()}


def collected(changes):
    """One collection by the real sampler."""
    with built(changes) as parts:
        parts.rollout.set_params(noise(parts.engine.trainer.model.abstract_params), 0)
        groups = parts.collector.collect(parts.rollout, 0, 1).accepted
        return [sample for group in groups for sample in group.trajectories]


def sampled_tokens(changes, _):
    return [sample.tokens.tolist() for sample in collected(changes)]


def sampled_logprobs(changes, _):
    return [sample.fields["sampled_logprobs"].tolist() for sample in collected(changes)]


def evaluation(changes, _):
    """One evaluation by the real sampler."""
    with built(changes) as parts:
        params = noise(parts.engine.trainer.model.abstract_params)
        return parts.evaluator.evaluate(params, 0, 0, [""]).metrics


def logprobs(changes, _):
    """One forward pass by the real trainer."""
    with built(changes) as parts:
        trainer = parts.engine.trainer
        sequence = TrainSequence(prompt_tokens=[1, 3], tokens=[4, 5, 6])
        return trainer.forward([sequence], noise(trainer.model.abstract_params))[0].tolist()


def phi3_logprobs(changes, folder):
    return logprobs(changes | tiny.save_config("phi3", folder), folder)


def recomputes_layers(changes, _):
    with built(changes) as parts:
        trainer = parts.engine.trainer
        program = trainer.programs(trainer.sizer.expected_shapes[0])["forward"]
        return "prevent_cse" in str(program.function.trace(*program.arguments).jaxpr)


def losses(changes, _):
    """The algorithm's own loss of two sequences that are far from the old policy."""
    with built(changes) as parts:
        loss = parts.engine.algorithm.loss
    generator = np.random.default_rng(0)
    shape = (1, 64)
    fields = {name: generator.normal(0, 1, shape).astype(np.float32) for name in loss.field_types}
    fields["has_old_logprobs"] = np.ones(shape, bool)
    fields["is_stale"] = np.arange(64)[None] % 2 == 0
    outputs = Outputs(
        logprobs=np.zeros(shape, np.float32),
        entropy=np.ones(shape, np.float32),
        segment=1 + np.arange(64)[None] // 32,
        loss_mask=np.ones(shape, bool),
    )
    return np.asarray(loss(outputs, fields)[0]).tolist()


def updated_params(changes, _):
    """Two updates of a small adapter by the real optimizer."""
    with built(changes | {"model__lora_rank": 1, "model__lora_targets": ["q_proj"]}) as parts:
        trainer = parts.engine.trainer
    abstract = trainer.model.abstract_trained
    shardings = {name: like.sharding for name, like in abstract.items()}
    params = jax.device_put(noise(abstract), shardings)
    state = trainer.optimizer.init(params)
    for seed, norm in ((1, 0.5), (2, 0.9)):
        gradients = jax.device_put(noise(abstract, seed), shardings)
        params, state = trainer.optimizer.apply(gradients, state, params, norm, 0.1)
    return {name: np.asarray(param).tolist() for name, param in params.items()}


# The cases. A path that begins with "files/" is one that the `files` fixture makes.


@dataclass(frozen=True)
class Case:
    observe: object
    value: object
    context: dict = field(default_factory=dict)
    """The other settings, with which this one has an effect."""


RUN = {
    "data__eval": "files/rows.jsonl",
    "rollout__prompts_per_step": 5,
    "optimizer__passes_per_step": 2,
    "optimizer__decay": "linear",
    "checkpoint__every_steps": 1,
}
ASYNCHRONOUS = {
    "rollout__samples_per_prompt": 2,
    "rollout__max_new_tokens": 12,
    "rollout__prompts_in_flight": 6,
    "rollout__round_tokens": 1,
    "run__max_steps": 8,
}
ROWS = {"data__train": "files/rows.jsonl", "data__shuffle": False}
MIXTURE = {"data__train": {"a": "files/rows.jsonl", "b": "example:reverse/eval.jsonl"}}
SAMPLED_EVAL = {"data__eval": "files/rows.jsonl", "eval__temperature": 1.0}
BAD_ROWS = ROWS | {"reward__functions": reward("unless_bad_row")}
CHAT = {"model__path": "files/chat"}
AGENT = CHAT | agent("talk") | {"rollout__max_context_tokens": 96, "run__max_steps": 1}
LORA = {"model__lora_rank": 2}
TEACHER = {"algorithm__name": "distill", "algorithm__teacher_path": "files/weights"}
PAIRS = {"algorithm__name": "dpo", "data__train": "files/pairs.jsonl"}
PPO = {"algorithm__name": "ppo"}

CASES = {
    "run.seed": Case(fake_run, 1, RUN),
    "run.max_steps": Case(fake_run, 1, RUN),
    "run.max_epochs": Case(fake_run, 1, ROWS | {"rollout__prompts_per_step": 5}),
    "model.path": Case(prompts, "files/chat"),
    "model.revision": Case(prompts_of_a_hub_model, "chat"),
    "model.random_weights": Case(starting_params, False, {"model__path": "files/weights"}),
    "model.dtype": Case(logprobs, "bfloat16"),
    "model.kernels": Case(layout, "xla"),
    "model.remat": Case(recomputes_layers, True),
    "model.lora_rank": Case(trained_shapes, 3, LORA),
    "model.lora_alpha": Case(logprobs, 1, LORA),
    "model.lora_targets": Case(trained_shapes, ["q_proj"], LORA),
    "model.lora_path": Case(starting_params, "files/adapter", LORA),
    "model.long_rope": Case(phi3_logprobs, True),
    "model.chat_template": Case(prompts, "files/chat/chat_template.jinja"),
    "model.template_arguments": Case(prompts, {"mark": 9}, CHAT),
    "data.train": Case(prompts, "example:reverse/train.jsonl"),
    "data.eval": Case(fake_run, None, RUN),
    "data.prompt_key": Case(prompts, "answer"),
    "data.answer_key": Case(prompts, "prompt"),
    "data.system_prompt": Case(prompts, "7"),
    "data.prompt_template": Case(prompts, "7{prompt}"),
    "data.shuffle": Case(prompts, False),
    "data.weights": Case(prompts, {"a": 1, "b": 0}, MIXTURE),
    "data.skip_solved_above": Case(fake_run, 0.25, ROWS | {"run__max_steps": 6}),
    "data.max_prompt_tokens": Case(prompts, 4, ROWS | {"data__long_prompts": "drop"}),
    "data.long_prompts": Case(outcome, "drop", ROWS | {"data__max_prompt_tokens": 4}),
    "rollout.prompts_per_step": Case(fake_run, 4, RUN),
    "rollout.samples_per_prompt": Case(fake_run, 3, RUN),
    "rollout.max_new_tokens": Case(fake_run, 7, RUN),
    "rollout.temperature": Case(sampled_tokens, 0.5),
    "rollout.top_p": Case(sampled_tokens, 0.5),
    "rollout.top_k": Case(sampled_tokens, 2),
    "rollout.keep_sampling_mask": Case(sampled_logprobs, True, {"rollout__top_k": 2}),
    "rollout.stop_strings": Case(sampled_tokens, list("12345")),
    "rollout.slots_per_replica": Case(layout, 2),
    "rollout.cache_tokens_per_replica": Case(layout, 480),
    "rollout.prompts_in_flight": Case(fake_run, 7, RUN),
    "rollout.round_tokens": Case(fake_run, 8, ASYNCHRONOUS),
    "rollout.max_staleness_updates": Case(fake_run, 2, ASYNCHRONOUS),
    "rollout.drop_uniform_groups": Case(outcome, True, {"reward__functions": reward("constant")}),
    "rollout.group_filter": Case(fake_run, helpers.own("keep_odd_draws"), RUN),
    "rollout.max_refills": Case(fake_run, 0, BAD_ROWS),
    "rollout.agent": Case(fake_run, agent("once")["rollout__agent"], AGENT),
    "rollout.tool_format": Case(fake_run, helpers.own("always_a_call"), AGENT | agent("calls")),
    "rollout.max_turns": Case(outcome, 1, AGENT),
    "rollout.max_context_tokens": Case(outcome, 8, AGENT),
    "rollout.limit_reward": Case(outcome, -1, AGENT | {"rollout__max_turns": 1}),
    "reward.arguments": Case(
        fake_run, {"scaled": {"scale": 2}}, {"reward__functions": reward("scaled")}
    ),
    "reward.functions": Case(fake_run, reward("odd"), RUN),
    "reward.by_source": Case(fake_run, {"b": reward("odd")}, MIXTURE),
    "reward.weights": Case(fake_run, [2], RUN),
    "reward.answer_pattern": Case(
        fake_run, r"\d", ROWS | {"reward__functions": "regex", "reward__answer_pattern": "never"}
    ),
    "reward.format_pattern": Case(fake_run, ".*", {"reward__functions": "format"}),
    "reward.max_unscored_share": Case(outcome, 0, BAD_ROWS),
    "algorithm.name": Case(fake_run, "dr_grpo", RUN),
    "algorithm.advantage": Case(fake_run, "group_mean", RUN),
    "algorithm.aggregation": Case(fake_run, "token_mean", RUN),
    "algorithm.normaliser_tokens": Case(fake_run, 3, {"algorithm__name": "dr_grpo"}),
    "algorithm.mask_truncated": Case(fake_run, True, RUN),
    "algorithm.overlong_tokens": Case(fake_run, 4, RUN),
    "algorithm.overlong_penalty": Case(fake_run, 0.5, {"algorithm__overlong_tokens": 4}),
    "algorithm.surrogate": Case(losses, "cispo"),
    "algorithm.clip_low": Case(losses, 0.01),
    "algorithm.clip_high": Case(losses, 0.01),
    "algorithm.dual_clip": Case(losses, 1.01),
    "algorithm.correction": Case(losses, "truncate"),
    "algorithm.correction_level": Case(losses, "sequence"),
    "algorithm.correction_high": Case(losses, 1.5),
    "algorithm.correction_low": Case(losses, 0.1, {"algorithm__correction": "mask"}),
    "algorithm.kl_weight": Case(losses, 2, {"algorithm__kl_weight": 1}),
    "algorithm.kl_estimator": Case(losses, "k2", {"algorithm__kl_weight": 1}),
    "algorithm.entropy_weight": Case(losses, 1),
    "algorithm.teacher_path": Case(losses, "files/weights"),
    "algorithm.teacher_weight": Case(losses, 2, TEACHER),
    "algorithm.dpo_beta": Case(fake_run, 0.5, PAIRS),
    "algorithm.gamma": Case(fake_run, 0.5, PPO),
    "algorithm.gae_lambda": Case(fake_run, 0.5, PPO),
    "critic.path": Case(starting_critic, "files/weights", PPO),
    "critic.learning_rate": Case(fake_run, 0.5, PPO),
    "critic.warmup_steps": Case(fake_run, 1, PPO),
    "optimizer.function": Case(updated_params, "optax:sgd"),
    "optimizer.beta1": Case(updated_params, 0.1),
    "optimizer.beta2": Case(updated_params, 0.1),
    "optimizer.epsilon": Case(updated_params, 0.1),
    "optimizer.weight_decay": Case(updated_params, 1),
    "optimizer.max_grad_norm": Case(updated_params, 0.1),
    "optimizer.learning_rate": Case(fake_run, 0.02, RUN),
    "optimizer.warmup_updates": Case(fake_run, 2, RUN),
    "optimizer.decay": Case(fake_run, "cosine", RUN),
    "optimizer.decay_updates": Case(fake_run, 9, RUN),
    "optimizer.final_rate_fraction": Case(fake_run, 0.5, RUN),
    "optimizer.minibatches_per_step": Case(fake_run, 2, RUN),
    "optimizer.passes_per_step": Case(fake_run, 1, RUN),
    "optimizer.micro_batch_tokens_per_shard": Case(layout, 32),
    "eval.every_steps": Case(fake_run, 1, RUN),
    "eval.temperature": Case(evaluation, 1.0, {"data__eval": "files/rows.jsonl"}),
    "eval.top_p": Case(evaluation, 0.1, SAMPLED_EVAL),
    "eval.top_k": Case(evaluation, 1, SAMPLED_EVAL),
    "eval.max_new_tokens": Case(fake_run, 2, RUN),
    "eval.by_set": Case(
        fake_run, {"a": {"max_new_tokens": 2}}, {"data__eval": {"a": "files/rows.jsonl"}}
    ),
    "eval.samples_per_prompt": Case(fake_run, 2, RUN),
    "checkpoint.every_steps": Case(fake_run, None, RUN),
    "checkpoint.every_seconds": Case(fake_run, 1e-9),
    "checkpoint.keep": Case(fake_run, 1, RUN),
    "checkpoint.keep_best": Case(fake_run, "eval/prompts", RUN),
    "mesh.data": Case(layout, 2),
    "mesh.fsdp": Case(layout, 2, {"mesh__data": -1}),
    "mesh.tensor": Case(layout, 2),
    "mesh.expert": Case(layout_of_experts, 2),
    "mesh.sequence": Case(layout, 2),
    "mesh.sampler_tensor": Case(layout, 2),
    "log.samples": Case(fake_run, False, RUN),
}
# These take processes, a server, a profiler or a wait, which a test of their own has set up.
TESTED_ELSEWHERE = {
    "data.allow_change": "run/test_mixtures.py",
    "model.replay_routing": "sampler/test_routes.py",
    "rollout.endpoint": "run/test_episodes.py",
    "rollout.eager_turns": "run/test_episodes.py",
    "rollout.agent_timeout_seconds": "run/test_episodes.py",
    "reward.timeout_seconds": "rewards/test_pool.py",
    "reward.workers_per_host": "rewards/test_pool.py",
    "log.profile_steps": "run/test_records.py",
    "log.wandb_project": "run/test_own_files.py",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The folder that holds `files/`."""
    folder = tmp_path_factory.mktemp("settings") / "files"
    for name in ("chat", "weights", "adapter"):
        shutil.copytree(locate("example:reverse"), folder / name)
    rows = [{"prompt": "1" * n, "answer": str(n), "bad": n == 2} for n in (6, 2, 3, 1, 4)]
    helpers.write_rows(folder / "rows.jsonl", rows)
    helpers.write_rows(folder / "pairs.jsonl", [{"prompt": "1=", "chosen": "1", "rejected": "23"}])
    template = "{{ mark }}{% for m in messages %}{{ m.content }}"
    template += "{{ '</s>' if m.role == 'assistant' else '=' }}{% endfor %}"
    (folder / "chat/chat_template.jinja").write_text(template)

    base = helpers.model(helpers.config())
    save_file(noise(base.abstract_params), folder / "weights/model.safetensors")
    adapted = helpers.model(helpers.config(**LORA))
    adapter = {lora.NAME_PREFIX + name: x for name, x in noise(adapted.abstract_trained).items()}
    save_file(adapter, folder / "adapter" / lora.WEIGHTS_FILE)
    description = lora.peft_config(adapted.network, base=None)
    (folder / "adapter" / lora.CONFIG_FILE).write_text(json.dumps(description))
    return folder.parent


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """What a case observes without its change. Many cases share one."""
    observed = {}

    def baseline(case):
        key = (case.observe, repr(case.context))
        if key not in observed:
            observed[key] = case.observe(case.context, tmp_path_factory.mktemp("baseline"))
        return observed[key]

    return baseline


@pytest.fixture(autouse=True)
def _find_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def test_every_setting_is_listed_once():
    assert sorted([*CASES, *TESTED_ELSEWHERE]) == sorted(SETTINGS)
    for name, file in TESTED_ELSEWHERE.items():
        assert name.partition(".")[2] in (Path(__file__).parents[1] / file).read_text(), name


@pytest.mark.parametrize("name", CASES)
def test_a_setting_changes_something(baseline, tmp_path, name):
    case = CASES[name]
    changes = case.context | {name.replace(".", "__"): case.value}
    assert case.observe(changes, tmp_path) != baseline(case)


ONE_CASE_OF_EACH_KIND = {case.observe.__name__: case for case in CASES.values()}


@pytest.mark.parametrize("kind", ONE_CASE_OF_EACH_KIND)
def test_changing_nothing_changes_nothing(baseline, tmp_path, kind):
    case = ONE_CASE_OF_EACH_KIND[kind]
    assert case.observe(case.context, tmp_path) == baseline(case)


@pytest.mark.parametrize("remat", [False, True])
def test_remat_recomputes_the_layers(remat):
    assert recomputes_layers({"model__remat": remat}, None) == remat


def test_the_trainer_has_the_temperature_of_the_sampler():
    assert logprobs({"rollout__temperature": 0.5}, None) != logprobs({}, None)
