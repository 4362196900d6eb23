"""The time in which the sampler waits, and what a run says of it."""

import time

import pytest

from jaxrl.config.schema import RolloutConfig
from jaxrl.metrics.progress import Progress
from jaxrl.rollout import scoring
from jaxrl.rollout.agent_pool import AgentPool
from jaxrl.run import warnings
from jaxrl.types import TokenCounts
from tests import helpers
from tests.run import test_episode_rewards
from tests.run.test_episodes import options_for

HOUR = 3600


@pytest.mark.parametrize(
    ("waited", "step_seconds", "eager", "setting"),
    [
        ({"rewards": 3.1}, 10, False, "reward.workers_per_host"),
        ({"agents": 3.1}, 10, False, "rollout.eager_turns"),
        ({"agents": 3.1}, 10, True, "rollout.prompts_in_flight"),
        ({"agents": 2.9}, 10, False, None),
        ({"rewards": 0.01}, 0.02, False, None),
    ],
)
def test_a_long_wait_is_named_with_its_remedy(capsys, waited, step_seconds, eager, setting):
    counts = TokenCounts(wait_seconds=waited)
    settings = RolloutConfig(eager_turns=eager)
    warnings.warn_of_waiting(Progress(enabled=True), settings, counts, step_seconds)
    said = capsys.readouterr().err
    assert setting in said if setting else not said


@pytest.mark.parametrize(
    ("cause", "owner", "name", "scores"),
    [
        ("agents", AgentPool, "_poll", False),
        ("agents", AgentPool, "_poll", True),
        ("rewards", scoring, "wait", True),
    ],
)
def test_a_run_logs_its_waits_and_warns_once(
    fake_train, tmp_path, monkeypatch, capsys, cause, owner, name, scores
):
    """Each wait moves the clock on by an hour."""
    real_clock = time.perf_counter
    real_wait = getattr(owner, name)
    waits = []

    def wait(subject, timeout):
        waits.extend([HOUR] if timeout else [])
        return real_wait(subject, timeout)

    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + sum(waits))
    monkeypatch.setattr(owner, name, wait)
    options = options_for(tmp_path / "model") if cause == "agents" else {}
    if options and scores:
        options["rollout__agent"] = test_episode_rewards.scoring
    run = fake_train(**options)
    logged = [step["perf/wait_seconds"] for step in helpers.read_lines(run.path / "metrics.jsonl")]
    assert min(logged) >= HOUR
    assert sum(logged) // HOUR == len(waits)
    said = capsys.readouterr().err
    assert said.count("the devices waited") == said.count(f"the devices waited for {cause}") == 1
    assert ("raise reward.workers_per_host" in said) == scores
