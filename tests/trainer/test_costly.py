"""What a large model keeps for its backward pass on a CPU. `test_families.py` checks the result."""

import pytest

import jaxrl
from jaxrl.algorithms.sft import SupervisedFineTuning
from jaxrl.trainer.sizes import BatchShape
from tests import helpers
from tests.models import tiny

SHAPE = BatchShape(
    row_tokens=512, rows_per_shard=1, longest_sample=512, head_chunk_tokens=128, scan_layers=False
)


def keeping_all_and_keeping_little(folder, monkeypatch):
    config = helpers.config(model__path=folder, algorithm__name="sft")
    loss = SupervisedFineTuning(config, reference=None).loss
    for threshold in (10**9, 0):
        monkeypatch.setattr("jaxrl.models.model._LARGE_PARAMETERS", threshold)
        yield jaxrl.Trainer(helpers.model(config)).programs(SHAPE, loss)["gradient"].lower()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_no_product_and_no_loop_is_computed_again(tmp_path, monkeypatch, name):
    tiny.save_config(name, tmp_path)
    plain, saving = (x.as_text() for x in keeping_all_and_keeping_little(tmp_path, monkeypatch))
    assert plain != saving
    for operation in ("stablehlo.dot_general", "stablehlo.while", "stablehlo.sort"):
        assert 0 < saving.count(operation) <= plain.count(operation), operation


@pytest.mark.slow
def test_a_third_of_the_memory_is_saved(tmp_path, monkeypatch):
    tiny.save_config("qwen3_moe", tmp_path, num_hidden_layers=8)
    plain, saving = (
        lowered.compile().memory_analysis().temp_size_in_bytes
        for lowered in keeping_all_and_keeping_little(tmp_path, monkeypatch)
    )
    assert saving < plain * 2 / 3
