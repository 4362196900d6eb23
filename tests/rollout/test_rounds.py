"""The rounds of episodes, with real agents around a fake sampler."""

import contextlib
import math
import threading
from unittest import mock

import pytest

from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.runner import AgentRunner
from jaxrl.config.schema import RolloutConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.rollout.multi_turn import MultiTurnRollout
from jaxrl.sampler.sequence import SamplingParams
from jaxrl.types import Draw, Group, Prompt, all_trajectories
from tests import fakes, helpers
from tests.agents_for_tests import talk
from tests.tokenization.chats import CHATML, byte_tokenizer, user

GROUP_SIZE = 2
PATIENCE_SECONDS = 60
DRAWS = [Draw(index, 0, index, Prompt("", None, {"prompt": "1"}, [])) for index in range(4)]
NEW_GROUPS = [Group(draw) for draw in DRAWS]
UNBOUNDED = 1000


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("tokenizer"), CHATML)


@pytest.fixture
def open_rollout(tokenizer):
    with contextlib.ExitStack() as stack:

        def open_rollout(function, eager, hosts=None):
            settings = RolloutConfig(agent=f"{helpers.AGENTS}:talk", eager_turns=eager)
            agent = stack.enter_context(contextlib.closing(AgentRunner(settings.agent, settings)))
            agent.function = function
            sampler = object.__new__(fakes.FakeSampler)
            sampler.sizes = mock.Mock(slots=8)
            sampler.replicas = 1
            rollout = MultiTurnRollout(
                sampler=sampler,
                sampling=SamplingParams(key=(0, 0), max_new_tokens=8),
                group_size=GROUP_SIZE,
                hosts=hosts or HostGroup(),
                chat=ChatFormat(tokenizer=tokenizer, arguments={}, context_tokens=900, warn=print),
                agent=agent,
                rewards=mock.Mock(),
                settings=settings,
            )
            rollout.set_params({}, 0)
            return rollout

        yield open_rollout


def outcome(groups):
    return [(episode.turns, episode.score) for episode in all_trajectories(groups)]


@pytest.mark.parametrize("host_count", [1, 3])
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("budget", [1, 3])
def test_each_episode_spends_the_same_budget_across_its_turns(
    open_rollout, budget, eager, host_count
):
    """Every third round ends a collection. Episodes are as in one unbounded round."""
    whole = open_rollout(talk, eager=False).advance(NEW_GROUPS, UNBOUNDED)
    assert all(group.finished for group in whole)
    assert max(len(episode.turns) for episode in all_trajectories(whole)) == 3

    def collect(hosts):
        rollout = open_rollout(talk, eager, hosts)
        running = NEW_GROUPS
        finished = {}
        rounds = 0
        while running:
            rounds += 1
            groups = rollout.advance(running, budget)
            finished |= {group.draw.index: (rounds, group) for group in groups if group.finished}
            running = [group for group in groups if not group.finished]
            if rounds % 3 == 0:
                running = rollout.catch_up(running)
                rollout.set_params({}, rounds // 3)
        return [finished[draw.index] for draw in DRAWS]

    results = fakes.on_hosts(host_count, collect) if host_count > 1 else [collect(None)]
    for result in results:
        rounds, groups = zip(*result, strict=True)
        assert outcome(groups) == outcome(whole)
        longest = [max(len(episode.tokens) for episode in group.trajectories) for group in whole]
        assert list(rounds) == [math.ceil(length / budget) for length in longest]
        for episode in all_trajectories(groups):
            expected = [position // (3 * budget) for position in range(len(episode.tokens))]
            assert episode.fields["policy_versions"].tolist() == expected


@pytest.mark.parametrize("host_count", [1, 2])
@pytest.mark.parametrize("evaluates", [False, True])
def test_an_eager_episode_goes_on_while_the_tools_of_all_others_are_blocked(
    open_rollout, evaluates, host_count
):
    has_ended = threading.Event()

    async def agent(episode):
        await episode.chat([user("1")])
        if episode.sample_index != 3:
            return has_ended.wait(PATIENCE_SECONDS)
        for _ in range(4):
            await episode.chat([user("2")])
        has_ended.set()
        return True

    def rewards(hosts):
        rollout = open_rollout(agent, eager=True, hosts=hosts)
        groups = rollout.complete(DRAWS) if evaluates else rollout.advance(NEW_GROUPS, UNBOUNDED)
        return [reward for group in groups for reward in group.rewards]

    results = fakes.on_hosts(host_count, rewards) if host_count > 1 else [rewards(None)]
    assert results == [[1] * 8] * host_count


def test_an_eager_round_does_not_wait_for_a_tool_whose_group_cannot_finish(open_rollout):
    is_released = threading.Event()

    async def agent(episode):
        assert episode.sample_index or is_released.wait(PATIENCE_SECONDS)
        for _ in range(9):
            await episode.chat([user("1")])

    def lengths(groups):
        return [len(episode.tokens) for episode in all_trajectories(groups)]

    rollout = open_rollout(agent, eager=True)
    groups = rollout.advance(rollout.advance(NEW_GROUPS[:1], 4), 4)
    assert lengths(groups) == [0, 8]
    is_released.set()
    assert lengths(rollout.catch_up(groups)) == [8, 8]


def test_in_lockstep_a_tool_runs_while_others_decode_and_its_turn_waits_for_theirs(
    open_rollout, monkeypatch
):
    tool_has_run = threading.Event()
    submitted = []

    async def agent(episode):
        await episode.chat([user("1")])
        tool_has_run.set()
        await episode.chat([user("2")])
        return 1

    def submit(sampler, requests):
        submitted.append([(request.sample_index, request.turn) for request in requests])
        sampler._requests += requests

    def step(sampler):
        request = sampler._requests.pop(0)
        assert request.sample_index == 0 or tool_has_run.wait(PATIENCE_SECONDS)
        return [sampler._output(request)]

    monkeypatch.setattr(fakes.FakeSampler, "submit", submit)
    monkeypatch.setattr(fakes.FakeSampler, "step", step)
    open_rollout(agent, eager=False).advance(NEW_GROUPS[:2], UNBOUNDED)
    assert submitted == [[(index, turn) for index in range(4)] for turn in range(2)]


@pytest.mark.parametrize(
    ("changes", "round_tokens"),
    [
        ({}, 16 * 64),
        ({"rollout__round_tokens": 5}, 16 * 64),
        ({"rollout__prompts_in_flight": 9, "rollout__round_tokens": 5}, 5),
        ({"rollout__prompts_in_flight": 9, "rollout__max_turns": 4}, 16),
        ({"rollout__prompts_in_flight": 9, "rollout__max_turns": 200}, 64),
    ],
)
def test_only_asynchronous_episodes_have_rounds_shorter_than_an_episode(changes, round_tokens):
    config = helpers.resolved(**helpers.agent("talk"), rollout__max_new_tokens=64, **changes)
    assert config.rollout.round_tokens == round_tokens
