import random

import pytest

from jaxrl.tokenization.tool_calls import find_malformed_call, split_tool_calls

ADD = '{"name": "add", "arguments": {"a": 1}}'
CALL = ("add", {"a": 1})


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (tagged(ADD), "", [CALL]),
        (f"Let me see.\n{tagged(ADD)}\n{tagged(ADD)}", "Let me see.", [CALL, CALL]),
        (f"<tool_call>{ADD}", "", [CALL]),
        (tagged('{"name": "now"}'), "", [("now", {})]),
        (tagged('{"name": "add", "arguments": "{\\"a\\": 1}"}'), "", [CALL]),
        (
            tagged('{"name": "f", "arguments": {"s": "</tool_call><tool_call>"}}'),
            "",
            [("f", {"s": "</tool_call><tool_call>"})],
        ),
        (tagged('{"name": "f", "arguments": {"s": "</think>"}}'), "", [("f", {"s": "</think>"})]),
        (f"<think>{tagged(ADD)}</think>\n{tagged(ADD)}", f"<think>{tagged(ADD)}</think>", [CALL]),
        (f"{tagged('{')}\n{tagged(ADD)}", tagged("{"), [CALL]),
        ('{"name": "add", "parameters": {"a": 1}}', "", [CALL]),
        ('<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1}}', "", [CALL]),
        (f"{ADD}; {ADD}\n", "", [CALL, CALL]),
        ('<function=add>{"a": 1}</function>', "", [CALL]),
        (f"[TOOL_CALLS] [{ADD}, {ADD}]", "", [CALL, CALL]),
        ('Well.[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add{"a": 1}', "Well.", [CALL, CALL]),
        ('[TOOL_CALLS]add[CALL_ID]abc123def[ARGS]{"a": 1}', "", [CALL]),
    ],
)
def test_calls_are_taken_out_of_the_text(reply, text, calls):
    assert split_tool_calls(reply) == (text, calls)


@pytest.mark.parametrize(
    "reply",
    [
        tagged('{"name": "add", "arguments": {"a": 1}'),
        tagged('{"name": "add", "arguments": [1]}'),
        tagged('{"name": 5, "arguments": {}}'),
        tagged('{"name": "add", "arguments": {"a": NaN}}'),
        tagged('{"name": "add", "arguments": {"a": 1e999}}'),
        tagged('{"name": "add", "arguments": {"a": "\\ud800"}}'),
        tagged(f"{ADD} and more"),
        f"[TOOL_CALLS][{ADD}, 5]",
        '[TOOL_CALLS]add[ARGS]{"a":',
        tagged("[" * 100_000),
        '{"name": "add", "parameters": {"a": ',
        "<|python_tag|>add(a=1)",
        "<function=add>one</function>",
    ],
    ids=lambda reply: reply[:60],
)
def test_a_malformed_call_stays_text_and_is_noticed(reply):
    assert split_tool_calls(reply) == (reply, [])
    assert find_malformed_call(reply)


@pytest.mark.parametrize(
    "reply", ["", "42 ", '{"name": "Ada"}', "[1]", f"<think>maybe {tagged(ADD)}", f"See {ADD}"]
)
def test_an_answer_is_no_call(reply):
    assert split_tool_calls(reply) == (reply, [])
    assert not find_malformed_call(reply)


def test_no_mixture_of_fragments_raises_or_loses_an_answer():
    fragments = [
        ADD,
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<function=f>",
        *'{}";x',
    ]
    generator = random.Random(0)
    for _ in range(2000):
        reply = "".join(generator.choices(fragments, k=generator.randint(0, 6)))
        text, calls = split_tool_calls(reply)
        assert calls or text == reply
