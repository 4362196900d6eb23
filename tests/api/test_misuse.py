"""Each mistake with the engine gets an `InputError` that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import TrainSequence
from tests.trainer import support

GOOD = TrainSequence([1, 4], [5, 6, 2], {"advantage": 1.0})


def refused(message):
    return pytest.raises(jaxrl.InputError, match=message)


def likelihood(outputs, fields):
    return -outputs.logprobs


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (TrainSequence([1], [5, 6], {"a": [1.0]}), r"fields\['a'\] has the length 1, but .* 2"),
        (TrainSequence([1], [5, 6], {"a": [[1], [1, 2]]}), "entries differ in shape"),
        (TrainSequence([1], [5, 6], {"a": "high"}), "must hold numbers"),
        (TrainSequence([1], [5, 6], {"a": None}), "must hold numbers"),
        (TrainSequence([1], [5, 6], {"a": 2**40}), "32 bits"),
        (TrainSequence([1], [5, 6], [1.0, 2.0]), "fields must be a dict"),
        (TrainSequence([1], [5, 6], loss_mask=[True]), "loss_mask has the length 1"),
        (TrainSequence([1], [5, 6], loss_mask=[0.5, 1]), "put weights in a field"),
        (TrainSequence([1], [5, 14]), "tokens has the token 14, out of .* 0 to 13"),
        (TrainSequence([-1], [5]), "prompt_tokens has the token -1"),
        (TrainSequence("12=", [5]), "not text; use model.encode"),
        (TrainSequence([1], "21"), "not text; use model.encode"),
        (TrainSequence([1], [5.0]), "must be a list of token ids"),
        (TrainSequence([[1, 2]], [5]), "must be a list of token ids"),
        (TrainSequence([[1, 2], [3]], [5]), "must be a list of token ids"),
        (TrainSequence([], [5]), "prompt_tokens is empty"),
        (TrainSequence([1] * 250, [5] * 7), "257 tokens, over the context of 256"),
        (([1], [5]), "must be a jaxrl.TrainSequence"),
    ],
)
def test_a_bad_sequence_is_named_by_its_place(trainer, sequence, message):
    with refused(rf"sequences\[1\].*{message}"):
        trainer.forward([GOOD, sequence])
    with refused(rf"sequences\[1\].*{message}"):
        trainer.forward_backward([GOOD, sequence], likelihood)


def test_sequences_must_be_a_list_with_the_same_fields(trainer):
    with refused("a list of sequences"):
        trainer.forward(GOOD)
    for fields in ({}, {"advantage": [[1.0, 2.0]]}):
        with refused("differ in the field 'advantage'"):
            trainer.forward_backward([GOOD, TrainSequence([1], [5], fields)], likelihood)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda out, f: out.logprobs.sum(), r"a loss for each token.*the shape \(\)"),
        (lambda out, f: out.logprobs.sum(1), "a loss for each token"),
        (lambda out, f: None, "a loss for each token.*None"),
        (lambda out, f: (out.logprobs, {"kl": jnp.zeros(())}), "a kl for each token"),
        (lambda out, f: (out.logprobs, out.entropy), "metrics must be a dict"),
        (lambda out, f: (out.logprobs, {}, {}), "a loss for each token"),
        (lambda out, f: (out.logprobs, {"loss": out.entropy}), "no key 'loss'"),
        (lambda out, f: f["advantages"], "field 'advantages'.*Did you mean advantage?"),
        (jax.jit(lambda out, f: f["reward"]), "field 'reward'"),
        (lambda out: out.logprobs, r"function of \(outputs, fields\)"),
        ("grpo", r"function of \(outputs, fields\)"),
    ],
)
def test_a_bad_loss_is_refused_and_leaves_no_gradient(trainer, loss, message):
    with refused(message):
        trainer.forward_backward([GOOD], loss)
    with refused("no gradient to apply; call forward_backward first"):
        trainer.optim_step()


def test_unknown_and_impossible_keywords(model, sampler):
    with refused("load_model takes no lora_rnak. Did you mean lora_rank?"):
        support.load(lora_rnak=2)
    with refused("does not fit the 1 device"):
        support.load(tensor=2)
    with refused("Trainer takes no lr. Its settings are .*learning_rate"):
        jaxrl.Trainer(model, lr=1e-3)
    with refused("Trainer takes no passes_per_step"):
        jaxrl.Trainer(model, passes_per_step=2)
    with refused("learning_rate"):
        jaxrl.Trainer(model, learning_rate=-1)
    with refused("set decay_updates"):
        jaxrl.Trainer(model, decay="cosine")
    with refused("Sampler takes no temperature"):
        jaxrl.Sampler(model, temperature=0.5)
    with refused("exceeds the model's context of 256"):
        jaxrl.Sampler(model, max_context_tokens=257)
    with refused("sample takes no max_tokens. Did you mean max_new_tokens?"):
        sampler.sample([[1]], max_tokens=4)


@pytest.mark.parametrize("name", ["Trainer", "Sampler"])
def test_a_path_is_no_model(name):
    with refused(f"{name} takes a model from jaxrl.load_model"):
        getattr(jaxrl, name)("example:reverse")


def test_sampling_needs_parameters(sampler):
    with refused("call set_params first"):
        sampler.sample([[1]], max_new_tokens=4)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["12="], {}, r"prompts\[0\] must be token ids, not text"),
        ([1, 4], {}, r"prompts\[0\] must be a list of token ids"),
        ([[1], [14]], {}, r"prompts\[1\] has the token 14"),
        ([[]], {}, r"prompts\[0\] is empty"),
        ([[1] * 13], {}, "13 tokens, and with max_new_tokens=4 it exceeds max_context_tokens=16"),
        ([[1]], {"n": 0}, "n must be"),
        ([[1]], {"first_index": -1}, "first_index must be"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
    ],
)
def test_a_bad_request_is_refused(trainer, sampler, prompts, options, message):
    sampler.set_params(trainer.params)
    with refused(message):
        sampler.sample(prompts, max_new_tokens=4, **options)


def test_encode_and_decode_check_their_input(model):
    with refused("text or a list of messages"):
        model.encode(["12=", "34="])
    with refused("has the token 14"):
        model.decode([14])


def test_a_micro_batch_must_hold_a_sequence(model):
    with refused("micro_batch_tokens_per_shard=3 cannot hold.*at least 4"):
        jaxrl.Trainer(model, micro_batch_tokens_per_shard=3).forward([GOOD])


def test_a_frozen_trainer_only_gives_logprobs(model, trainer, tmp_path):
    frozen = jaxrl.Trainer(model, frozen=True)
    np.testing.assert_equal(frozen.forward([GOOD]), trainer.forward([GOOD]))
    with refused("frozen, and forward_backward needs"):
        frozen.forward_backward([GOOD], likelihood)
    with refused("frozen, and optim_step needs"):
        frozen.optim_step()
    with refused("frozen, and save needs"):
        frozen.save(tmp_path)


def test_a_waiting_gradient_is_not_lost_to_a_save_or_a_bad_rate(trainer, tmp_path):
    trainer.forward_backward([GOOD], likelihood)
    with refused("call optim_step first"):
        trainer.save(tmp_path)
    with refused("learning_rate"):
        trainer.optim_step(learning_rate=float("nan"))
    assert trainer.optim_step()["skipped"] == 0
    with refused("no gradient to apply"):
        trainer.optim_step()


def test_another_models_params_are_refused(model, trainer, sampler, tmp_path):
    with_adapter = jaxrl.Trainer(support.load(lora_rank=2)).params
    wider = trainer.params | {"model.norm.weight": np.ones(65)}
    for params, message in [
        (with_adapter, "another model's: only one of the two has .*lora_A"),
        (wider, r"model.norm.weight has the shape \(65,\)"),
        (trainer, "such as trainer.params"),
    ]:
        with refused(message):
            sampler.set_params(params)
        with refused(message):
            trainer.forward([GOOD], params=params)
        with refused(message):
            model.export(params, tmp_path)


def test_a_checkpoint_must_be_there_and_be_of_this_model_and_optimizer(model, trainer, tmp_path):
    with refused("no checkpoint in"):
        trainer.restore(tmp_path)
    trainer.save(tmp_path)
    with refused("holds another model:\n.*(?i:lora)"):
        jaxrl.Trainer(support.load(lora_rank=2)).restore(tmp_path)
    with refused("another optimizer.*with_optimizer=False"):
        jaxrl.Trainer(model, function="optax:sgd").restore(tmp_path)


def test_a_save_keeps_out_of_checkpoints_that_are_not_its_own(trainer, tmp_path):
    file = tmp_path / "checkpoints" / "7" / "model.pt"
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    with refused("Cannot read the checkpoint .*checkpoints/7"):
        trainer.save(tmp_path)
    with refused("Cannot save to"):
        trainer.save(file)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]


def test_an_export_overwrites_nothing(model, trainer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with refused("not an empty folder"):
        model.export(trainer.params, tmp_path)
    with refused("no adapter"):
        model.export(trainer.params, tmp_path / "new", adapter=True)
    with refused("dtype must be"):
        model.export(trainer.params, tmp_path / "new", dtype="int8")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
