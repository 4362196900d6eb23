import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.cli import main
from jaxrl.errors import InputError
from tests import helpers
from tests.helpers import assert_identical
from tests.trainer import support

pytestmark = pytest.mark.usefixtures("shared_programs")

LORA = {
    "model__lora_rank": 2,
    "algorithm__kl_weight": 0.1,
    "optimizer__learning_rate": 0.01,
    "run__max_steps": 3,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return helpers.train(tmp_path_factory.mktemp("unbroken"), **LORA)


def test_the_sampler_has_the_adapter_and_the_reference_is_the_start(unbroken):
    first, *_, last = unbroken.column("train/kl")
    assert first < 1e-10
    assert last > 1e-3
    assert max(unbroken.column("train/logprob_gap_max")) < 1e-4


def test_a_checkpoint_holds_only_the_adapter_and_resumes_exactly(train, unbroken):
    names = unbroken.arrays().keys()
    assert len(names) == 2 * 7 * 2
    assert all(".lora_" in name for name in names)
    assert unbroken.arrays("optimizer")["mu"].keys() == names
    train(**LORA | {"run__max_steps": 1})
    for change in ({"model__lora_rank": 0}, {"model__lora_alpha": 3}):
        with pytest.raises(InputError, match=r"(?i)another run.*\n.*lora"):
            train(**LORA | change)
    assert_identical(train(**LORA), unbroken)


def test_the_reference_shares_the_base_which_has_the_compute_type():
    trainer, algorithm = support.engine(
        model__dtype="bfloat16", model__lora_targets="v_proj", **LORA
    )
    policy = trainer.params
    reference = algorithm.frozen_models["reference"].params
    adapter = trainer.model.network.adapter
    assert [name.split(".", 4)[-1] for name in adapter[:2]] == [
        "v_proj.lora_A.weight",
        "v_proj.lora_B.weight",
    ]
    assert len(adapter) == 4
    for name, weight in policy.items():
        is_adapter = name in adapter
        assert (weight is not reference[name]) == is_adapter == (weight.dtype == np.float32)


def test_a_run_from_a_trained_adapter_has_that_adapter_as_its_reference(train, unbroken, tmp_path):
    output = tmp_path / "adapter"
    assert (
        main.run(["export", f"--workdir={unbroken.path}", f"--output={output}", "--adapter"]) == 0
    )
    run = train(model__lora_path=output, **LORA)
    assert run.column("train/kl")[0] < 1e-10
    assert run.samples[0]["logprobs"] != unbroken.samples[0]["logprobs"]

    for change, message in [
        ({"model__lora_rank": 3}, r"r=2; set model\.lora_rank"),
        ({"model__lora_alpha": 1}, r"set model\.lora_alpha"),
        ({"model__lora_targets": "q_proj"}, r"model\.lora_targets match"),
        ({"model__lora_targets": "lm_head"}, "must be some of"),
        ({"model__lora_rank": 0}, r"needs model\.lora_rank"),
    ]:
        with pytest.raises(InputError, match=message):
            train("other", model__lora_path=output, **LORA | change)
    file = output / "adapter_config.json"
    plain = json.loads(file.read_text())
    for variant in ({"use_rslora": True}, {"init_lora_weights": "pissa"}):
        file.write_text(json.dumps(plain | variant))
        with pytest.raises(InputError, match="only plain LoRA"):
            train("other", model__lora_path=output, **LORA)


def test_an_adapter_on_a_trained_run_is_exported_a_file_at_a_time(train, tmp_path, monkeypatch):
    base = train("base", run__max_steps=1)
    run = train(model__path=base.path, model__random_weights=False, **LORA | {"run__max_steps": 1})
    monkeypatch.setattr("jaxrl.models.hf.export.SHARD_BYTES", 100_000)
    assert main.run(["export", f"--workdir={run.path}", f"--output={tmp_path}/out"]) == 0
    files = list(tmp_path.glob("out/*.safetensors"))
    exported = {name: value for file in files for name, value in load_file(file).items()}
    assert len(files) > 1
    adapter = run.arrays()
    for name, value in base.arrays().items():
        up, down = (adapter.get(name.replace(".weight", f".lora_{x}.weight")) for x in "BA")
        expected = value if up is None else value + 32 / 2 * up @ down
        np.testing.assert_allclose(exported[name], expected, atol=1e-6, err_msg=name)
