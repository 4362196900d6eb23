"""For each family, a short template that lays out calls, results and thinking as its own does."""

from typing import NamedTuple

from tests.tokenization.chats import byte_tokenizer


class Family(NamedTuple):
    template: str
    reply: str
    """A response that calls `find` with the code @ and n = 3, up to its stop token."""
    special: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()

    def tokenizer(self, folder):
        return byte_tokenizer(folder, self.template, special=self.special, stops=self.stops)


def _turns(assistant, tools="{% if tools %}<s>system\n{{ tools | tojson }}</s>{% endif %}", cue=""):
    return (
        tools + "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{assistant}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n" + cue + "{% endif %}"
    )


_EACH_CALL = "{% for c in m.tool_calls %}"
_EACH_ARGUMENT = "{% for key, value in c.function.arguments.items() %}"
_JSON_CALL = '{"name": "find", "arguments": {"code": "@", "n": 3}}'

QWEN_3_5 = Family(
    template=_turns(
        "<think>\n{{ m.content.split('<think>\\n')[-1] }}" + _EACH_CALL + "{{ '\\n' }}<tool_call>\n"
        "<function={{ c.function.name }}>\n" + _EACH_ARGUMENT + "<parameter={{ key }}>\n"
        "{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}",
        cue="<think>\n",
    ),
    reply="hm</think>\n<tool_call>\n<function=find>\n<parameter=code>\n@\n</parameter>\n"
    "<parameter=n>\n3\n</parameter>\n</function>\n</tool_call></s>",
)
# No token closes a turn. The one that opens the next ends the sampling.
GLM = Family(
    template="{% if tools %}<|system|>{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{{ '<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>' }}{{ m.content }}"
    + _EACH_CALL
    + "<tool_call>{{ c.function.name }}\n"
    + _EACH_ARGUMENT
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>"
    "{% endfor %}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
    reply="<think>hm</think><tool_call>find\n<arg_key>code</arg_key>\n<arg_value>@</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n</tool_call><|observation|>",
    special=("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    stops=("<|user|>",),
)
# Results stand within the model's turn, and only after a call. Its text comes behind them, without
# any thinking. After a result, the prompt opens the thinking.
GEMMA_4 = Family(
    template="""{% if tools %}<s>system {{ tools | tojson }}</s>{% endif %}
{% set state = namespace(in_turn=false) %}
{% for m in messages %}
{% if m.role != 'tool' %}
{% set results = messages[loop.index:loop.index + m.tool_calls | length] %}
{% set text = m.content.split('<|channel>')[0] + m.content.partition('<channel|>')[2] %}
{{ '<s>' + m.role + '\\n' if not state.in_turn }}
{{- '<|channel>thought\\n' + m.reasoning_content + '\\n<channel|>' if m.reasoning_content }}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{
{%- for key, value in c.function.arguments.items() %}{{ ',' if not loop.first }}{{ key }}:
{{- '<|"|>' + value + '<|"|>' if value is string else value }}{% endfor %}}<tool_call|>
{%- endfor %}
{% for r in results %}<|tool_response>{{ r.content }}<tool_response|>{% endfor %}
{% set goes_on = m.role == 'assistant' and not loop.last and loop.nextitem.role == m.role %}
{% set state.in_turn = goes_on or m.tool_calls is defined and not text %}
{{ text }}{{ '<|tool_response>' if m.tool_calls and not results }}
{{- '</s>' if not state.in_turn -}}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}
{{ '<|channel>thought\\n' if state.in_turn else '<s>assistant\\n' -}}
{% endif %}""",
    reply='<|channel>thought\nhm\n<channel|>Well.<|tool_call>call:find{code:<|"|>@<|"|>,n:3}'
    "<tool_call|><|tool_response>",
    special=(
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        *("<|tool_response>", "<tool_response|>"),
    ),
)
_MISTRAL = (
    "[TOOLS]{{ tools | tojson }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ m.content }}CALLS</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}"
    "{{ m.content }}{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
_MISTRAL_TOKENS = ("[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[THINK]", "[/THINK]")
MISTRAL_LIST = Family(
    template=_MISTRAL.replace(
        "CALLS",
        _EACH_CALL + "[TOOL_CALLS]{{ [dict(c.function, id=c.id)] | tojson }}{% endfor %}",
    ),
    reply=f'[TOOL_CALLS][{_JSON_CALL[:-1]}, "id": "abcdefgh#"}}]</s>',
    special=_MISTRAL_TOKENS,
)
MISTRAL_NAMED = Family(
    template=_MISTRAL.replace(
        "CALLS",
        _EACH_CALL + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    reply='[THINK]hm[/THINK][TOOL_CALLS]find[CALL_ID]abcdefgh#[ARGS]{"code": "@", "n": 3}</s>',
    special=_MISTRAL_TOKENS,
)
# The prompt opens the thinking, and an earlier reply is written as it is given.
OLMO_3 = Family(
    template=_turns(
        "{{ m.content }}"
        + _EACH_CALL
        + "<function_calls>{{ c.function.name }}("
        + _EACH_ARGUMENT
        + "{{ ', ' if not loop.first }}{{ key }}={{ value | tojson }}{% endfor %})"
        "</function_calls>{% endfor %}",
        cue="<think>",
    ),
    reply='hm</think><function_calls>find(code="@", n=3)</function_calls></s>',
)
# These two write no calls, and Phi's takes the tools from the system message.
SMOLLM_3 = Family(
    template=_turns("{{ m.content }}"), reply=f"<tool_call>{_JSON_CALL}</tool_call></s>"
)
PHI_4 = Family(
    template=_turns("{{ m.content }}", tools="{{ messages[0].tools }}"),
    reply=f"<|tool_call|>[{_JSON_CALL}]<|/tool_call|></s>",
    special=("<|tool_call|>", "<|/tool_call|>"),
)

FAMILIES = {
    "qwen3.5": QWEN_3_5,
    "glm": GLM,
    "gemma4": GEMMA_4,
    "mistral list": MISTRAL_LIST,
    "mistral named": MISTRAL_NAMED,
    "olmo3": OLMO_3,
    "smollm3": SMOLLM_3,
    "phi4": PHI_4,
}
