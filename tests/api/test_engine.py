"""The engine, used as the documentation shows it."""

import gc
import subprocess
import sys
import weakref
from unittest import mock

import jax
import numpy as np
import optax
import pytest

import jaxrl
from tests import helpers
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

PROMPTS = [[1, 4, 5, 13], [1]]
SEQUENCES = [jaxrl.TrainSequence([1, 4], [5, 6, 2]), jaxrl.TrainSequence([1], [7, 2])]


def update(trainer):
    trainer.forward_backward(SEQUENCES, lambda outputs, fields: -outputs.logprobs)
    return trainer.optim_step()


def state_of(trainer):
    return support.on_host(trainer.params), jax.device_get(trainer.load().optimizer_state)


def assert_pytorch_agrees(pytorch_model, sequences, logprobs):
    for sequence, ours in zip(sequences, logprobs, strict=True):
        tokens = sequence.tokens
        every = support.pytorch_logprobs(pytorch_model, sequence.prompt_tokens, tokens)
        theirs = every[range(len(tokens)), tokens].detach().numpy()
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    support.save_pytorch_model(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}=")
    return folder


def test_importing_jaxrl_imports_no_jax_until_the_engine_is_used():
    program = "import sys, jaxrl; dir(jaxrl); jaxrl.default_config(); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    for name in jaxrl.__all__:
        assert getattr(jaxrl, name).__name__ == name
    assert not hasattr(jaxrl, "Unknown")


def test_the_published_calls_work_as_written(path, tmp_path):
    texts_or_message_lists = ["123", [{"role": "user", "content": "123"}]]
    step = 1
    folder = tmp_path / "out"

    with helpers.only_devices(1):
        model = jaxrl.load_model(path, lora_rank=0)
    trainer = jaxrl.Trainer(model)
    sampler = jaxrl.Sampler(model, max_context_tokens=1024)

    sampler.set_params(trainer.params)
    prompts = [model.encode(p) for p in texts_or_message_lists]
    groups = sampler.sample(prompts, n=8, max_new_tokens=64, temperature=1.0, seed=step)

    assert prompts[0] == prompts[1]
    assert [len(group) for group in groups] == [8, 8]
    samples = [*groups[0], *groups[1]]
    sequences = []
    for number, sample in enumerate(samples):
        has_stopped = sample.tokens[-1] == 2
        assert sample.stop_reason == ("stop" if has_stopped else "length")
        assert sample.text == model.decode(sample.tokens[:-1] if has_stopped else sample.tokens)
        fields = {"advantage": [number - 7.5] * len(sample.tokens)}
        sequences.append(jaxrl.TrainSequence(prompts[0], sample.tokens, fields=fields))

    logprobs = trainer.forward(sequences)
    metrics = trainer.forward_backward(
        sequences, lambda outputs, fields: -outputs.logprobs * fields["advantage"]
    )
    for sample, trainers in zip(samples, logprobs, strict=True):
        np.testing.assert_allclose(sample.logprobs, trainers, atol=2e-5)
    loss = -sum(x @ y.fields["advantage"] for x, y in zip(logprobs, sequences, strict=True))
    assert metrics == {"loss": pytest.approx(loss, rel=1e-4)}

    metrics = trainer.optim_step(learning_rate=1e-5)
    trainer.save(folder)
    trainer.restore(folder)
    model.export(trainer.params, folder)

    assert metrics["grad_norm"] > 1
    after = trainer.forward(sequences)
    assert -sum(x @ y.fields["advantage"] for x, y in zip(after, sequences, strict=True)) < loss
    assert_pytorch_agrees(support.load_pytorch_model(folder), sequences, after)
    trainer.save(folder)
    reloaded = jaxrl.Trainer(support.load(folder))
    np.testing.assert_equal(support.on_host(reloaded.params), support.on_host(trainer.params))


def test_the_second_save_replaces_the_first_and_resumes_bit_for_bit(model, tmp_path):
    settings = {"learning_rate": 1e-2, "warmup_updates": 4}
    trainer = jaxrl.Trainer(model, **settings)
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        update(trainer)
        trainer.save(tmp_path)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"

    resumed = jaxrl.Trainer(model, **settings)
    resumed.forward_backward(SEQUENCES, lambda outputs, fields: -outputs.logprobs)
    resumed.restore(str(tmp_path))  # It drops that gradient.
    assert resumed.version == 2
    np.testing.assert_equal(state_of(resumed), state_of(trainer))
    assert update(resumed) == update(trainer)
    np.testing.assert_equal(state_of(resumed), state_of(trainer))

    resumed.restore(tmp_path, with_optimizer=False)
    assert resumed.load().optimizer_state.count == 0


def test_a_runs_workdir_can_be_restored_from_and_never_written_to(model, trainer, train):
    run = train()
    before = run.contents()
    trainer.restore(run.path)
    params, moments = state_of(trainer)
    np.testing.assert_equal(params, run.arrays())
    np.testing.assert_equal(moments.nu, run.arrays("optimizer")["nu"])
    assert trainer.version == 2
    np.testing.assert_equal(support.on_host(jaxrl.Trainer(support.load(run.path)).params), params)

    with pytest.raises(jaxrl.InputError, match="the workdir of a run; save to another folder"):
        trainer.save(run.path)
    with pytest.raises(jaxrl.InputError, match="not an empty folder"):
        model.export(trainer.params, run.path)
    assert run.contents() == before


