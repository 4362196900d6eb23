"""A format of tool calls that the tiny model hits by chance, and checks of a run that uses it."""

import importlib.util
import itertools
import os

import pytest

TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.name }}{% endfor %}"
    "{{ {'assistant': '</s>', 'tool': '?'}.get(m.role, '=') }}{% endfor %}"
)
MAX_TURNS = 3


def require(*modules, target="test-libraries"):
    """Skip the calling file without these libraries, or fail where they must be there."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            reason = f"needs {module}: make {target}"
            if module in os.environ.get("JAXRL_TEST_NEEDS_LIBRARIES", "").split():
                pytest.fail(reason)
            pytest.skip(reason, allow_module_level=True)


def is_call(text):
    return text.startswith(tuple("abcd13579"))


def parse(text, tools):
    """A call is the argument `name` of the first tool, and nothing else."""
    if not is_call(text):
        return text, []
    return "", [{"name": tools[0]["function"]["name"], "arguments": {"name": text}}]


def options(folder):
    template = folder / "template.jinja"
    template.write_text(TEMPLATE)
    return {
        "model__path": "example:lookup",
        "model__chat_template": str(template),
        "data__train": "example:lookup/train.jsonl",
        "reward__functions": ["exact"],
        "rollout__endpoint": True,
        "rollout__tool_format": f"{__file__}:parse",
        "rollout__max_new_tokens": 3,
        "rollout__max_context_tokens": 64,
        "rollout__max_turns": MAX_TURNS,
        "rollout__limit_reward": -1.0,
        "rollout__agent_timeout_seconds": 60,
        "run__max_steps": 3,
    }


def question(episode):
    return str(episode.sample_index)


def look_up_result(asker, name):
    """A tool's result that tells who called it, and with what."""
    return f"{asker}={len(name)}"


def result_of(answer, calls):
    return {"reward": sum(map(ord, answer)) % 5, "calls": calls}


def assert_each_episode_is_its_own(run):
    """The turns on an episode's record are those of its own question, tools and reward."""
    for sample in run.samples:
        index = sample["sample_index"]
        turns = sample["turns"]
        assert sample["status"] == "trained", sample["failure"]
        assert turns[0]["observation"] == f"{index}="
        for call, turn in itertools.pairwise(turns):
            assert is_call(call["completion"])
            assert turn["continues"]
            result = turn["observation"].removeprefix("</s>")
            assert result == f"{look_up_result(index, call['completion'])}?"
        if is_call(sample["completion"]):
            assert (len(turns), sample["reward"]) == (MAX_TURNS, -1)
        else:
            (calls,) = sample["metrics"].values()
            expected = result_of(sample["completion"], len(turns) - 1)
            assert {"reward": sample["reward"], "calls": calls} == expected
    assert {len(sample["turns"]) for sample in run.samples} >= {1, 2}


def assert_trained(run, steps):
    assert run.summary["step"] == run.metrics[-1]["train/updates"] == steps
    assert min(run.column("train/grad_norm")) > 0
    assert max(run.column("train/logprob_gap_max")) < 1e-4
