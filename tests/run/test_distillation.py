import json
import shutil

import numpy as np
import pytest

from jaxrl.errors import InputError
from jaxrl.storage.paths import locate
from tests import helpers

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


def model_with(folder, **changes):
    shutil.copytree(locate("example:reverse"), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A run of another architecture than the student's."""
    folder = tmp_path_factory.mktemp("teacher")
    model = model_with(folder / "model", num_hidden_layers=1, hidden_size=32, vocab_size=16)
    settings = {"algorithm__name": "sft", "optimizer__learning_rate": 0.02}
    return helpers.train(folder / "run", model__path=model, **settings)


@pytest.mark.parametrize(("weight", "devices"), [(1, 1), (2, 2)])
def test_the_loss_is_the_reverse_kl_and_needs_no_answers(train, tmp_path, teacher, weight, devices):
    run = train(
        devices=devices,
        algorithm__name="distill",
        algorithm__teacher_path=teacher.path,
        algorithm__teacher_weight=weight,
        data__train=helpers.write_rows(tmp_path / "d", [{"prompt": "12="}, {"prompt": "3="}]),
        reward__functions="exact",
        rollout__samples_per_prompt=1,
        run__max_steps=1,
    )
    model = helpers.model(helpers.config(model__path=teacher.path, model__random_weights=False))
    weights = teacher.arrays()
    weights["lm_head.weight"] = weights["lm_head.weight"][:14]
    gaps = []
    for sample in run.samples:
        prompt, tokens = sample["prompt_tokens"], sample["tokens"]
        every = helpers.plain_logprobs(model.spec, weights, prompt + tokens)
        theirs = np.asarray(every)[len(prompt) - 1 :][range(len(tokens)), tokens]
        gaps += list(sample["logprobs"] - theirs)
    (metrics,) = run.metrics
    assert metrics["train/teacher_kl"] == pytest.approx(np.mean(gaps), abs=1e-5)
    assert metrics["train/loss"] == pytest.approx(weight * np.mean(gaps), abs=1e-5)
    assert {s["status"] for s in run.samples} == {"trained"}
    assert (metrics["train/updates"], "reward/mean" in metrics) == (1, False)


def test_a_resume_keeps_its_teacher_and_notices_one_that_differs_only_in_a_setting(
    train, tmp_path, teacher
):
    path = shutil.copytree(teacher.path, tmp_path / "teacher")
    options = {"algorithm__name": "distill", "algorithm__teacher_path": path}
    train(**options, run__max_steps=1)
    helpers.assert_identical(train(**options), train("unbroken", **options))
    state = path / "checkpoints/2/state/metadata"
    state.write_text(state.read_text().replace('"beta1": 0.9', '"beta1": 0.8'))
    (path / "checkpoints/2/_CHECKPOINT_METADATA").unlink()  # It has the state's digest.
    with pytest.raises(InputError, match="teacher_path holds another model"):
        train(**options, run__max_steps=3)


def test_a_teacher_that_cannot_serve_is_refused_by_name(train, tmp_path):
    other = model_with(tmp_path / "other", vocab_size=15)
    (other / "added_tokens.json").write_text('{"<new>": 14}')
    for path, message in [
        (other, "its tokenizer has 15 ids, and the policy's 14"),
        (tmp_path / "absent", ".*absent is not a folder"),
        ("example:reverse", ".*has neither model.safetensors"),
    ]:
        with pytest.raises(InputError, match=f"algorithm.teacher_path: {message}"):
            train(algorithm__name="distill", algorithm__teacher_path=path)
