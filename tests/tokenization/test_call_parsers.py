import json
import random
from typing import get_args

import pytest

from jaxrl.config.schema import ToolFormatName
from jaxrl.tokenization.tool_calls import FORMATS, find_malformed_call, split_tool_calls

Q = '<|"|>'


def qwen(**texts):
    inner = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>"


def glm(**texts):
    pairs = (
        f"<arg_key>{key}</arg_key><arg_value>{text}</arg_value>" for key, text in texts.items()
    )
    return f"<tool_call>f\n{''.join(pairs)}</tool_call>"


def gemma(members):
    return f"<|tool_call>call:f{{{members}}}<tool_call|>"


def olmo(calls):
    return f"<function_calls>{calls}</function_calls>"


def test_the_setting_takes_the_name_of_each_format():
    assert set(get_args(ToolFormatName)) == set(FORMATS)


@pytest.mark.parametrize(
    ("name", "call", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', {"a": 1}),
        ("llama3", '<function=f>{"a": 1}</function>', {"a": 1}),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": "</think>[/THINK]"}', {"a": "</think>[/THINK]"}),
        ("phi4", '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|>', {"a": 1}),
        ("phi4", 'functools[{"name": "f", "arguments": {}}]', {}),
        ("qwen3_xml", qwen(), {}),
        (
            "qwen3_xml",
            qwen(a="\n x < y\n", b="</function>"),
            {"a": "\n x < y\n", "b": "</function>"},
        ),
        ("qwen3_xml", "<function=f><parameter=a>1</parameter></function>", {"a": 1}),
        ("glm45", glm(), {}),
        ("glm45", glm(a="\n</tool_call>", b="[1]"), {"a": "\n</tool_call>", "b": [1]}),
        ("gemma4", gemma(""), {}),
        ("gemma4", gemma(f'a:{Q}"\\n{{b:None,<tool_call|>{Q}'), {"a": '"\\n{b:None,<tool_call|>'}),
        (
            "gemma4",
            gemma(f"a b:[-1.5e3,true,None], c:{{d:null,{Q}e{Q}:[{{f:{Q}{Q}}}]}}"),
            {"a b": [-1500, True, None], "c": {"d": None, "e": [{"f": ""}]}},
        ),
        ("olmo3", olmo("f()"), {}),
        (
            "olmo3",
            olmo('f(from="a=1)\\n", b={"c": [null]})'),
            {"from": "a=1)\n", "b": {"c": [None]}},
        ),
        ("olmo3", olmo("f(a='it\\'s \"True\"', b=True)"), {"a": 'it\'s "True"', "b": True}),
    ],
)
def test_calls_are_taken_out_of_the_text(name, call, arguments):
    reply = f"Well.{call}\n{call}"
    assert split_tool_calls(reply, FORMATS[name]) == ("Well.", [("f", arguments)] * 2)


def test_olmo_writes_several_calls_in_one_block():
    _, calls = split_tool_calls(olmo("get-time()\nmath.add(a=1)"), FORMATS["olmo3"])
    assert calls == [("get-time", {}), ("math.add", {"a": 1})]


@pytest.mark.parametrize(("name", "write"), [("qwen3_xml", qwen), ("glm45", glm)])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *[({"type": "string"}, text, text) for text in ("12", "null", "True", '"a"', "[1]", "")],
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": "True"}', {"a": "True"}),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({"type": {"no": "schema"}, "anyOf": 5, "$ref": []}, "12", 12),
        (True, "a", "a"),
    ],
)
def test_a_value_without_quotes_gets_its_type_from_the_schema(name, write, schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}
    tools = [{"name": "other"}, {"function": {"name": "f", "parameters": parameters}}]
    _, (call,) = split_tool_calls(write(a=text), FORMATS[name], tools)
    assert json.dumps(call.arguments) == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("phi4", '<|tool_call|>[{"name": "f"}, 5]<|/tool_call|>'),
        ("qwen3_xml", qwen(a=1, b=2).replace("</parameter>", "", 1)),
        ("qwen3_xml", qwen(a=1)[:-20]),
        ("qwen3_xml", qwen(a="1e999")),
        ("glm45", glm(a=1, b=2).replace("</arg_value>", "", 1)),
        ("glm45", "<tool_call>f(a=1)</tool_call>"),
        ("gemma4", gemma("a:word")),
        ("gemma4", gemma(f"a:{Q}open")),
        ("gemma4", gemma("a:" + "[" * 5000 + "]" * 5000)),
        ("olmo3", olmo("f(1)")),
        ("olmo3", olmo("f(a=1)\ng(a=os.name)")),
        ("olmo3", olmo('f(a="\\ud800")')),
    ],
    ids=lambda value: value[:50],
)
def test_a_malformed_call_stays_text_and_is_noticed(name, reply):
    assert split_tool_calls(reply, FORMATS[name]) == (reply, [])
    assert find_malformed_call(reply, FORMATS[name])


@pytest.mark.parametrize(
    ("opening", "closing"), [("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")]
)
def test_calls_count_only_after_the_thinking(opening, closing):
    thought = opening + gemma("a:1")
    gemma4 = FORMATS["gemma4"]
    assert split_tool_calls(thought, gemma4) == (thought, [])
    assert not find_malformed_call(thought, gemma4)
    reply = thought + closing + gemma("a:2")
    assert split_tool_calls(reply, gemma4) == (thought + closing, [("f", {"a": 2})])


FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "</function>",
        "<parameter=a>",
        "</parameter>",
    ),
    *("<tool_call>f", "<arg_key>a</arg_key><arg_value>", "</arg_value>", "<|tool_call>call:f{", Q),
    *("}<tool_call|>", "<function_calls>f(", "a=", "[TOOL_CALLS]", "<|tool_call|>", "</think>"),
    *"\"'\\[]{}(),:1 \n",
]


@pytest.mark.parametrize("name", FORMATS)
def test_no_mixture_of_fragments_raises_or_loses_an_answer(name):
    generator = random.Random(0)
    for _ in range(3000):
        reply = "".join(generator.choices(FRAGMENTS, k=generator.randint(0, 8)))
        text, calls = split_tool_calls(reply, FORMATS[name])
        assert calls or text == reply


def test_the_json_decoder_reads_each_character_of_many_malformed_calls_about_once(monkeypatch):
    lengths = []
    decode = json.JSONDecoder.raw_decode

    def counting(decoder, text, idx=0):
        lengths.append(len(text))
        return decode(decoder, text, idx)

    monkeypatch.setattr(json.JSONDecoder, "raw_decode", counting)
    reply = '<tool_call>["[TOOL_CALLS]["' * 1000
    assert split_tool_calls(reply) == (reply, [])
    assert 0 < sum(lengths) < 4 * len(reply)
