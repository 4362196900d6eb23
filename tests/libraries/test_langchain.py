"""An agent of LangChain, through Chat Completions and through the Responses API."""

import pytest

from tests.libraries import tiny_calls

tiny_calls.require("langchain", "langchain_openai")

from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI

pytestmark = pytest.mark.usefixtures("shared_programs")


@tool
def look_up(name: str, runtime: ToolRuntime[str]) -> str:
    """Find the code of a name."""
    return tiny_calls.look_up_result(runtime.context, name)


def clerk(model):
    """It knows nothing of jaxrl."""
    return create_agent(model, tools=[look_up], system_prompt="Find the code.", context_schema=str)


def agent_with(*ways):
    """An agent whose episodes take turns at these settings of the model."""

    async def agent(episode):
        index = episode.sample_index
        address = {"base_url": episode.base_url, "api_key": episode.api_key}
        graph = clerk(ChatOpenAI(model="policy", **address, **ways[index % len(ways)]))
        messages = [{"role": "user", "content": tiny_calls.question(episode)}]
        messages = (await graph.ainvoke({"messages": messages}, context=str(index)))["messages"]
        calls = sum(message.type == "tool" for message in messages)
        return tiny_calls.result_of(messages[-1].text, calls)

    return agent


def test_it_trains_with_tool_calls(train, tmp_path):
    run = train(**tiny_calls.options(tmp_path), rollout__agent=agent_with({}))
    tiny_calls.assert_trained(run, steps=3)
    tiny_calls.assert_each_episode_is_its_own(run)


def test_streams_and_the_responses_api_give_the_same_episodes(fake_train, tmp_path):
    streams = {"streaming": True}
    responses = {"use_responses_api": True}
    agent = agent_with(streams, responses, streams | responses)
    run = fake_train(**tiny_calls.options(tmp_path), rollout__agent=agent)
    tiny_calls.assert_each_episode_is_its_own(run)


def test_a_plain_function_may_invoke_it(fake_train, tmp_path):
    def agent(episode):
        model = ChatOpenAI(model="policy", base_url=episode.base_url, api_key=episode.api_key)
        messages = [{"role": "user", "content": tiny_calls.question(episode)}]
        state = clerk(model).invoke({"messages": messages}, context=str(episode.sample_index))
        return tiny_calls.result_of(state["messages"][-1].text, len(state["messages"]) // 2 - 1)

    run = fake_train(**tiny_calls.options(tmp_path), rollout__agent=agent)
    tiny_calls.assert_each_episode_is_its_own(run)