def test_old_params_stay_valid_after_an_update(trainer, sampler):
    old = trainer.params
    values = support.on_host(old)
    logprobs = trainer.forward(SEQUENCES)
    sampler.set_params(old)
    before = sampler.sample(PROMPTS, n=2, max_new_tokens=8)
    update(trainer)
    update(trainer)
    np.testing.assert_equal(support.on_host(old), values)
    np.testing.assert_equal(trainer.forward(SEQUENCES, params=old), logprobs)
    np.testing.assert_equal(trainer.forward(SEQUENCES, params=values), logprobs)
    assert trainer.forward(SEQUENCES)[0].sum() > logprobs[0].sum()
    after = sampler.sample(PROMPTS, n=2, max_new_tokens=8)
    np.testing.assert_equal(contents(after), contents(before))


def test_nothing_to_train_on_is_a_skipped_update(trainer):
    empty = jaxrl.TrainSequence([1], [])
    assert trainer.forward([]) == []
    assert [len(x) for x in trainer.forward([empty, SEQUENCES[0]])] == [0, 3]
    assert [len(x) for x in trainer.forward([empty])] == [0]
    assert trainer.forward_backward([empty], lambda out, f: out.logprobs) == {"loss": 0}
    assert trainer.optim_step()["skipped"] == 1
    assert trainer.version == 0


def contents(groups):
    return [[vars(sample) for sample in group] for group in groups]


def tokens_of(groups):
    return [[sample.tokens for sample in group] for group in groups]


def test_a_sample_depends_on_its_seed_and_number_and_not_on_earlier_calls(trainer, sampler):
    sampler.set_params(trainer.params)

    def sample(prompts=PROMPTS, **options):
        return tokens_of(sampler.sample(prompts, n=4, max_new_tokens=8, **options))

    first = sample()
    assert sample(seed=1) != first
    assert sample(PROMPTS[1:], first_index=4) == first[1:]
    assert sample([]) == []
    greedy = sample(temperature=0)
    assert greedy != first
    assert sample(top_k=1) == greedy
    assert sample(top_p=1e-3) == greedy
    assert sample() == first


def test_sample_frees_the_cache(trainer, sampler):
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    sampler.set_params(trainer.params)
    gc.collect()
    gc.disable()  # The memory must not wait for the collector.
    try:
        before = live_bytes()
        sampler.sample(PROMPTS, n=4, max_new_tokens=8)
        after = live_bytes()
        assert not sampler.has_work  # This opens a new cache.
        cache = live_bytes() - after
    finally:
        gc.enable()
    assert after - before < cache / 100


def test_an_adapter_is_exported_merged_or_alone(path, tmp_path):
    peft = pytest.importorskip("peft")
    model = support.load(path, lora_rank=2)
    trainer = jaxrl.Trainer(model, learning_rate=1e-2)
    start = trainer.forward(SEQUENCES)
    update(trainer)
    logprobs = trainer.forward(SEQUENCES)
    assert np.abs(logprobs[0] - start[0]).max() > 0.01

    model.export(trainer.params, tmp_path / "merged")
    model.export(trainer.params, tmp_path / "adapter", adapter=True)
    assert_pytorch_agrees(support.load_pytorch_model(tmp_path / "merged"), SEQUENCES, logprobs)
    adapted = peft.PeftModel.from_pretrained(support.load_pytorch_model(path), tmp_path / "adapter")
    assert_pytorch_agrees(adapted, SEQUENCES, logprobs)
    np.testing.assert_equal(trainer.forward(SEQUENCES), logprobs)


def test_a_call_that_is_interrupted_leaves_no_part_of_its_gradient(model, trainer):
    expected = update(jaxrl.Trainer(model))["grad_norm"]
    ctrl_c = mock.patch.object(model.hosts, "check_interrupt", side_effect=KeyboardInterrupt)
    with ctrl_c, pytest.raises(KeyboardInterrupt):
        update(trainer)
    assert update(trainer)["grad_norm"] == expected


def test_the_rate_may_come_from_an_optax_schedule(trainer):
    trainer.forward_backward(SEQUENCES, lambda outputs, fields: -outputs.logprobs)
    rate = optax.linear_schedule(1.0, 0.0, 4)(3)
    assert trainer.optim_step(learning_rate=rate)["learning_rate"] == 0.25


def test_a_teacher_is_held_in_the_compute_type_and_cannot_train():
    teacher = support.load(dtype="bfloat16", trainable=False)
    params = jaxrl.Trainer(teacher, frozen=True).params
    assert {param.dtype.name for param in params.values()} == {"bfloat16"}
    with pytest.raises(jaxrl.InputError, match="trainable=False; pass frozen=True"):
        jaxrl.Trainer(teacher)


def test_a_restore_frees_the_old_state_first_and_never_falls_back_to_the_start(trainer, tmp_path):
    update(trainer)
    trainer.save(tmp_path)
    with pytest.raises(jaxrl.InputError, match="no checkpoint"):
        trainer.restore(tmp_path / "absent")
    assert trainer.version == 1
    old_param = weakref.ref(trainer.params["model.norm.weight"])

    def fail(*_):
        assert old_param() is None
        raise OSError("the disk is gone")

    with (
        mock.patch("jaxrl.trainer.state.restore_items", fail),
        pytest.raises(OSError, match="gone"),
    ):
        trainer.restore(tmp_path)
    with pytest.raises(jaxrl.InputError, match="its restore failed"):
        trainer.forward(SEQUENCES)
    trainer.restore(tmp_path)
    assert trainer.version == 1
