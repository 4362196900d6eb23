"""Runs with a critic: its warm-up, its checkpoints, and the resumes that change it."""

import contextlib
import json
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.checkpoint.manager import read_state
from jaxrl.cli import main
from jaxrl.config.consistency import unused_settings
from jaxrl.config.parse import parse
from jaxrl.errors import InputError, Interrupted
from jaxrl.plan.workload import Workload
from jaxrl.run import monitor
from jaxrl.storage.paths import locate
from tests import helpers, hub_stand_in
from tests.fakes import SignalledHost
from tests.helpers import Folder, finish, flags, read_lines, reward
from tests.models import tiny
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

PPO = {"algorithm__name": "ppo", "rollout__samples_per_prompt": 1, "rollout__prompts_per_step": 4}
CARRYING = {"rollout__prompts_in_flight": 8, "rollout__round_tokens": 2}
ITEMS = ("critic_weights", "critic_optimizer")


def assert_identical(a, b):
    helpers.assert_identical(a, b)
    for item in ITEMS:
        jax.tree.map(np.testing.assert_array_equal, a.arrays(item), b.arrays(item))


def model_files(folder, seed=1, name="llama2", **changes):
    """A folder with weights, of another architecture than the policy's."""
    model = helpers.model(helpers.config(**tiny.save_config(name, folder, **changes)))
    save_file(tiny.noisy_params(model, seed), folder / "model.safetensors")
    return folder


def test_in_the_warm_up_only_the_critic_trains_and_no_token_grows_stale(fake_train, capsys):
    options = PPO | CARRYING | {"critic__warmup_steps": 3, "optimizer__minibatches_per_step": 2}
    options |= {"optimizer__decay": "linear", "run__max_steps": 5, "critic__learning_rate": 0.01}
    run = fake_train(**options)
    assert run.column("critic/warming_up") == [1, 1, 1, 0, 0]
    assert run.column("train/updates") == [0, 0, 0, 2, 4]
    assert run.column("critic/updates") == [2, 4, 6, 8, 10]
    assert [step["train/staleness_max"] for step in run.metrics[3:]] == [1, 3]
    assert {sample["status"] for sample in run.samples} == {"trained"}
    # Both decays end with the run.
    assert run.column("train/learning_rate") == pytest.approx([0, 0, 0, 1e-3, 5e-4])
    assert run.column("critic/learning_rate") == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    assert Workload(helpers.config(**options)).counts()["updates"] == 4
    assert "warning" not in capsys.readouterr().err


def test_a_run_that_ends_in_its_warm_up_says_so(fake_train, capsys):
    fake_train(**PPO, critic__warmup_steps=2)
    said = capsys.readouterr().err
    assert "the run will end within critic.warmup_steps" in said
    assert "only the critic has trained" in said
    assert "usable gradient" not in said


def test_a_record_has_each_tokens_value_and_advantage_and_an_unscored_one_has_none(
    fake_train, tmp_path
):
    rows = [{"prompt": "1" * n, "bad": n == 2} for n in (1, 2, 3, 4, 5)]
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows)
    options = {"data__train": data, "data__shuffle": False, "run__max_steps": 1}
    run = fake_train(**PPO, **options, reward__functions=reward("unless_bad_row"))
    first, unscored, *others = run.samples
    assert (unscored["status"], unscored["advantage"]) == ("unscored", None)
    assert "values" not in unscored
    assert first["values"] == [-token for token in first["tokens"]]  # as the fake gives them
    assert first["advantage"] == pytest.approx(np.mean(first["advantages"]))
    every = np.concatenate([sample["advantages"] for sample in (first, *others)])
    assert (every.mean(), every.std()) == pytest.approx((0, 1), abs=1e-5)
    assert (run.summary["data/trained"], run.summary["data/failed"]) == (4, 1)


