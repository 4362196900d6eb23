import asyncio
import functools
import json
import sys
import threading
from typing import Literal

import pytest

import jaxrl
from jaxrl.agents.chat_format import ChatFormat
from jaxrl.agents.history import TokenHistory
from jaxrl.agents.threads import Threads
from jaxrl.types import Turn
from tests.tokenization.chats import HERMES, byte_tokenizer, user


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


async def weather(city: str, unit: Literal["C", "F"] = "C", *, secret: object = None):
    return {"city": city, "unit": unit, "secret": secret}


def fail():
    raise KeyError("broken")


def hang():
    threading.Event().wait(30)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def play(tmp_path):
    """Run the tool loop against a policy that says the given things, and then hits its limit."""

    def play(*replies, tools=(add, weather, fail, hang), timeout_seconds=30):
        tokenizer = byte_tokenizer(tmp_path, HERMES)
        history, turns = TokenHistory(ChatFormat(tokenizer, {}, 9999, pytest.fail)), []

        def submit(request):
            if len(turns) == len(replies):
                return request.answer(jaxrl.LimitReached("no more"))
            opened, text = history.open_turn(request), replies[len(turns)]
            (tokens,) = tokenizer.encode([f"{text}</s>"])
            turns.append(Turn(opened.prompt_tokens, tokens, "stop", opened.observation, text))
            request.answer(history.close_turn(request, turns[-1], len(turns)))

        async def agent():
            asyncio.get_running_loop().set_default_executor(Threads())
            episode = jaxrl.Episode({}, 0, submit, None)
            return await jaxrl.run_tools(episode, messages, tools, timeout_seconds=timeout_seconds)

        messages = [user("Go.")]
        answer = asyncio.run(agent())
        return answer, [m["content"] for m in messages if m["role"] == "tool"], turns

    return play


def test_a_function_becomes_a_schema():
    assert jaxrl.tool_schema(add) == {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Add two numbers.",
            "parameters": {
                "type": "object",
                "properties": {
                    "a": {"type": "integer", "description": "The first."},
                    "b": {"type": "integer", "default": 1},
                },
                "required": ["a"],
            },
        },
    }


def test_a_method_shows_no_self():
    class Shop:
        def buy(self, items: "list[str]"):
            pass

    properties = jaxrl.tool_schema(Shop().buy)["function"]["parameters"]["properties"]
    assert properties == {"items": {"type": "array", "items": {"type": "string"}}}


def unnamed(*values: int):
    pass


def opaque(lock: threading.Event):
    pass


@pytest.mark.parametrize("function", [unnamed, opaque, dict, 5])
def test_what_cannot_be_a_tool_is_refused(function):
    with pytest.raises(jaxrl.InputError, match="tool"):
        jaxrl.tool_schema(function)


def test_the_loop_calls_tools_until_an_answer_and_stays_in_one_sequence(play):
    both = f"{call('add', a=2, b=3)}\n{call('weather', city='Köln')}".replace("\\u00f6", "ö")
    answer, results, turns = play(both, call("add", a="7"), "It is 8.")
    assert answer == "It is 8."
    assert results == ["5", '{"city": "Köln", "unit": "C", "secret": null}', "8"]
    assert '"Add two numbers."' in turns[0].observation
    assert turns[1].continues(turns[0])
    assert turns[2].continues(turns[1])
    assert turns[2].observation == "\n<s>tool\n8</s>\n<s>assistant\n"


def test_what_a_partial_fixes_is_hidden_from_the_model(play):
    tool = functools.partial(weather, secret=7)
    _, results, turns = play(
        call("weather", city="A"), call("weather", city="A", secret=1), "", tools=[tool]
    )
    assert "secret" not in turns[0].observation
    assert json.loads(results[0])["secret"] == 7
    assert results[1].startswith("Error: wrong arguments")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ('<tool_call>{"name": "add", </tool_call>', "must be a JSON object"),
        (call("sub"), "there is no tool sub"),
        (call("add", a="x"), "wrong arguments for add. a: Input should be a valid integer"),
        (call("fail"), "KeyError: 'broken'"),
    ],
)
def test_the_model_hears_of_a_call_that_went_wrong_and_goes_on(play, reply, error):
    answer, (result,), _ = play(reply, "Sorry.")
    assert answer == "Sorry."
    assert error in result


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: next(iter([])), "StopIteration"),
        (lambda: 10**5000, "ValueError"),
        (lambda: b"\xff", "utf-8"),
        (lambda: (1 / 0 for _ in "a"), "division by zero"),
    ],
)
def test_nothing_that_a_tool_raises_or_returns_ends_the_episode(play, action, error):
    @functools.cache
    def run():
        return action()

    answer, (result,), _ = play(call("run"), "Sorry.", tools=[run])
    assert (answer, result[:6]) == ("Sorry.", "Error:")
    assert error in result


def test_a_tool_that_hangs_is_given_up(play):
    answer, results, _ = play(call("hang"), "Sorry.", timeout_seconds=0.05)
    assert (answer, results) == ("Sorry.", ["Error: hang gave no result in 0.05 seconds."])


def test_at_a_limit_a_tools_result_is_never_taken_for_the_answer(play):
    assert play(call("add", a=1))[:2] == (None, ["2"])
    with pytest.raises(jaxrl.LimitReached):
        play()
