"""`episode.score`, and agents that return a dict."""

import asyncio
import json
import statistics

import numpy as np
import pytest

import jaxrl
from jaxrl.config.parse import parse
from jaxrl.errors import RunError
from jaxrl.run import lifecycle
from tests import fakes, helpers
from tests.run.test_episodes import CARRYING, PLAIN, options_for


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return options_for(tmp_path_factory.mktemp("model"))


async def ask(episode):
    return (await episode.chat([{"role": "user", "content": episode.row["prompt"]}]))["content"]


async def scoring(episode):
    return await episode.score(await ask(episode))


async def measuring(episode):
    texts = [await ask(episode) for _ in range(1 + episode.sample_index % 3)]
    result = {"reward": await episode.score(texts[-1]), "turns": len(texts), "note": "no number"}
    if episode.sample_index % 2:
        result |= {"index": np.int64(episode.sample_index), "odd": True, "ratio": np.nan, "mean": 7}
    return result


def all_that_it_reads(sample):
    read = (sample.prompt, sample.completion, sample.answer, sample.row, sample.stop_reason)
    return sum(map(ord, repr(read))) % 101 + sample.sample_index


def as_in_trl(completions, answer, trainer_state, **_):
    pairs = zip(completions, answer, strict=True)
    return [len(text) * len(gold) + trainer_state.global_step for text, gold in pairs]


def test_a_text_gets_the_reward_that_it_would_get_as_a_single_answer(fake_train, options):
    functions = {"reward__functions": [all_that_it_reads, as_in_trl, "exact"]}
    settings = options | functions | {"reward__weights": [1, 0.5, 2]}
    single = fake_train("single", **settings | {"rollout__agent": None})
    run = fake_train(**settings | {"rollout__agent": scoring})
    assert {sample["stop_reason"] for sample in run.samples} == {"stop", "length"}
    assert [s["reward"] for s in run.samples] == [s["reward"] for s in single.samples]
    for name in ("all_that_it_reads", "as_in_trl", "exact"):
        assert run.column(f"reward/{name}/mean") == single.column(f"reward/{name}/mean")


def test_texts_that_are_scored_at_once_in_a_real_process_each_get_their_own_reward(
    options, tmp_path, monkeypatch, capsys
):
    async def length(sample):
        await asyncio.sleep(0.01)
        return len(sample.completion)

    async def several(episode):
        await ask(episode)
        texts = [None, "1", "22", "333"] * 2
        return await asyncio.gather(*map(episode.score, texts)) == [0, 1, 2, 3] * 2

    settings = options | {"rollout__agent": several, "reward__functions": [length]}
    with fakes.fake_engine():
        monkeypatch.setattr("jaxrl.run.builder.rewards.RewardPool", fakes.RewardPool)
        jaxrl.train(parse({}, helpers.settings(**settings)), tmp_path)
        monkeypatch.undo()
    run = helpers.Folder(tmp_path)
    assert run.column("reward/mean") == [1, 1]
    assert run.column("reward/length/mean") == [3, 3]
    assert "no effect" not in capsys.readouterr().err


def test_built_in_rewards_read_the_text_without_special_tokens(fake_train, options):
    async def right(episode):
        await ask(episode)
        return await episode.score(f"<s>{episode.row['answer']}")

    run = fake_train(**options | {"rollout__agent": right, "reward__functions": ["exact"]})
    assert run.column("reward/mean") == [1, 1]


def test_built_in_rewards_read_a_reply_after_the_thinking_tag_of_its_prompt(fake_train, tmp_path):
    async def comparing_texts(episode):
        reply = await ask(episode)
        await ask(episode)
        expected = [float(bool(reply.strip())), 0]
        return [await episode.score(text) for text in (reply, f"My own {reply}")] == expected

    template = PLAIN + "{% if add_generation_prompt %}<think>{% endif %}"
    settings = {"reward__functions": ["format"], "reward__format_pattern": "<think>.*"}
    settings |= {"rollout__agent": comparing_texts}
    run = fake_train(**options_for(tmp_path / "model", template) | settings)
    assert any(sample["turns"][0]["completion"].strip() for sample in run.samples)
    assert run.column("reward/mean") == [1, 1]