def test_a_signal_at_any_moment_gives_the_unbroken_run(fake_train):
    """Also between the updates of the critic in its warm-up, and between the two models'."""
    options = PPO | CARRYING | {"critic__warmup_steps": 2, "optimizer__passes_per_step": 2}
    options["run__max_steps"] = 3
    host = SignalledHost()
    unbroken = fake_train("unbroken", hosts=host, **options)
    stopped_at = set()
    for look in range(host.looks // 3, host.looks):  # Before step 1 ends, nothing is saved.
        with contextlib.suppress(Interrupted):  # In the last updates it waits for the run's end.
            fake_train(str(look), hosts=SignalledHost(look), **options)
        stopped_at.add(tuple(Folder(unbroken.path.parent / str(look)).saved_steps))
        assert_identical(fake_train(str(look), **options), unbroken)
    assert stopped_at >= {(1,), (2,), (3,)}


def test_a_resume_may_add_a_critic_which_then_warms_up_and_may_drop_it(fake_train, capsys):
    other = PPO | {"algorithm__name": "reinforce_pp"}
    fake_train(**other, run__max_steps=1)
    fake_train(**PPO, critic__warmup_steps=2, run__max_steps=2)
    assert "the checkpoint has no critic, so a new one starts" in capsys.readouterr().err
    fake_train(**PPO, critic__warmup_steps=2, run__max_steps=4)
    assert "a new one starts" not in capsys.readouterr().err
    run = fake_train(**other, run__max_steps=5)
    assert "no longer has a critic" in capsys.readouterr().err
    assert run.column("train/updates") == [1, 1, 1, 2, 3]
    assert [step.get("critic/updates") for step in run.metrics] == [None, 1, 2, 3, None]
    assert [(run.path / f"checkpoints/{x}/critic_weights").exists() for x in (4, 5)] == [
        True,
        False,
    ]


def test_the_critics_starting_model_may_move_but_not_change(fake_train, tmp_path):
    first = model_files(tmp_path / "first")
    unbroken = fake_train("unbroken", **PPO, critic__path=first)
    fake_train(**PPO, critic__path=first, run__max_steps=1)
    moved = shutil.move(first, tmp_path / "moved")
    for path in (model_files(first, seed=2), None):
        with pytest.raises(InputError, match=r"critic\.path.* holds another model"):
            fake_train(**PPO, critic__path=path)
    with pytest.raises(InputError, match=r"critic\.path names this run"):
        fake_train(**PPO, critic__path=tmp_path / "run/checkpoints/1")
    assert_identical(fake_train(**PPO, critic__path=moved), unbroken)


@pytest.mark.slow
def test_a_critic_from_the_hub_keeps_its_commit(fake_train, tmp_path):
    with hub_stand_in.running() as hub:
        commit = hub.push("lab/critic", hub_stand_in.files_in(model_files(tmp_path / "first")))
        fake_train(**PPO, critic__path="lab/critic", run__max_steps=1)
        hub.empty_cache()
        hub.push("lab/critic", hub_stand_in.files_in(model_files(tmp_path / "second", seed=2)))
        run = fake_train(**PPO, critic__path="lab/critic")
    assert read_state(run.path, 2).content["origin"]["critic_hub"]["commit"] == commit


def test_a_critic_that_cannot_serve_is_refused_by_name(fake_train, tmp_path):
    other = model_files(tmp_path / "other", vocab_size=15)
    (other / "added_tokens.json").write_text('{"<new>": 14}')
    no_weights = shutil.copytree(locate("example:reverse"), tmp_path / "empty")
    for path, message in [
        (other, "its tokenizer has 15 ids, and the policy's 14"),
        (model_files(tmp_path / "short", max_position_embeddings=8), "the critic's context of 8"),
        (tmp_path / "absent", ".*absent is not a folder"),
        (no_weights, ".*has neither model.safetensors"),
    ]:
        with pytest.raises(InputError, match=f"critic.path: {message}"):
            fake_train(**PPO, critic__path=path)


def test_without_a_critic_its_settings_are_named_as_unused_and_not_read(fake_train):
    given = {"algorithm.gamma": 0.5, "critic.path": "/absent", "critic.warmup_steps": 9}
    assert unused_settings(parse({}, given)) == list(given)
    assert unused_settings(parse({}, given | {"algorithm.name": "ppo"})) == []
    run = fake_train(critic__path="/absent", critic__warmup_steps=9)
    assert run.column("train/updates") == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "lora on another model", "episodes"])
