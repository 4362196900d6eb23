"""What the tests of DPO's gradient share: a tiny reference, a policy near it, and an engine."""

import functools
import shutil

import pytest
import tokenizers

from jaxrl.rollout.offline import OfflineRollout
from jaxrl.run import builder
from jaxrl.types import Group
from tests import helpers
from tests.tokenization.chats import byte_tokenizer
from tests.trainer import support

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BETA = 0.3
LONGEST = 128
# Like ChatML's, it writes a line break after each stop token.
TEMPLATE = (
    "{% if tools %}<s>{{ tools[0].function.name }}</s>{% endif %}{{ mood }}"
    "{% for m in messages %}<s>{{ m.role[0] + ':' + m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{{ '\\n' }}{% endfor %}{{ '<s>a:' if add_generation_prompt }}"
)
# A space and "b" are one token, which may so span the end of a prompt.
MERGES = [("Ġ", "b")]


def save_models(folder):
    """The same weights in `chat`, which has a template, and in `plain`. Text gets a BOS token."""
    for name, template in (("chat", TEMPLATE), ("plain", None)):
        size = byte_tokenizer(folder / name, template, MERGES, bos_token="<s>").size
        codec = tokenizers.Tokenizer.from_file(str(folder / name / "tokenizer.json"))
        start = ("<s>", codec.token_to_id("<s>"))
        codec.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [start])
        codec.save(str(folder / name / "tokenizer.json"))
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=codec.token_to_id("<s>"),
        eos_token_id=codec.token_to_id("</s>"),
    )
    torch.manual_seed(0)
    moved(transformers.LlamaForCausalLM(config), 0.1).save_pretrained(folder / "chat")
    for file in ("config.json", "model.safetensors"):
        shutil.copy(folder / "chat" / file, folder / "plain")
    return folder


def moved(model, distance):
    generator = torch.Generator().manual_seed(1)
    for param in model.parameters():
        param.data += distance * torch.randn(param.shape, generator=generator)
    return model


def pytorch_reference(folder):
    return support.load_pytorch_model(folder / "chat")


def pytorch_policy(folder):
    return moved(pytorch_reference(folder), -0.04)


def settings(folder, **changes):
    return {
        "algorithm__name": "dpo",
        "algorithm__dpo_beta": BETA,
        "model__path": folder / "chat",
        "model__random_weights": False,
        "rollout__prompts_per_step": 4,
        "optimizer__learning_rate": 0.0,
    } | changes


@functools.cache
def engine(folder, devices=1, **changes):
    """A run's trainer and algorithm, with the weights of `pytorch_policy`."""
    trainer, algorithm = support.engine(LONGEST, devices, **settings(folder, **changes))
    weights = {name: x.detach().numpy() for name, x in pytorch_policy(folder).named_parameters()}
    trainer.load().params = trainer.model.place(weights)
    return trainer, algorithm


def groups(folder, kind, rows):
    """The rows as a run on the model `kind` would collect them."""
    config = helpers.config(
        **settings(folder, model__path=folder / kind, data__train=rows, data__shuffle=False)
    )
    model = helpers.model(config)
    prompts = builder.read_prompts(config, "", model.spec, model.tokenizer)
    assert prompts.unused.warnings() == []
    draws = builder.build_prompt_source(config, {"": prompts}, model.hosts).take(len(rows))
    return OfflineRollout().advance([Group(draw) for draw in draws], 0)


def gradient_of(model):
    return {name: param.grad.numpy() for name, param in model.named_parameters()}
