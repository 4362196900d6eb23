"""One agent against a made-up policy: its limits, its failures, and its replay."""

import asyncio
import contextlib
import json
import sys
import threading
import time
import urllib.request
from dataclasses import replace

import numpy as np
import pytest

import jaxrl
from jaxrl.agents import threads
from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.requests import Ended
from jaxrl.agents.runner import AgentRunner, EpisodeThread
from jaxrl.config.schema import RolloutConfig
from jaxrl.rollout.replay import EpisodeLimits, EpisodeReplay
from jaxrl.types import Draw, Prompt
from tests.helpers import AGENTS
from tests.tokenization.chats import CHATML, byte_tokenizer, user

DRAW = Draw(0, 0, 0, Prompt("", None, {"n": [1]}, []))


@pytest.fixture
def play(tmp_path):
    """Gives the last event, the record, and how many turns were sampled: "0", "1" and so on."""
    tokenizer = byte_tokenizer(tmp_path, CHATML)
    agents = []

    def play(function, record=(), sampling=lambda: None, reason="stop", **changes):
        settings = RolloutConfig(agent=f"{AGENTS}:talk", max_context_tokens=200, **changes)
        agent = AgentRunner(settings.agent, settings)
        agent.function = function
        agents.append(agent)
        chat = ChatFormat(tokenizer=tokenizer, arguments={}, context_tokens=200, warn=pytest.fail)
        limits = EpisodeLimits(
            max_turns=settings.max_turns,
            max_new_tokens=settings.max_new_tokens,
            max_context_tokens=200,
        )
        replay = EpisodeReplay(7, EpisodeThread(agent, DRAW, 7), TokenHistory(chat), limits)
        record = list(record)
        sampled = 0
        while True:
            event = replay.advance(record, -np.arange(99.0), 0.01)
            if event and event.score:
                return event, record[: event.kept_turns], sampled
            if event:
                sampling()
                sampled += 1
                text = str(event.kept_turns)
                (tokens,) = tokenizer.encode([f"{text}</s>"])
                turn = replace(event.opened, tokens=tokens, stop_reason=reason, completion=text)
                record = [*record[: event.kept_turns], turn]

    yield play
    for agent in agents:
        agent.close()


def asking(*texts):
    async def agent(episode):
        messages = []
        for text in texts:
            messages.append(user(text))
            messages.append(await episode.chat(messages))
        return 1

    return agent


def after_a_turn(action):
    async def agent(episode):
        await episode.chat([user("a")])
        result = action(episode)
        return await result if asyncio.iscoroutine(result) else result

    return agent


@pytest.mark.parametrize(
    ("action", "reward", "failure"),
    [
        (lambda episode: episode.sample_index + episode.row["n"][0], 8, None),
        (lambda episode: True, 1, None),
        (lambda episode: None, None, "returned None"),
        (lambda episode: "1", None, "returned '1'"),
        (lambda episode: float("nan"), None, "returned nan"),
        (lambda episode: 1 / 0, None, "ZeroDivisionError"),
        (lambda episode: sys.exit(3), None, "SystemExit: 3"),
        (lambda episode: episode.base_url, None, "only with rollout.endpoint"),
        (lambda episode: episode.chat("hello"), None, "messages must be a list"),
        (lambda episode: episode.chat([user("x" * 200)]), None, "max_context_tokens=200"),
    ],
)
def test_an_episode_ends_with_a_reward_or_a_reason(play, action, reward, failure):
    event, record, _ = play(after_a_turn(action))
    assert (event.score.reward, len(record)) == (reward, 1)
    assert failure in event.score.failure if failure else event.score.correct


def test_an_agent_that_never_asks_is_unscored(play):
    assert "without a reply" in play(lambda episode: 1.0)[0].score.failure


def test_an_agent_may_catch_a_limit_and_still_give_a_reward(play):
    async def agent(episode):
        try:
            await asking(*"abcd")(episode)
        except jaxrl.LimitReached:
            return 0.5

    event, record, _ = play(agent, max_turns=3)
    assert (event.score.reward, event.hit_limit, len(record)) == (0.5, True, 3)


def test_an_agent_that_tries_again_for_ever_is_ended(play):
    async def agent(episode):
        while True:
            await asyncio.gather(episode.chat([user("x")]), return_exceptions=True)
            await asyncio.sleep(0)

    assert "keeps asking in vain" in play(agent, max_turns=1)[0].score.failure


def spin(_):
    while True:
        pass


@pytest.mark.parametrize(
    "hang",
    [
        lambda _: asyncio.sleep(1e6),
        lambda _: asyncio.to_thread(spin, None),
        lambda _: [time.sleep(0.01) for _ in iter(int, 1)],
        spin,
    ],
)
def test_an_agent_that_hangs_is_unscored_and_leaves_no_thread(play, hang, monkeypatch):
    monkeypatch.setattr(threads, "GRACE_SECONDS", 0.05)
    before = set(threading.enumerate())
    event, *_ = play(after_a_turn(hang), agent_timeout_seconds=0.2)
    assert event.score.failure == "no reward in rollout.agent_timeout_seconds=0.2"
    deadline = time.monotonic() + 60
    while set(threading.enumerate()) - before:  # A thread that is just starting cannot be joined.
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_waiting_for_the_policy_costs_an_agent_no_time(play, monkeypatch):
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    event, *_ = play(
        asking(*"abc"), sampling=lambda: skipped.append(1000), agent_timeout_seconds=99
    )
    assert event.score.reward == 1


