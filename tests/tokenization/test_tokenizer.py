import io
import json

import pytest
import sentencepiece
import tokenizers

from jaxrl.errors import InputError
from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}yes"


def make(folder, kind, bos=True, **settings):
    if kind == "json":
        vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "hi": 3, "yes": 4}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.add_special_tokens(["<s>", "</s>"])
        tokenizer.enable_truncation(2)
        if bos:
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
            )
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["hi yes, say hi to the sky"] * 9),
            model_writer=model,
            model_type="bpe",
            vocab_size=285,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        settings["add_bos_token"] = bos
    settings |= {"bos_token": "<s>" if bos else "", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder, TODAY)


def ids(tokenizer, prompt):
    return tokenizer.encode([tokenizer.render(prompt)])[0]


@pytest.mark.parametrize("kind", ["json", "sentencepiece"])
@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize("bos", [True, False])
def test_a_prompt_has_one_bos_on_a_model_that_has_one(tmp_path, kind, template, bos):
    tokens = ids(make(tmp_path, kind, bos, chat_template=template), "hi")
    assert tokens.count(1) == bos == (tokens[0] == 1)
    assert tokens.count(2) == bool(template)


def test_a_truncation_stored_in_the_tokenizer_cuts_nothing(tmp_path):
    assert ids(make(tmp_path, "json"), "hi yes hi yes") == [1, 3, 4, 3, 4]


def test_the_stop_set_joins_all_three_files(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    assert make(tmp_path, "json").stop_ids == (0, 2, 3, 4)


def test_sentencepiece_knows_added_tokens_and_decodes_what_it_encoded(tmp_path):
    added = {"285": {"content": "<|end|>"}}
    tokenizer = make(tmp_path, "sentencepiece", added_tokens_decoder=added)
    tokens = ids(tokenizer, "hi é<|end|> yes")
    assert (tokenizer.size, tokens.count(285)) == (286, 1)
    assert tokenizer.decode(tokens[1:]).strip() == "hi é<|end|> yes"


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_agrees_with_transformers(tmp_path, legacy):
    transformers = pytest.importorskip("transformers")
    ours = make(tmp_path, "sentencepiece", chat_template=TEMPLATE, legacy=legacy)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "</s>"}))
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "say hi to é"}]
    assert ids(ours, chat) == theirs.apply_chat_template(chat)["input_ids"]


def test_smollm2_agrees_with_transformers(smollm2):
    # AutoTokenizer would rebuild the pre-tokenizer without the digit rule in tokenizer.json.
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(smollm2)
    text = "Wie viel ist  12 + 7? 🙂\n"
    chat = [{"role": "user", "content": text}]
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids(Tokenizer(smollm2, TODAY), text) == expected


def test_a_template_sees_the_runs_date_and_treats_content_as_text(tmp_path):
    template = (
        "{{ strftime_now('%Y') }}{% generation %}{{ messages[0].content }}{% endgeneration %}"
    )
    assert make(tmp_path, "json", chat_template=template).render("{{ 1 }}<") == "2026{{ 1 }}<"


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages.pop() }}"])
def test_a_template_that_refuses_or_leaves_its_sandbox_is_an_input_error(tmp_path, template):
    with pytest.raises(InputError, match="chat template rejects"):
        make(tmp_path, "json", chat_template=template).render("hi")


WITH_TOOLS = """
{%- set state = namespace(turns=0) %}
{% for tool in tools %}
    {{- tool | tojson(indent=2) }}{{ tool | tojson }}
    {% if loop.index == 2 %}{% break %}{% endif %}
{% endfor %}
{% for message in messages %}{% set state.turns = state.turns + 1 %}
    {{ bos_token }}{{ message.content | trim }}
    {{ message.tool_calls | tojson if message.tool_calls }}
{% endfor %}
{%- if add_generation_prompt %}{{ state.turns }}{% endif %}
{%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}
"""


@pytest.mark.parametrize("has_tools", [False, True])
def test_templates_with_tools_and_arguments_render_as_in_transformers(tmp_path, has_tools):
    transformers = pytest.importorskip("transformers")
    named = {"default": TEMPLATE + "{{ enable_thinking }}", "tool_use": WITH_TOOLS}
    make(tmp_path, "json")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )
    theirs.chat_template = named
    theirs.save_pretrained(tmp_path)
    tool = {"type": "function", "function": {"name": "a<é>", "parameters": {"z": 1, "a": [None]}}}
    chat = [
        {"role": "assistant", "content": "", "tool_calls": [tool]},
        {"role": "user", "content": " hi "},
    ]
    arguments = {"enable_thinking": False} | ({"tools": [tool] * 3} if has_tools else {})
    expected = theirs.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, **arguments
    )
    assert Tokenizer(tmp_path, TODAY).render(chat, arguments) == expected
    assert ("<think>" in expected) == has_tools


def test_an_added_token_that_the_model_lacks_is_never_sampled_or_read(tmp_path):
    tokenizer = make(
        tmp_path, "sentencepiece", added_tokens_decoder={"285": {"content": "<image>"}}
    )
    tokenizer.limit(285)
    assert tokenizer.size == 285
    with pytest.raises(InputError, match="<image>, for which the model has no embedding"):
        tokenizer.render("hi <image>")


def test_added_tokens_that_only_the_tokenizers_config_has_are_known(tmp_path):
    plain = make(tmp_path, "json")
    tokenizer = make(tmp_path, "json", added_tokens_decoder={"5": {"content": "<think>"}})
    assert (tokenizer.size, ids(tokenizer, "hi<think>")) == (6, [1, 3, 5])
    assert tokenizer.fingerprint != plain.fingerprint
    with pytest.raises(InputError, match="cannot give it the id 9"):
        make(tmp_path, "json", added_tokens_decoder={"9": {"content": "<think>"}})
