import pytest
import tokenizers

from jaxrl.config.parse import parse
from jaxrl.data.prompts import PromptSet
from jaxrl.tokenization.tokenizer import Tokenizer
from tests.helpers import TODAY

# A token for each byte, so that a lone user's message gets four more: "u:", a line break and ">".
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}{{ '\\n' }}{% endfor %}>"
)


@pytest.fixture
def make_tokenizer(tmp_path_factory):
    def make_tokenizer(template=TEMPLATE):
        folder, byte_level = tmp_path_factory.mktemp("model"), tokenizers.pre_tokenizers.ByteLevel
        vocabulary = {character: i for i, character in enumerate(sorted(byte_level.alphabet()))}
        codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        codec.pre_tokenizer = byte_level(add_prefix_space=False)
        codec.decoder = tokenizers.decoders.ByteLevel()
        codec.save(str(folder / "tokenizer.json"))
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return Tokenizer(folder, TODAY)

    return make_tokenizer


@pytest.fixture
def tokenizer(make_tokenizer):
    return make_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    """The prompts of a file's bytes, or of a value of `data.train`, with other `data` settings."""

    def load(train, name="d.jsonl", limit=500, arguments=None, tokenizer=tokenizer, **data):
        if isinstance(train, bytes):
            (tmp_path / name).write_bytes(train)
            train = tmp_path / name
        needs_answers = data.pop("needs_answers", True)
        config = parse({"data": {"train": train, **data}}).data
        return PromptSet(config.train, config, tokenizer, limit, needs_answers, arguments)

    return load
