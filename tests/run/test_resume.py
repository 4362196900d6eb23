import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

from jaxrl.errors import InputError
from jaxrl.run.workdir import Workdir
from jaxrl.storage.paths import locate
from tests import fakes, helpers
from tests.helpers import assert_identical, write_rows

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "d", 4)
    return {
        "data__train": data,
        "data__eval": data,
        "run__max_epochs": 2,
        "run__max_steps": None,
        "eval__every_steps": 1,
        "checkpoint__every_steps": 1,
        "checkpoint__keep": None,
        "algorithm__kl_weight": 0.1,
        "optimizer__passes_per_step": 2,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, options):
    return fakes.train(tmp_path_factory.mktemp("unbroken"), **options)


@pytest.fixture(scope="module")
def real_unbroken(tmp_path_factory, options):
    return helpers.train(tmp_path_factory.mktemp("real"), **options)


@pytest.fixture
def real_copy(tmp_path, real_unbroken):
    return helpers.Folder(shutil.copytree(real_unbroken.path, tmp_path / "run"))


@pytest.fixture
def copy(tmp_path, unbroken):
    return helpers.Folder(shutil.copytree(unbroken.path, tmp_path / "run"))


def rewind(run, step):
    """What a kill leaves: later records, a torn line, and half of the next checkpoint."""
    (run.path / "summary.json").unlink()
    for later in run.saved_steps[step:]:
        folder = run.path / "checkpoints" / str(later)
        shutil.rmtree(folder / "weights")
        folder.rename(f"{folder}.orbax-checkpoint-tmp")
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')


@pytest.mark.parametrize("step", range(5))
def test_a_resume_from_any_step_is_the_unbroken_run(fake_train, options, unbroken, copy, step):
    rewind(copy, step)
    assert_identical(fake_train(**options), unbroken)
    assert copy.saved_steps == [1, 2, 3, 4]


def test_a_real_model_resumes_to_the_unbroken_run(train, options, real_unbroken, real_copy):
    rewind(real_copy, 2)
    assert_identical(train(**options), real_unbroken)
    assert real_copy.saved_steps == [1, 2, 3, 4]


def test_evaluation_sets_that_a_resume_adds_also_measure_the_starting_model(
    train, options, real_unbroken, real_copy
):
    rewind(real_copy, 3)
    (real_copy.path / "eval.jsonl").unlink()
    assert train(**options).evaluations == [real_unbroken.evaluations[step] for step in (0, 3, 4)]


def test_versions_count_updates_and_the_reference_is_the_start(real_unbroken):
    assert [set(s["policy_versions"]) for s in real_unbroken.samples[::8]] == [{0}, {2}, {4}, {6}]
    assert max(real_unbroken.column("train/logprob_gap_max")) < 1e-5
    assert real_unbroken.column("train/kl")[-1] > real_unbroken.column("train/kl")[0] > 0


def test_a_missing_evaluation_is_made_up(fake_train, options, unbroken, copy):
    rewind(copy, 2)
    lines = (copy.path / "eval.jsonl").read_text().splitlines(keepends=True)
    (copy.path / "eval.jsonl").write_text("".join(lines[:2]))
    assert fake_train(**options).evaluations == unbroken.evaluations


def test_raising_either_limit_continues_a_finished_run(fake_train, options, unbroken):
    assert fake_train(**options | {"run__max_steps": 1}).summary["step"] == 1
    assert fake_train(**options | {"run__max_epochs": 1}).summary["step"] == 2
    assert_identical(fake_train(**options), unbroken)


@pytest.mark.parametrize("change", [{}, {"run__max_steps": 9}, {"run__max_epochs": 1}])
def test_a_finished_run_is_left_as_it_is(fake_train, options, copy, change):
    before = copy.contents()
    assert fake_train(**options | change).contents() == before


def test_other_changes_are_applied_and_reported(fake_train, options, copy, tmp_path, capsys):
    rewind(copy, 3)
    moved = shutil.copy(options["data__train"], tmp_path / "moved")
    run = fake_train(**options | {"optimizer__learning_rate": 0.5, "data__train": moved})
    assert run.column("train/learning_rate") == [1e-3, 1e-3, 1e-3, 0.5]
    assert "changed optimizer.learning_rate: 0.001 -> 0.5" in capsys.readouterr().err


