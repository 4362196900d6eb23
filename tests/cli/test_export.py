import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.cli import main
from tests import helpers

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return helpers.train(tmp_path_factory.mktemp("run"), model__dtype="bfloat16", run__max_steps=1)


def export(run, output, *flags):
    return main.run(["export", f"--workdir={run.path}", f"--output={output}", *flags])


@pytest.mark.parametrize(("flags", "dtype"), [([], "bfloat16"), (["--dtype=float32"], "float32")])
def test_an_export_has_the_runs_compute_type_unless_given_another(run, tmp_path, flags, dtype):
    before = run.contents()
    (link := tmp_path.with_name(f"{tmp_path.name}-link")).symlink_to(tmp_path)
    assert export(run, link, *flags) == 0
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == dtype
    exported = load_file(tmp_path / SHARD)
    for name, weight in run.arrays().items():
        np.testing.assert_array_equal(exported.pop(name), weight.astype(dtype), strict=True)
    assert not exported
    assert run.contents() == before


def test_an_export_to_a_bucket_starts_another_run(run, storage):
    assert export(run, "gs://bucket/out", "--dtype=float32") == 0
    model = helpers.model(
        helpers.config(model__path="gs://bucket/out", model__random_weights=False)
    )
    assert model.tokenizer.fingerprint == helpers.model(helpers.config()).tokenizer.fingerprint
    params = {name: np.array(param) for name, param in model.starting_params().items()}
    np.testing.assert_equal(params, run.arrays())


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(run, tmp_path, monkeypatch, capsys):
    assert export(run, run.path) == 2
    assert export(run, tmp_path / "out", "--adapter") == 2
    assert export(run, tmp_path / "out", "--config.model.dtype=float32") == 2
    monkeypatch.setattr("jaxrl.models.hf.export._json", lambda _: open(tmp_path))  # noqa: SIM115
    assert export(run, tmp_path / "out") == 2
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("not an empty folder", "no adapter", "Cannot export"))
    assert not list(tmp_path.iterdir())
