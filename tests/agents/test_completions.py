"""Chat and plain completions: stop strings, log-probabilities, token ids and ignored fields."""

import openai
import pytest

from tests.agents.scripted import connected
from tests.agents.test_history import sentencepiece_tokenizer
from tests.tokenization.chats import CHATML, assistant, byte_tokenizer, user

# The client marks plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

IDS = {"return_token_ids": True}


@pytest.fixture
def tokenizer(tmp_path):
    """Its encoder joins "ab", and ">." too. "Ċ" is the byte of a line break."""
    return byte_tokenizer(tmp_path, CHATML, merges=[("a", "b"), (">", "."), (".", "Ċ")])


def chat(client, *messages, **options):
    return client.chat.completions.create(model="any", messages=list(messages), **options)


@pytest.mark.parametrize(
    ("reply", "stop", "shown", "sent_back", "kept"),
    [
        ("<x>", "<x>", "ab", "ab<x>", "ab<x>"),  # The agent puts the stop string back.
        ("<x>", "<x>", "ab", "ab", "ab"),
        ("<x>.", "<x>", "ab", "ab<x>", "ab<x"),  # The last token goes beyond the string.
        (".\nSeen", "\nSeen", "ab.", "ab.", "ab"),  # A token holds the string's start.
        (" \nSeen", "Seen", "ab \n", "ab", "ab"),  # The agent strips the text.
    ],
)
def test_after_a_stop_string_the_next_turn_keeps_the_tokens_of_what_is_sent_back(
    tokenizer, reply, stop, shown, sent_back, kept
):
    messages = [user("x"), assistant(sent_back), user("y")]
    with connected(tokenizer, ["a", "b", reply], "c</s>") as (client, policy):
        (choice,) = chat(client, user("x"), stop=["never", stop]).choices
        chat(client, *messages)
    first, second = policy.turns
    assert (choice.message.content, choice.finish_reason) == (shown, "stop")
    assert first.completion == f"ab{reply}"
    assert tokenizer.decode(second.prompt_tokens) == tokenizer.render(messages)
    sampled = first.prompt_tokens + first.tokens[: len(kept)]
    assert second.prompt_tokens[: len(sampled)] == sampled
    assert second.continues(first) == (kept == first.completion)


def test_a_short_later_reply_does_not_hide_the_one_that_the_agent_chose(tokenizer):
    with connected(tokenizer, ["c", "a", "b", "</s>"], "c", "d</s>") as (client, policy):
        chosen = chat(client, user("x")).choices[0].message
        chat(client, user("x"), max_tokens=1)
        chat(client, user("x"), chosen, user("y"))
    assert policy.turns[2].continues(policy.turns[0])


