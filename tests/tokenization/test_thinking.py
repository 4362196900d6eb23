"""Each family's thinking and turn ends, in prompts, supervised rows and built-in rewards."""

import pytest

from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.built_in import is_tag
from jaxrl.rewards.extraction import final_answers
from jaxrl.tokenization.openings import Openings, render_prompt
from jaxrl.tokenization.turns import chat_turns
from tests.tokenization.chats import CALL, assistant, byte_tokenizer, spelled, user
from tests.tokenization.families import GEMMA_4, GLM

TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")]
RESULT = {"role": "tool", "content": "3"}


def written(tokenizer, *messages):
    return [reply for _, reply in spelled(tokenizer, chat_turns(tokenizer, list(messages), {}))]


@pytest.mark.parametrize(("opening", "closing"), TAGS)
def test_an_answer_in_the_thinking_does_not_count(opening, closing):
    assert final_answers(f"{opening}\\boxed{{1}}{closing}\\boxed{{2}}") == ["2"]
    assert final_answers(f"{opening}\\boxed{{1}}") == []
    assert is_tag(opening.removesuffix("thought\n"), RewardConfig())
    assert is_tag(closing, RewardConfig())


@pytest.mark.parametrize(("opening", "closing"), TAGS)
@pytest.mark.parametrize("is_closed", [False, True])
def test_tags_before_every_reply_belong_to_its_turn(tmp_path, opening, closing, is_closed):
    tags = opening + closing * is_closed
    template = f"{{% for m in messages %}}{{{{ m.content }}}}|{tags}{{% endfor %}}"
    tokenizer = byte_tokenizer(tmp_path, template)
    assert Openings(tokenizer).find("Q", {}, tokenizer.render("Q")) == tags


def test_gemmas_thinking_and_text_are_trained_before_its_call(tmp_path):
    said = "<|channel>thought\nhm\n<channel|>Well."
    messages = [user("Q"), CALL | {"content": said}, RESULT, assistant(said)]
    assert written(GEMMA_4.tokenizer(tmp_path), *messages) == [
        f"{said}<|tool_call>call:add{{a:1}}<tool_call|><|tool_response>",
        "hm\n<channel|>Well.</s>",
    ]


def test_a_prompt_may_end_within_gemmas_thinking(tmp_path):
    begun = "<|channel>thought\nFirst"
    text = render_prompt(GEMMA_4.tokenizer(tmp_path), [user("Q"), assistant(begun)], {})
    assert text == f"<s>user\nQ</s><s>assistant\n{begun}"


def test_glm_is_taught_to_end_a_turn_with_the_token_that_opens_the_next(tmp_path):
    messages = [user("Q"), CALL | {"content": ""}, RESULT, assistant("4")]
    call, answer = written(GLM.tokenizer(tmp_path), *messages)
    assert call.endswith("</tool_call><|observation|>")
    assert answer == "4<|user|>"