def test_a_checkpoint_opens_on_another_mesh(train, options, real_unbroken, real_copy):
    rewind(real_copy, 3)
    run = train(devices=4, mesh__sequence=2, mesh__tensor=2, **options)
    helpers.assert_same_to_rounding(run, real_unbroken)


def test_a_refused_resume_says_what_changed_and_touches_nothing(
    fake_train, options, copy, tmp_path
):
    rewind(copy, 2)
    model = shutil.copytree(locate("example:reverse"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 5.0}))
    before = copy.contents()
    for change, message in [
        ({"run__seed": 1}, "run.seed: 0 -> 1"),
        ({"rollout__samples_per_prompt": 2}, "rollout.samples_per_prompt: 4 -> 2"),
        ({"data__train": write_rows(tmp_path / "d", 5)}, r"data.train: .*4 rows -> 5"),
        ({"data__prompt_key": "answer"}, "data.prompt_key: None -> 'answer'"),
        ({"model__path": model}, r"model.path: other rope_theta \(10000.0 -> 5.0\)"),
    ]:
        with pytest.raises(InputError, match=message):
            fake_train(**options | change)
    assert copy.contents() == before


def test_each_host_receives_the_carried_samples_once(copy):
    file = copy.path / "checkpoints/4/state/metadata"
    state = json.loads(file.read_text())
    size = 1_000_000
    state["collector"]["running"] = ["x" * size]
    file.write_text(json.dumps(state))
    (copy.path / "checkpoints/4/_CHECKPOINT_METADATA").unlink()  # It has the state's digest.

    def read(hosts):
        return Workdir(locate(str(copy.path)), hosts).read_checkpoint(), hosts.received_bytes

    for received, received_bytes in fakes.on_hosts(4, read):
        assert received.collector == state["collector"]
        assert size < received_bytes < 1.5 * size


def test_a_newer_format_is_refused(fake_train, options, copy):
    file = copy.path / "checkpoints" / "4" / "state" / "metadata"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        fake_train(**options)


def test_a_real_run_goes_back_from_a_damaged_checkpoint(train, options, real_unbroken, real_copy):
    rewind(real_copy, 3)
    shutil.rmtree(real_copy.path / "checkpoints" / "3" / "optimizer")
    assert_identical(train(**options), real_unbroken)
    assert (real_copy.path / "damaged" / "checkpoint-3" / "weights").is_dir()


def test_a_folder_of_something_else_is_not_overwritten(fake_train, tmp_path):
    shutil.copytree(locate("example:reverse"), tmp_path / "run")
    with pytest.raises(InputError, match="not a jaxrl run"):
        fake_train()


def test_a_failed_restore_is_not_blamed_on_the_checkpoint(train, options, real_copy, monkeypatch):
    lost_peer = mock.Mock(side_effect=ValueError("UNKNOWN: Connection closed by peer"))
    monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", lost_peer)
    with pytest.raises(ValueError, match="closed by peer") as raised:
        train(**options | {"run__max_epochs": 3})
    assert not isinstance(raised.value, InputError)


def test_a_finished_run_makes_a_lost_last_checkpoint_again(fake_train, options, unbroken, copy):
    shutil.rmtree(copy.path / "checkpoints" / "4")
    assert_identical(fake_train(**options), unbroken)


@pytest.mark.parametrize("name", [pytest.param("sgd", marks=pytest.mark.slow), "adafactor"])
def test_a_users_optimizer_resumes_and_another_starts_anew(train, name, capsys):
    options = {"optimizer__function": f"optax:{name}", "optimizer__decay": "linear"}
    options |= {"optimizer__decay_updates": 4}
    train(run__max_steps=1, **options)
    resumed, unbroken = train(**options), train("unbroken", **options)
    assert resumed.metrics == unbroken.metrics
    jax.tree.map(np.testing.assert_array_equal, resumed.arrays(), unbroken.arrays())
    assert "starts anew" not in capsys.readouterr().err
    assert train(run__max_steps=3).arrays("optimizer")["count"] == 1
    assert "starts anew" in capsys.readouterr().err