def test_a_real_resume_changes_no_bit(train, tmp_path, kind):
    options = PPO | CARRYING | {"critic__warmup_steps": 2, "algorithm__gae_lambda": 0.9}
    options |= {"algorithm__kl_weight": 0.1, "model__lora_rank": 2 * ("lora" in kind)}
    if kind == "lora on another model":
        options["critic__path"] = model_files(tmp_path / "critic")
    if kind == "episodes":
        options |= helpers.agent("talk") | {"rollout__max_context_tokens": 96}
        options["model__chat_template"] = str(locate("example:lookup/chat_template.jinja"))
    for steps in (1, 3, 4):
        resumed = train(**options, run__max_steps=steps)
    assert_identical(resumed, train("unbroken", **options, run__max_steps=4))
    assert (resumed.column("train/updates"), resumed.metrics[-1]["critic/updates"]) == (
        [0, 0, 1, 2],
        4,
    )


@pytest.mark.slow
def test_a_kill_in_the_warm_up_in_a_save_or_later_changes_no_bit(fork, train, tmp_path):
    options = PPO | CARRYING | {"critic__warmup_steps": 6, "optimizer__passes_per_step": 2}
    options |= {"run__max_steps": 20, "checkpoint__every_steps": 2, "checkpoint__keep": 1}
    workdir = tmp_path / "run"
    for moment in ("samples/000005.jsonl", "checkpoints/10*tmp*", "samples/000015.jsonl"):
        process = fork("train", f"--workdir={workdir}", *flags(**options))
        helpers.wait_for(lambda moment=moment: any(workdir.glob(moment)), process)
        process.kill()
        finish(process, -signal.SIGKILL)
        assert any(folder.name.isdecimal() for folder in workdir.glob("checkpoints/*"))
    assert_identical(train(**options), train("unbroken", **options))