def test_an_agent_that_never_scores_needs_no_working_reward(fake_train, options, capsys):
    run = fake_train(**options, reward__functions=["missing.py:reward"])
    assert not any("metrics" in sample for sample in run.samples)
    assert "episode.score, these have no effect: reward.functions" in capsys.readouterr().err


def raising(sample):
    raise ValueError("the judge is down")


def comparing(samples):
    return [0] * len(samples)


async def scoring_a_message(episode):
    return await episode.score({"content": await ask(episode)})


async def lacking_a_reward(episode):
    return {"score": len(await ask(episode))}


@pytest.mark.parametrize(
    ("function", "rewards", "message"),
    [
        (scoring, ["exakt"], "'exakt' is not built in"),
        (scoring, [raising], "episode.score gave None(.|\n)*the judge is down"),
        (scoring, [comparing], "compares the samples of a group"),
        (scoring, [lambda completions, level: level], "takes `level`, which is no column"),
        (scoring_a_message, ["exact"], "episode.score takes text"),
        (lacking_a_reward, ["exact"], "lacks the key 'reward'"),
    ],
)
def test_a_mistake_ends_the_run_with_its_cause(fake_train, options, function, rewards, message):
    with pytest.raises(RunError, match=message):
        fake_train(**options | {"rollout__agent": function, "reward__functions": rewards})


def test_each_number_of_a_dict_is_averaged_over_the_episodes_that_give_it(
    fake_train, options, tmp_path
):
    rows = helpers.write_rows(tmp_path / "rows", 4)
    run = fake_train(**options | {"rollout__agent": measuring}, data__eval=rows)
    step = run.metrics[1]
    assert {name: step[name] for name in step if name.startswith("reward/measuring/")} == {
        "reward/measuring/mean": step["reward/varied/mean"],
        "reward/measuring/turns": statistics.mean(1 + index % 3 for index in range(8, 16)),
        "reward/measuring/index": (9 + 11 + 13 + 15) / 4,
        "reward/measuring/odd": 1,
    }
    assert run.samples[9]["metrics"]["measuring/index"] == 9
    assert run.evaluations[0]["eval/reward/measuring/index"] == (1 + 3) / 2
    assert (
        run.evaluations[0]["eval/reward/measuring/mean"] == run.evaluations[0]["eval/reward_mean"]
    )


def test_metrics_are_the_same_after_carry_over_resumes_and_on_three_hosts(
    fake_train, options, tmp_path, monkeypatch
):
    settings = options | CARRYING | {"rollout__agent": measuring}
    whole = fake_train("whole", **settings)
    carried = []
    for step in range(1, 5):
        run = fake_train(**settings | {"run__max_steps": step})
        state = json.loads((run.path / f"checkpoints/{step}/state/metadata").read_text())
        groups = state["collector"]["ready"] + state["collector"]["running"]
        carried += [episode["score"] for group in groups for episode in group["responses"]]
    assert any("metrics" in score for score in carried)
    helpers.assert_identical(run, whole)

    # These hosts are threads, and Orbax may hang if several in one process save at once.
    monkeypatch.setattr("jaxrl.run.saving.Checkpointer.save", lambda *_, **__: None)
    config = parse({}, helpers.settings(**settings))
    with fakes.fake_engine():
        ends = fakes.on_hosts(3, lambda hosts: lifecycle.train(config, tmp_path / "hosts", hosts))
    assert not any(isinstance(end, BaseException) for end in ends)
    assert helpers.Folder(tmp_path / "hosts").metrics == whole.metrics


def test_a_resume_with_an_edited_reward_scores_the_carried_episodes_anew(
    fake_train, options, tmp_path
):
    settings = options | CARRYING | {"rollout__agent": measuring}
    for steps, folder in ((1, "before"), (3, "after")):
        file = tmp_path / folder / "judge.py"
        file.parent.mkdir()
        file.write_text(f"def judge(sample):\n    return {steps}\n")
        changes = {"run__max_steps": steps, "reward__functions": [f"{file}:judge"]}
        run = fake_train(**settings | changes)
    assert run.column("reward/judge/mean") == [1, 3, 3]
