"""A model with a value head, through the public engine."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.ppo import ValueLoss
from jaxrl.trainer.sizes import BatchDemand
from tests import forests, helpers
from tests.models import tiny
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

WIDTH = 32
HEAD = {"score.weight", "score.bias"}


def make_sequences():
    """A forest, in which the field `advantage` stands for the targets."""
    return forests.random_sequences(
        np.random.default_rng(0), count=12, longest=24, ids=range(3, 14)
    )


def loss(outputs, fields):
    return (outputs.values - fields["advantage"]) ** 2 + outputs.sequence_mean(outputs.values)


def plain(network, params):
    """The loss and the values, one whole sequence at a time."""
    transformer = network.bind(params)
    operations = tiny.PlainOperations(network.spec)

    def of_row(tokens):
        hidden = transformer(tokens, jnp.arange(WIDTH), operations, dtype=jnp.float32).hidden
        return hidden @ params["score.weight"][0] + params["score.bias"]

    sequences = make_sequences()
    rows = [[*x.prompt_tokens, *x.tokens, *[0] * WIDTH][:WIDTH] for x in sequences]
    total = 0
    found = []
    for sequence, row in zip(sequences, jax.vmap(of_row)(np.array(rows)), strict=True):
        mask = True if sequence.loss_mask is None else np.array(sequence.loss_mask, bool)
        values = mask * row[len(sequence.prompt_tokens) - 1 :][: len(sequence.tokens)]
        total += (mask * (values - sequence.fields["advantage"]) ** 2 + values).sum()
        found.append(values)
    return total, found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "settings", "scans"),
    [
        ("llama3", 1, {}, False),
        ("llama2", 8, {"data": 2, "tensor": 2, "lora_rank": 2}, True),
        ("qwen3", 8, {"sequence": 2, "tensor": 2, "remat": True}, True),
        ("qwen3_5_moe", 8, {"expert": 2, "sequence": 2}, False),
        ("gemma4", 2, {}, False),
    ],
)
def test_values_and_gradients_are_the_plain_ones(
    tmp_path, monkeypatch, name, devices, settings, scans
):
    if scans:
        support.scan_layers(monkeypatch, stacked=False)
    tiny.save_config(name, tmp_path)
    with helpers.only_devices(devices):
        model = jaxrl.load_model(tmp_path, random_weights=True, value_head=True, **settings)
    params = tiny.noisy_params(model)
    trainer = jaxrl.Trainer(model, micro_batch_tokens_per_shard=64)
    trainer.load().params = model.place(params)
    differentiate = jax.value_and_grad(lambda x: plain(model.network, x), has_aux=True)
    (total, values), gradient = jax.jit(differentiate)(params)
    for found, expected in zip(trainer.forward(make_sequences()), values, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert trainer.forward_backward(make_sequences(), loss)["loss"] == pytest.approx(
        float(total), rel=1e-4
    )
    found = support.take_gradient(trainer)
    expected = model.network.only_trained(gradient)
    for buffer in (name for name, spec in model.network.param_specs.items() if spec.is_buffer):
        assert not found.pop(buffer).any()
        del expected[buffer]
    support.assert_same_gradient(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification"])
def test_a_reward_models_own_head_is_loaded(tmp_path, kind):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model("qwen2", **tiny.SIZES, num_labels=1)
    theirs = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    for param in theirs.parameters():
        param.data += 0.2 * torch.randn_like(param)
    tiny.save_config("qwen2", tmp_path)
    theirs.save_pretrained(tmp_path)
    tokens = [1, 5, 9, 4, 7, 2]
    expected = [
        theirs(torch.tensor([tokens[:end]])).logits.flatten()[-1].item() for end in (3, 4, 5)
    ]
    trainer = jaxrl.Trainer(support.load(tmp_path, value_head=True))
    (found,) = trainer.forward([jaxrl.TrainSequence(tokens[:3], tokens[3:])])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_critic_starts_as_its_model_with_a_head_of_zeros(tmp_path):
    policy = support.load()
    policy.export(policy.starting_params(), tmp_path)
    policy = support.load(tmp_path)
    expected = support.on_host(policy.starting_params())
    del expected["lm_head.weight"]
    expected |= {"score.weight": np.zeros((1, 64)), "score.bias": np.zeros(1)}
    critics = [policy.with_value_head(), support.load(tmp_path, value_head=True)]
    for critic in critics:
        np.testing.assert_equal(support.on_host(critic.starting_params()), expected)
        assert jaxrl.Trainer(critic).optimizer.abstract_state.mu.keys() == expected.keys()
    assert critics[0].fingerprint == critics[1].fingerprint != policy.fingerprint


def test_with_lora_a_critic_has_its_own_adapter_on_the_very_arrays_of_the_base():
    model = support.load(lora_rank=2)
    critic = jaxrl.Trainer(model.with_value_head())
    ours = critic.params
    theirs = jaxrl.Trainer(model).params
    own = {name for name in ours if ours[name] is not theirs.get(name)}
    assert own == {*model.network.adapter, *HEAD} == critic.optimizer.abstract_state.mu.keys()
    assert critic.model.abstract_own.keys() == own


def test_a_critic_computes_no_logits_and_counts_none(tmp_path):
    """With tied embeddings, the output head is still among its parameters."""
    tiny.save_config("qwen3", tmp_path, vocab_size=1009)
    with helpers.only_devices(1):
        model = jaxrl.load_model(tmp_path, random_weights=True)
    demand = BatchDemand(
        groups=1, group_size=1, usual_prompt_tokens=4, longest_prompt_tokens=4, response_tokens=4
    )
    trainer = jaxrl.Trainer(model.with_value_head(), demand=demand)
    text = (
        trainer.programs(trainer.sizer.expected_shapes[0], ValueLoss())["gradient"]
        .lower()
        .as_text()
    )
    assert set(re.findall(r"<[\dx]*1009x[\dx]*f32>", text)) == {"<1009x32xf32>"}
    flops = trainer.model.network.forward_flops(10, 10)
    assert flops == model.network.forward_flops(10, 0) + 2 * 10 * 33


@pytest.mark.slow
def test_a_users_critic_learns_shares_prefixes_and_is_saved_and_restored(tmp_path):
    model = support.load().with_value_head()
    trainer = jaxrl.Trainer(model)
    sequences = [
        jaxrl.TrainSequence([1, 5, 9], [4, first, 2], {"target": target})
        for first, target in ((6, 1.0), (7, 0.0))
    ]
    for _ in range(60):
        trainer.forward_backward(sequences, lambda x, fields: (x.values - fields["target"]) ** 2)
        trainer.optim_step(learning_rate=3e-3)
    assert trainer.trained_positions == 60 * 6
    values = trainer.forward(sequences)
    np.testing.assert_allclose(values, [[0.5, 0.5, 1], [0.5, 0.5, 0]], atol=0.1)
    trainer.save(tmp_path)
    restored = jaxrl.Trainer(model)
    restored.restore(tmp_path)
    np.testing.assert_array_equal(restored.forward(sequences), values)


@pytest.mark.parametrize(("first", "second"), [("policy", "critic"), ("critic", "policy")])
def test_a_policy_and_a_critic_do_not_take_each_others_save(tmp_path, first, second):
    model = support.load(lora_rank=2)
    trainers = {"policy": jaxrl.Trainer(model), "critic": jaxrl.Trainer(model.with_value_head())}
    trainers[first].save(tmp_path)
    for call in (trainers[second].save, trainers[second].restore):
        with pytest.raises(jaxrl.InputError, match=f"holds the save of a {first}"):
            call(tmp_path)
    trainers[first].restore(tmp_path)
    trainers[first].save(tmp_path)


def test_what_only_one_kind_of_model_has_is_refused_for_the_other(tmp_path):
    policy = support.load()
    critic = jaxrl.Trainer(policy.with_value_head())
    sequences = [jaxrl.TrainSequence([1], [4])]
    with pytest.raises(jaxrl.InputError, match="cannot sample"):
        jaxrl.Sampler(critic.model)
    with pytest.raises(jaxrl.InputError, match="cannot be exported"):
        critic.model.export(critic.params, tmp_path)
    with pytest.raises(jaxrl.InputError, match="has no logprobs"):
        critic.forward_backward(sequences, loss, return_logprobs=True)
    with pytest.raises(AttributeError, match="logprobs"):
        critic.forward_backward(sequences, lambda outputs, _: outputs.logprobs)
    with pytest.raises(AttributeError, match="values"):
        jaxrl.Trainer(policy).forward_backward(sequences, lambda outputs, _: outputs.values)
