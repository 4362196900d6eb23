"""An agent of OpenAI's Agents SDK, with its defaults, and so through the Responses API."""

import pytest

from jaxrl.errors import RunError
from tests.libraries import tiny_calls

tiny_calls.require("agents")

from agents import Agent, OpenAIProvider, RunConfig, RunContextWrapper, Runner, function_tool
from openai import AsyncOpenAI

pytestmark = pytest.mark.usefixtures("shared_programs")


@function_tool
def look_up(context: RunContextWrapper[dict], name: str) -> str:
    """Find the code of a name."""
    context.context["calls"] += 1
    return tiny_calls.look_up_result(context.context["asker"], name)


CLERK = Agent(name="Clerk", instructions="Find the code.", tools=[look_up])
"""All episodes share it, and it knows nothing of jaxrl."""


async def play(episode, provider):
    state = {"asker": episode.sample_index, "calls": 0}
    question = tiny_calls.question(episode)
    settings = {"context": state, "run_config": RunConfig(model_provider=provider)}
    if episode.sample_index % 2:
        result = Runner.run_streamed(CLERK, question, **settings)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(CLERK, question, **settings)
    return tiny_calls.result_of(result.final_output, state["calls"])


async def with_its_own_client(episode):
    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        return await play(episode, OpenAIProvider(openai_client=client))


async def with_the_shared_connections(episode):
    """Given no client, the SDK sends the requests of all episodes through one pool."""
    return await play(episode, OpenAIProvider(base_url=episode.base_url, api_key=episode.api_key))


def test_it_trains_with_tool_calls(train, tmp_path):
    run = train(**tiny_calls.options(tmp_path), rollout__agent=with_its_own_client)
    tiny_calls.assert_trained(run, steps=3)
    tiny_calls.assert_each_episode_is_its_own(run)


def test_episodes_may_share_the_sdks_pool_of_connections(fake_train, tmp_path):
    sizes = {"rollout__prompts_per_step": 3, "rollout__agent": with_the_shared_connections}
    tiny_calls.assert_each_episode_is_its_own(fake_train(**tiny_calls.options(tmp_path) | sizes))


def test_episodes_that_share_one_url_are_told_so(fake_train, tmp_path):
    first = {}

    async def agent(episode):
        provider = OpenAIProvider(base_url=episode.base_url, api_key=episode.api_key)
        return await play(episode, first.setdefault("provider", provider))

    changes = {"rollout__agent": agent, "rollout__agent_timeout_seconds": 2}
    with pytest.raises(RunError, match="give each its own client"):
        fake_train(**tiny_calls.options(tmp_path) | changes)