@pytest.mark.parametrize("is_episode", [False, True])
@pytest.mark.parametrize(("keeps", "text"), [(False, "one <y "), (True, "one <y <x>")])
def test_a_stream_ends_at_the_stop_string_or_with_it(tokenizer, is_episode, keeps, text):
    options = {"stop": "<x>", "stream": True, "extra_body": {"include_stop_str_in_output": keeps}}
    with connected(tokenizer, "one <y <x>.", is_episode=is_episode) as (client, _):
        chunks = chat(client, user("x"), **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


@pytest.mark.parametrize("is_episode", [False, True])
def test_a_chat_gives_logprobs_and_token_ids_whole_or_in_a_stream(tokenizer, is_episode):
    with connected(tokenizer, *["abé</s>"] * 4, is_episode=is_episode) as (client, _):
        plain = chat(client, user("x"))
        whole = chat(client, user("x"), logprobs=True, extra_body=IDS)
        first, *_, last = chat(client, user("x"), logprobs=True, extra_body=IDS, stream=True)
        by_id = chat(client, user("x"), logprobs=True, extra_body={"return_tokens_as_token_ids": 1})
    assert (plain.choices[0].logprobs, plain.choices[0].model_extra) == (None, {})
    prompt, tokens = tokenizer.encode([tokenizer.render("x"), "abé</s>"])
    assert whole.prompt_token_ids == first.prompt_token_ids == prompt
    for choice in (whole.choices[0], last.choices[0]):
        entries = choice.logprobs.content
        assert choice.token_ids == tokens
        assert [(entry.token, entry.logprob) for entry in entries] == [
            ("ab", 0),
            ("", -1),
            ("é", -2),
            ("</s>", -3),
        ]
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "abé</s>"
    names = [entry.token for entry in by_id.choices[0].logprobs.content]
    assert names == [f"token_id:{token}" for token in tokens]


@pytest.mark.parametrize("ending", ["", "</s>"])
@pytest.mark.parametrize("more", ["", " so"])
def test_a_plain_prompt_gets_no_template_and_continues_the_sampled_tokens(tokenizer, ending, more):
    with connected(tokenizer, ["a", "b", "</s>"], "c</s>") as (client, policy):
        (choice,) = client.completions.create(model="any", prompt="<s>x", logprobs=0).choices
        client.completions.create(model="any", prompt=[f"<s>x{choice.text}{ending}{more}"])
    first, second = policy.turns
    assert first.prompt_tokens == tokenizer.encode(["<s>x"])[0]
    assert (choice.text, choice.finish_reason) == ("ab", "stop")
    columns = choice.logprobs
    assert (columns.tokens, columns.token_logprobs) == (["a", "b", "</s>"], [0, -1, -2])
    assert columns.text_offset == [0, 1, 2]
    kept = first.sequence if ending else first.sequence[:-1]
    assert second.prompt_tokens == kept + tokenizer.encode([more])[0]


@pytest.mark.parametrize("is_episode", [False, True])
def test_a_plain_completion_has_the_bos_token_and_the_space_that_sentencepiece_hides(
    tmp_path, is_episode
):
    tokenizer = sentencepiece_tokenizer(tmp_path)
    options = {"model": "any", "prompt": "x", "extra_body": IDS}
    with connected(tokenizer, "yes</s>", "yes</s>", is_episode=is_episode) as (client, _):
        (choice,) = client.completions.create(**options).choices
        client._strict_response_validation = False  # Its type wants a finish reason in each chunk.
        chunks = list(client.completions.create(**options, stream=True))
    assert choice.prompt_token_ids == tokenizer.encode(["<s>"])[0] + tokenizer.encode(["x"])[0]
    assert choice.text == "".join(chunk.choices[0].text for chunk in chunks) == " yes"
    assert chunks[-1].choices[0].token_ids == choice.token_ids


def test_token_ids_go_in_as_they_are(tokenizer):
    a, b, more = tokenizer.encode(["a", "b", "y"])
    with connected(tokenizer, "c</s>", "defg") as (client, policy):
        (choice,) = client.completions.create(model="any", prompt=a + b, extra_body=IDS).choices
        prompt = choice.prompt_token_ids + choice.token_ids + more
        sampling = {"max_tokens": 2, "logprobs": 1, "stop_token_ids": list(tokenizer.stop_ids)}
        url = str(client.base_url).replace("/v1/", "/inference/v1/generate")
        body = {"token_ids": prompt, "sampling_params": sampling}
        (generated,) = client.post(url, body=body, cast_to=object)["choices"]
    first, second = policy.turns
    assert (first.prompt_tokens, second.prompt_tokens) == (a + b, first.sequence + more)
    assert (first.observation, second.observation) == ("ab", "y")
    assert (generated["token_ids"], generated["finish_reason"]) == (second.tokens, "length")
    entries = [(entry["token"], entry["logprob"]) for entry in generated["logprobs"]["content"]]
    assert entries == [(f"token_id:{token}", -n) for n, token in enumerate(second.tokens)]
    assert policy.warnings == []


@pytest.mark.parametrize("is_episode", [False, True])
def test_a_bad_plain_request_is_refused_by_name(tokenizer, is_episode):
    mistakes = [
        ({"prompt": ""}, "prompt must be text or"),
        ({"prompt": [1, True]}, "prompt must be text or"),
        ({"prompt": ["a", "b"]}, "must be one prompt"),
        ({"prompt": [1, -1]}, "the token -1, out of"),
        ({"prompt": [[1, 2**70]]}, "out of the vocabulary"),
        ({"prompt": [1] * 2000}, "The prompt has 2000 tokens"),
        ({"echo": True}, "echo is not supported"),
        ({"best_of": 2}, "best_of must be 1"),
    ]
    with connected(tokenizer, is_episode=is_episode) as (client, _):
        for fields, message in mistakes:
            with pytest.raises(openai.BadRequestError, match=message):
                client.completions.create(model="any", prompt="a", extra_body=fields)


@pytest.mark.parametrize("is_episode", [False, True])
def test_each_ignored_field_gets_one_warning(tokenizer, is_episode):
    harmless = {"temperature": 1, "max_tokens": 9, "user": "me", "presence_penalty": 0, "n": 1}
    harmless |= {"tool_choice": "auto", "response_format": {"type": "text"}, "top_logprobs": 0}
    ignored = {"temperature": 0.5, "max_tokens": 999, "seed": 0, "tool_choice": "required"}
    flood = {f"field{n}": 1 for n in range(100)}
    with connected(tokenizer, *["a</s>"] * 4, is_episode=is_episode) as (client, policy):
        chat(client, user("x"), **harmless)
        assert policy.warnings == []
        for _ in range(2):
            chat(client, user("x"), **ignored)
        names = [warning.split("request's ")[1].split()[0] for warning in policy.warnings]
        assert names == ["temperature;", "max_tokens"] * is_episode + ["seed", "tool_choice"]
        chat(client, user("x"), extra_body=flood)
        assert len(policy.warnings) == 32