def test_a_stall_of_the_whole_process_costs_an_agent_no_time(play, monkeypatch):
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    event, *_ = play(after_a_turn(lambda _: skipped.append(1000) or 1), agent_timeout_seconds=99)
    assert event.score.reward == 1


def test_questions_asked_at_once_are_answered_in_their_order(play):
    async def agent(episode):
        replies = await asyncio.gather(*(episode.chat([user(text)]) for text in "abc"))
        return int("".join(reply["content"] for reply in replies))

    assert play(agent)[0].score.reward == 12


@pytest.mark.parametrize(("texts", "reward"), [("a", 10), ("ab", 101), ("abc", 1012)])
def test_questions_sent_again_after_a_timeout_are_sampled_once(play, texts, reward):
    sampling, gave_up = threading.Event(), threading.Event()

    async def agent(episode):
        def ask():
            return [asyncio.create_task(episode.chat([user(text)])) for text in texts]

        first = ask()
        await asyncio.to_thread(sampling.wait)
        for task in first:
            task.cancel()
        await asyncio.wait(first)
        gave_up.set()
        return int("1" + "".join(reply["content"] for reply in await asyncio.gather(*ask())))

    event, _, sampled = play(agent, sampling=lambda: (sampling.set(), gave_up.wait(60)))
    assert (event.score.reward, sampled) == (reward, len(texts))


def test_a_finished_episode_takes_no_question(play):
    kept = []
    play(after_a_turn(kept.append))
    with pytest.raises(Ended):
        asyncio.run(kept[0].chat([user("a")]))


@pytest.mark.parametrize(
    ("texts", "limits", "sampled"),
    [
        ("abc", {}, 0),
        ("abcd", {}, 1),
        ("axc", {}, 2),
        ("a", {}, 0),
        ("abc", {"max_new_tokens": 2}, 0),
    ],
)
def test_a_replay_keeps_the_replies_for_as_long_as_the_agent_asks_the_same(
    play, texts, limits, sampled
):
    _, record, _ = play(asking(*"abc"))
    assert play(asking(*texts), record, **limits)[1:] == (play(asking(*texts))[1], sampled)


def posting(*bodies):
    """An agent whose reward is the sum of the log-probabilities of its last reply."""

    def agent(episode):
        headers = {"Authorization": f"Bearer {episode.api_key}"}
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for body in bodies:
            data = json.dumps({"prompt": "a", "logprobs": 0} | body).encode()
            request = urllib.request.Request(f"{episode.base_url}/completions", data, headers)
            with client.open(request) as reply:
                (choice,) = json.load(reply)["choices"]
        return sum(choice["logprobs"]["token_logprobs"])

    return agent


@pytest.mark.parametrize(
    ("reason", "first", "then", "sampled"),
    [
        ("stop", {"stop": "x"}, {"stop": "x"}, 0),
        ("stop", {}, {"stop": "x"}, 1),
        ("stop", {"max_tokens": 5}, {"max_tokens": 2}, 0),
        ("stop", {}, {"max_tokens": 999}, 0),
        ("length", {"max_tokens": 2}, {"max_tokens": 2}, 0),
    ],
)
def test_a_replay_keeps_a_reply_only_if_the_request_would_end_it_alike(
    play, reason, first, then, sampled
):
    _, record, _ = play(posting(first, first), reason=reason, endpoint=True)
    event, _, count = play(posting(first, then), record, reason=reason, endpoint=True)
    assert (count, event.score.reward) == (sampled, -2 - 3)


def test_run_tools_takes_no_reply_that_was_cut_off_for_an_answer(play):
    async def agent(episode):
        assert episode.finish_reason is None
        answer = await jaxrl.run_tools(episode, [user("a")], [])
        return {("0", "stop"): 1, (None, "length"): 2}[answer, episode.finish_reason]

    assert play(agent)[0].score.reward == 1
    assert play(agent, reason="length", max_new_tokens=2)[0].score.reward == 2


async def wraps_the_limit(episode):
    try:
        await asking("a", "b")(episode)
    except jaxrl.LimitReached as error:
        raise RuntimeError(f"too long: {error}") from None


async def asks_in_a_task_group(episode):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(asking("a", "b")(episode))


async def never_gives_up(episode):
    while True:
        with contextlib.suppress(jaxrl.LimitReached):
            await episode.chat([user("a")])


async def fails_after_the_limit(episode):
    with contextlib.suppress(jaxrl.LimitReached):
        await asking("a", "b")(episode)
    return 1 / 0


async def asks_over_http(episode):
    body = json.dumps({"messages": [user("a")]}).encode()
    headers = {"Authorization": f"Bearer {episode.api_key}"}
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        client.open(urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers))


@pytest.mark.parametrize(
    ("agent", "settings", "reward"),
    [
        (asking("a", "b"), {}, -0.5),
        (asking("a", "b" * 300), {"max_turns": 9}, -0.5),
        (wraps_the_limit, {}, -0.5),
        (asks_in_a_task_group, {}, -0.5),
        (never_gives_up, {}, -0.5),
        (asks_over_http, {"endpoint": True}, -0.5),
        (asking("a"), {}, 1),
        (asking("a" * 300), {}, None),
        (fails_after_the_limit, {}, None),
        (asking("a", "b"), {"limit_reward": None}, None),
    ],
)
def test_an_episode_that_a_limit_ends_gets_the_limit_reward(play, agent, settings, reward):
    event, _, _ = play(agent, **{"max_turns": 1, "limit_reward": -0.5} | settings)
    assert event.score.reward == reward
    assert reward is not None or "raised" in event.score.failure
