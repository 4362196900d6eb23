import json
import shutil

import numpy as np
import pytest

from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.storage.paths import locate
from tests import helpers
from tests.helpers import assert_identical, write_rows

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

# Like a thinking model's, it drops what an earlier reply has before its "0".
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }}="
    "{% else %}{{ m.content if loop.last else m.content.split('0')[-1] }}</s>"
    "{% endif %}{% endfor %}"
)
TALKS = [["12", "21"], ["3", "44", "5", "6"], ["7", "8809", "1", "23", "4", "5"]]
# Each sequence that the loss is over, with the assistant's tokens in brackets.
SEQUENCES = ["^12=[21$]", "^3=[44$]^5=[6$]", "^7=[8809$]", "^7=9$^1=[23$]^4=[5$]"]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    model = shutil.copytree(locate("example:reverse"), folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    roles = ["user", "assistant"] * 3
    rows = [
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, talk, strict=False)]}
        for talk in TALKS
    ]
    data = write_rows(folder / "talks.jsonl", rows)
    return {
        "algorithm__name": "sft",
        "model__path": model,
        "data__train": data,
        "data__eval": {"talks": data},
        "data__shuffle": False,
        "rollout__prompts_per_step": 8,
        "optimizer__learning_rate": 0.01,
        "run__max_steps": 3,
        "eval__every_steps": 1,
        "checkpoint__every_steps": 1,
        "checkpoint__keep": None,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("unbroken"), **options)


def test_three_conversations_fill_batches_of_eight_in_stream_order(unbroken):
    steps = [helpers.read_lines(file) for file in sorted(unbroken.path.glob("samples/*"))]
    assert [[s["row_index"] for s in step] for step in steps[:2]] == [
        [0, 1, 2, 0, 1, 2, 0, 1],
        [2, 0, 1, 2, 0, 1, 2, 0],
    ]
    assert [len(s["turns"]) for s in steps[0][:3]] == [1, 2, 3]
    assert {s["status"] for s in unbroken.samples} == {"trained"}
    losses = [e["eval/loss"] for e in unbroken.evaluations]
    assert (
        losses
        == sorted(losses, reverse=True)
        == [e["eval/talks/loss"] for e in unbroken.evaluations]
    )


def test_the_batch_after_a_resume_is_the_unbroken_runs(train, options, unbroken, capsys):
    train(**options | {"run__max_steps": 1})
    assert_identical(train(**options), unbroken)
    assert "no effect: rollout.samples_per_prompt" in capsys.readouterr().err


def test_a_mesh_gives_the_same_run(train, options, unbroken):
    run = train(devices=4, mesh__tensor=2, optimizer__micro_batch_tokens_per_shard=16, **options)
    helpers.assert_same_to_rounding(run, unbroken)


@pytest.mark.pod
@pytest.mark.slow
def test_two_processes_distil_from_its_workdir_into_one_of_its_checkpoints(
    train, fork_hosts, unbroken, tmp_path
):
    options = {"model__path": unbroken.path / "checkpoints/1", "model__random_weights": False}
    options |= {"algorithm__name": "distill", "algorithm__teacher_path": unbroken.path}
    helpers.finish_all(
        fork_hosts(2, "train", f"--workdir={tmp_path}/two", *helpers.flags(**options))
    )
    helpers.assert_same_to_rounding(helpers.Folder(tmp_path / "two"), train(**options))


def test_the_loss_is_that_of_transformers_on_the_same_masks(train, options, unbroken, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    run = train(**options | {"run__max_steps": 1})
    assert main.run(["export", f"--workdir={run.path}", f"--output={tmp_path}/out"]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    tokenizer = helpers.model(helpers.config()).tokenizer
    ids = {tokenizer.decode([i]): i for i in range(3, 14)} | {"^": 1, "$": 2}

    def loss(counts):
        tokens, labels = np.zeros((2, len(SEQUENCES), 20), int) + np.array([[[0]], [[-100]]])
        for row, text in enumerate(SEQUENCES):
            parts = enumerate(text.replace("]", "[").split("["))
            for at, (token, trained) in enumerate((ids[c], i % 2) for i, p in parts for c in p):
                tokens[row, at], labels[row, at] = token, token if trained else -100
        tokens, labels = (torch.tensor(np.repeat(x, counts, 0)) for x in (tokens, labels))
        return model(tokens, labels=labels).loss.item()

    assert unbroken.evaluations[1]["eval/loss"] == pytest.approx(loss([1, 1, 1, 1]), abs=1e-5)
    assert unbroken.metrics[1]["train/loss"] == pytest.approx(loss([3, 2, 3, 3]), abs=1e-5)


def test_eval_and_sample_work_on_its_workdir(unbroken, capsys):
    with helpers.only_devices(1):
        assert main.run(["eval", f"--workdir={unbroken.path}"]) == 0
        assert json.loads(capsys.readouterr().out) == unbroken.evaluations[-1]
        assert main.run(["sample", f"--workdir={unbroken.path}", "--prompt=12"]) == 0


@pytest.mark.parametrize("step", [None, 1])
def test_an_rl_run_starts_from_its_workdir_or_a_checkpoint(train, unbroken, step):
    path = unbroken.path / "checkpoints" / str(step) if step else unbroken.path
    start = {"model__path": path, "model__random_weights": False, "algorithm__kl_weight": 0.1}
    weights = helpers.model(helpers.config(**start)).starting_params()
    for name, weight in unbroken.arrays(step=step).items():
        np.testing.assert_array_equal(weights[name], weight)
    if not step:
        assert train(**start).column("train/kl")[0] == 0
        with pytest.raises(InputError, match="other starting weights"):
            train(**start | {"model__path": path / "checkpoints" / "1"})


def test_an_adapter_is_merged_into_the_start_and_runs_follow_each_other(train, options, capsys):
    first = train("first", **options | {"model__lora_rank": 2, "run__max_steps": 1})
    following = options | {"model__random_weights": False, "run__max_steps": 1}
    second = train("second", **following | {"model__path": first.path, "model__lora_rank": 2})
    third = train("third", **following | {"model__path": second.path})
    for before, after in ((first, second), (second, third)):
        ended = before.evaluations[-1]["eval/loss"]
        assert after.evaluations[0]["eval/loss"] == pytest.approx(ended, abs=1e-5)
        assert before.evaluations[0]["eval/loss"] > ended + 1e-2
    paths = f"--workdir={second.path}", f"--output={second.path.parent}/out"
    assert main.run(["export", "--adapter", *paths]) == 0
    assert f"the adapter belongs on the run {first.path}" in capsys.readouterr().err


def test_mistakes_about_a_starting_run_are_named(train, options, unbroken, tmp_path):
    with pytest.raises(InputError, match="random_weights would discard"):
        train(model__path=unbroken.path)
    with pytest.raises(InputError, match="no checkpoint of step 9"):
        train(model__path=unbroken.path / "checkpoints/9", model__random_weights=False)
    shutil.copytree(unbroken.path, tmp_path / "run")
    with pytest.raises(InputError, match=r"give this workdir as a new run's model\.path"):
        train(**options | {"algorithm__name": "grpo", "reward__functions": "format"})