@pytest.mark.slow
def test_two_hosts_with_a_dense_critic_beside_experts_give_the_same_run(
    fork_hosts, train, tmp_path
):
    options = PPO | tiny.save_config("qwen3_moe", tmp_path / "policy")
    options |= {"critic__path": model_files(tmp_path / "critic"), "critic__warmup_steps": 1}
    arguments = flags(**options, mesh__expert=2, run__max_steps=3)
    helpers.finish_all(fork_hosts(2, "train", f"--workdir={tmp_path / 'two'}", *arguments))
    one = train(**options, run__max_steps=3)
    for ours, theirs in zip(Folder(tmp_path / "two").metrics, one.metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


@pytest.mark.slow
def test_other_commands_read_only_the_policy_and_python_can_read_the_critic(
    train, tmp_path, capsys
):
    critic = model_files(tmp_path / "critic")
    run = train(**PPO, critic__path=critic, data__eval="example:reverse/eval.jsonl")
    trainer = jaxrl.Trainer(support.load(critic, value_head=True))
    trainer.restore(run.path)
    np.testing.assert_equal(support.on_host(trainer.params), run.arrays("critic_weights"))
    with pytest.raises(InputError, match="has no critic"):
        trainer.restore(train("grpo").path)

    shutil.rmtree(critic)
    for item in ITEMS:
        shutil.rmtree(run.path / "checkpoints/2" / item)
    capsys.readouterr()
    with helpers.only_devices(1):
        assert main.run(["eval", f"--workdir={run.path}"]) == 0
        assert json.loads(capsys.readouterr().out) == run.evaluations[-1]
        assert main.run(["sample", f"--workdir={run.path}", "--prompt=1="]) == 0
        assert main.run(["export", f"--workdir={run.path}", f"--output={tmp_path / 'out'}"]) == 0
        assert main.run(["report", f"--workdir={run.path}"]) == 0
    (exported,) = (tmp_path / "out").glob("*.safetensors")
    np.testing.assert_equal(load_file(exported), run.arrays())
    assert "critic/explained_variance" in (run.path / "report.html").read_text()

    child = train("child", **PPO, critic__path=run.path, critic__learning_rate=0.0)
    embeddings = "model.embed_tokens.weight"
    np.testing.assert_equal(child.arrays("critic_weights")[embeddings], run.arrays()[embeddings])


@pytest.mark.slow
def test_the_critics_passes_count_in_mfu(train):
    with mock.patch.object(
        monitor, "performance_metrics", wraps=monitor.performance_metrics
    ) as spy:
        run = train(**PPO, critic__warmup_steps=1)
    warming_up, both = (call.kwargs["update_flops"] for call in spy.call_args_list)
    network = support.load().network
    critic = support.load(value_head=True).network
    positions = read_lines(run.path / "metrics.jsonl")[1]["perf/train_tokens"]
    targets = sum(len(sample["tokens"]) for sample in run.samples[4:])
    assert both == 3 * network.forward_flops(positions, targets) + 4 * critic.forward_flops(
        positions, 0
    )
    assert warming_up > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quickstart_is_learned_from_one_sample_for_each_prompt(tmp_path, seed):
    config = f"--config={helpers.ROOT}/configs/quickstart_ppo.py"
    arguments = config, f"--config.run.seed={seed}", f"--workdir={tmp_path}"
    finish(helpers.start("train", *arguments, env={"XLA_FLAGS": ""}), timeout=3600)
    run = Folder(tmp_path)
    first, *_, last = (evaluation["eval/accuracy"] for evaluation in run.evaluations)
    print(f"seed {seed}: {first:.1%} to {last:.1%}")
    assert len({sample["draw_index"] for sample in run.samples}) == len(run.samples)
    assert first < 0.1
    assert last >= 0.9
    assert run.metrics[-1]["critic/value_mean"] == pytest.approx(1.1, abs=0.2)  # the full reward


@pytest.mark.pod
@pytest.mark.parametrize("host", [0, 1])
def test_a_critic_path_on_only_one_host_exits_2_on_all(fork_hosts, tmp_path, host):
    arguments = "train", f"--workdir={tmp_path}", *flags(**PPO)
    processes = fork_hosts(2, *arguments, own=lambda i: ["--config.critic.path=x"] * (i == host))
    for _, error in helpers.finish_all(processes, 2):
        assert "differ in critic.path" in error


@pytest.mark.slow
def test_the_critic_learns_what_the_earlier_tokens_tell_of_the_reward(train, tmp_path):
    """The first token decides the reward. Its own value cannot know that, and the next one can."""
    (tmp_path / "odd.py").write_text("def first(sample):\n    return sample.tokens[0] % 2\n")
    options = PPO | {"rollout__prompts_per_step": 32, "rollout__max_new_tokens": 4}
    options |= {"critic__warmup_steps": 120, "run__max_steps": 120}
    run = train(**options, reward__functions=[f"{tmp_path}/odd.py:first"])
    last = [sample for sample in run.samples[-64:] if len(sample["tokens"]) > 1]
    errors = np.array([np.subtract(sample["values"][:2], sample["reward"]) for sample in last])
    before, after = (errors**2).mean(axis=0)
    assert before > 0.15
    assert after < 0.02
    assert run.metrics[-1]["critic/explained_variance"] > 0.5


@pytest.mark.slow
def test_a_run_with_sampling_masks_resumes_from_its_best_step_0(train):
    options = PPO | CARRYING | {"rollout__top_k": 4, "rollout__keep_sampling_mask": True}
    options |= {"data__eval": "example:reverse/eval.jsonl", "critic__warmup_steps": 1}
    options |= {"checkpoint__keep_best": "eval/accuracy", "checkpoint__keep": 1}
    options["eval__every_steps"] = 1
    stopped = train(**options, run__max_steps=1)
    assert stopped.saved_steps == [0, 1]
    shutil.rmtree(stopped.path / "checkpoints/1")
    (stopped.path / "summary.json").unlink()
    resumed = train(**options, run__max_steps=3)
    assert resumed.column("critic/warming_up") == [1, 0, 0]
    assert_identical(resumed, train("unbroken", **options, run__max_steps=3))
