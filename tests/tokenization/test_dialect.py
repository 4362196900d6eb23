"""A template gets roles and tool calls in its own terms."""

import pytest

from jaxrl.tokenization.chat import ChatTemplate
from jaxrl.tokenization.messages import normalize
from tests.helpers import TODAY
from tests.tokenization.chats import CALL, user


def render(body, *messages):
    template = ChatTemplate("{% for m in messages %}" + body + "{% endfor %}", {}, TODAY)
    return template.render(normalize(list(messages)), {})


@pytest.mark.parametrize(
    ("body", "role", "text"),
    [
        ("{{ m.role }}:{{ m.content }}", "developer", "developer:x"),
        ("{{ m.role }}:{{ m.content }}", "observation", "tool:x"),
        ("{{ m.role }}:{{ m.content }}", "critic", "critic:x"),
        ("{{ 'D' + m.content if m.role == 'developer' }}", "developer", "Dx"),
        ("{{ 'O' + m.content if m.role == 'observation' }}", "observation", "Ox"),
        ("{{ 'S' if m.role == 'system' else 'A' }}{{ m.content }}", "developer", "Sx"),
        ("{{ m.content if m.role != 'developer' else raise_exception('no') }}", "developer", "x"),
    ],
)
def test_a_role_stays_where_the_template_has_a_use_for_it(body, role, text):
    assert render(body, {"role": role, "content": "x"}) == text


@pytest.mark.parametrize("arguments", [{"a": "é"}, '{"a":"\\u00e9"}'])
@pytest.mark.parametrize(
    "body",
    [
        "{{ c.function.name }}{{ c.function.arguments | tojson }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
        "{{ c.function.name + c.function.arguments if m.content is none }}",
        "{{ c.name }}{{ c.arguments | tojson }}",
    ],
)
def test_a_call_is_written_as_json_once_whatever_form_the_template_expects(body, arguments):
    call = CALL | {"tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    text = render("{% for c in m.tool_calls %}" + body + "{% endfor %}", user("Q"), call)
    assert text == 'add{"a": "é"}'
