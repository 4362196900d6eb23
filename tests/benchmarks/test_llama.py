"""llama.cpp's driver, with a stand-in for the program, and the GGUF file that it is given."""

import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.job import Job
from benchmarks.workloads import WORKLOADS
from jaxrl.storage.paths import locate

gguf = pytest.importorskip("gguf")

from benchmarks.drivers import llama_sampling  # noqa: E402
from benchmarks.gguf_file import convert  # noqa: E402

PROGRAM = """
import json, sys
if "--version" in sys.argv:
    print("version: 7 (abc)", file=sys.stderr)
    sys.exit()
with open(sys.argv[0] + ".calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
prompt = int(sys.argv[sys.argv.index("-npp") + 1])
print(json.dumps({"t_pp": prompt, "t_tg": 100 if sys.argv[-2:] == ["off", "-kvu"] else 200}))
"""


@pytest.fixture
def model(tmp_path):
    """Heads of 16 features. Every number in a row of a weight is that row's index."""
    folder = shutil.copytree(locate("example:reverse"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    rows = np.repeat(np.arange(32)[:, None], 64, axis=1).astype(ml_dtypes.bfloat16)
    weights = {f"model.layers.1.self_attn.{x}_proj.weight": rows for x in "kv"}
    save_file(weights, folder / "model.safetensors")
    return folder


def test_weights_become_float32_and_keys_are_ordered_for_llama_cpps_rope(model, tmp_path):
    convert(model, tmp_path / "model.gguf")
    tensors = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    head = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15]
    assert tensors["blk.1.attn_k.weight"][:, 0].tolist() == head + [16 + i for i in head]
    assert tensors["blk.1.attn_v.weight"][:, 0].tolist() == list(range(32))
    assert tensors["blk.1.attn_v.weight"].dtype == np.float32


def test_a_step_is_a_prefill_for_each_prompt_and_the_fastest_variants_decoding(model, tmp_path):
    program = tmp_path / "bench"
    program.write_text(f"#!{sys.executable}{PROGRAM}")
    program.chmod(0o755)
    prompts = ["1=", "123=", "12345=", "1234567="]
    settings = {"program": str(program)}
    job = Job(WORKLOADS["short-sampling"], str(model), prompts, steps=2, settings=settings)
    report = llama_sampling.run(job)
    for step in report.steps:
        assert step.sample_seconds == step.prompt_tokens[0] + step.prompt_tokens[-1] + 100
    assert report.versions == {"llama.cpp": "7 (abc)", "with": "-fa off -kvu"}
    calls = (tmp_path / "bench.calls").read_text().splitlines()
    assert len(calls) == 4 + 1
    assert "-ntg 64 -npl 16" in calls[-1]
