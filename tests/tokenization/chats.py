"""Chat templates with the habits of well-known ones, and a tokenizer to read them with."""

import json

import tokenizers

from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY

CHATML = (
    "{% for m in messages %}<s>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}{{ '\\n' }}{% endfor %}"
    "{{ '<s>assistant\\n' if add_generation_prompt }}"
)
# Tools and their calls, as Qwen 2.5 and Hermes lay them out.
HERMES = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>{{ '\\n' }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role + '\\n' + m.content }}{% for c in m.tool_calls %}"
    "{{ '\\n' if m.content or not loop.first }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}</s>{{ '\\n' }}{% endfor %}{{ '<s>assistant\\n' if add_generation_prompt }}"
)
# Only the last message keeps its thinking, and it always has some.
QWEN3 = (
    "{% for m in messages %}<s>{{ m.role + '\\n' }}{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ parts[0].split('<think>')[-1].strip() if parts[1] is defined }}</think>{% endif %}"
    "{{ parts[-1] }}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# The system message is written only inside a user's message that comes last.
MISTRAL = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}"
    "[INST] {{ messages[0].content + '|' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% elif m.tool_calls %}[CALL]{{ m.tool_calls[0].function.name }}</s>"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
# The generation prompt opens the thinking, and no message keeps any.
R1 = (
    "{% for m in messages %}{% if m.role == 'user' %}<U>{{ m.content }}"
    "{% else %}<A>{{ m.content.split('</think>')[-1] }}</s>{% endif %}{% endfor %}"
    "{{ '<A><think>\\n' if add_generation_prompt }}"
)
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def byte_tokenizer(folder, template, merges=(), stops=(), special=(), added=(), **settings):
    """A token for each byte and merge, then <s>, </s> and <end>. The EOS, </s>, also pads."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    pieces = [*sorted(byte_level.alphabet()), *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    codec.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens(["<s>", "</s>", "<end>", *special])
    codec.add_tokens(list(added))
    folder.mkdir(exist_ok=True)
    codec.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "pad_token": "</s>", "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    generation = {"eos_token_id": list(map(codec.token_to_id, stops))}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return Tokenizer(folder, TODAY)


def spelled(tokenizer, turns):
    return [(tokenizer.decode(turn.prompt_tokens), tokenizer.decode(turn.tokens)) for turn in turns]
