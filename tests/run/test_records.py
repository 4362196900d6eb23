import json
import os
import struct
import subprocess
import sys
import threading
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import pytest
from tensorboardX.proto.event_pb2 import Event

from jaxrl.config.parse import SECTIONS, parse
from jaxrl.distributed.compilation import configure_cache
from tests import helpers

pytestmark = pytest.mark.usefixtures("inline_rewards")

METRICS = """
reward/mean reward/std reward/unscored reward/pass@1 reward/pass@2 reward/pass@4
reward/uniform_groups reward/varied/mean length/mean length/max length/truncated correct/count
correct/length_mean correct/length_p25 correct/length_p50 correct/length_p75 correct/entropy
train/loss train/grad_norm train/learning_rate train/entropy train/kl train/clip_fraction
train/logprob_gap_max train/updates train/skipped_updates data/epoch data/offset data/drawn
data/trained data/filtered data/failed data/pending perf/step_seconds perf/sample_seconds
perf/update_seconds perf/tokens_per_second perf/mfu perf/compilations perf/decode_steps
perf/decode_batch perf/cache_use perf/prefill_tokens perf/preemptions perf/wait_seconds
perf/train_tokens train/staleness_max train/staleness_mean train/correction_clip_fraction
"""
FIELDS = """
sample_index draw_index source epoch row_index prompt answer completion prompt_tokens tokens
logprobs policy_versions stop_reason reward advantage status
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = helpers.write_rows(tmp_path_factory.mktemp("data") / "d", 11)
    return helpers.train(
        tmp_path_factory.mktemp("run"),
        data__train=data,
        data__eval=data,
        rollout__prompts_per_step=3,
        run__max_steps=None,
        algorithm__kl_weight=0.1,
        log__profile_steps=[2],
        checkpoint__every_steps=2,
    )


def tensorboard_scalars(folder):
    (file,) = folder.iterdir()
    data, scalars = file.read_bytes(), {}
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    return scalars


def test_every_metric_reaches_jsonl_and_tensorboard(run):
    steps = helpers.read_lines(run.path / "metrics.jsonl")
    assert steps[0].keys() == {"step", *METRICS.split()}
    assert run.evaluations[0].keys() > {
        "eval/prompts",
        "eval/accuracy",
        "eval/reward_mean",
        "eval/pass@1",
    }
    logged = {
        (r["step"], k): v for r in steps + run.evaluations for k, v in r.items() if k != "step"
    }
    assert tensorboard_scalars(run.path / "tensorboard") == pytest.approx(logged)


def test_the_first_step_has_no_kl(run):
    assert run.column("train/kl")[0] < 1e-10


def test_mixed_lengths_and_a_partial_batch_compile_nothing_after_the_first_step(run):
    counts = [step["perf/compilations"] for step in helpers.read_lines(run.path / "metrics.jsonl")]
    assert counts == [counts[0]] * 4
    assert counts[0] > 0


def test_a_chosen_step_is_traced_with_named_phases(run):
    (file,) = run.path.glob("profile/plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    names = Counter(e.name for plane in planes for line in plane.lines for e in line.events)
    assert (file.parent.name, names["sampling"], names["updating"]) == ("000002", 1, 1)
    assert all(names[name] for name in ("prefill", "decode", "packing", "gradient", "optimizer"))


def compilations_of(run):
    """By the name of each program, the threads that compiled it during `run()`."""

    def listen(event, _, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            threads.setdefault(fun_name, []).append(threading.current_thread().name)

    threads = {}
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return threads


def test_what_is_compiled_ahead_is_not_compiled_again(train, monkeypatch):
    monkeypatch.setattr("jaxrl.models.model._LARGE_PARAMETERS", 0)
    threads = compilations_of(lambda: train(devices=2))
    assert threads["jit(_accumulate)"] == threads["jit(apply_update)"] == ["compile ahead"]


def test_evaluation_uses_the_programs_of_training(train, tmp_path):
    held_out = helpers.write_rows(tmp_path / "d", [{"prompt": "1" * 200}] * 30)
    threads = compilations_of(lambda: train(data__eval=held_out, eval__samples_per_prompt=3))
    assert len(threads["jit(_decode)"]) == len(threads["jit(_extend)"]) == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_programs_are_cached_on_disk_unless_jax_is_told_not_to(tmp_path, enabled):
    program = (
        "from jaxrl.distributed.compilation import *; configure_cache(); jax.numpy.arange(3) + 1"
    )
    env = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_ENABLE_COMPILATION_CACHE": str(enabled),
    }
    subprocess.run([sys.executable, "-c", program], env=os.environ | env, check=True)
    assert bool(list(tmp_path.glob("jaxrl/compiled/jit_add*"))) == enabled


def test_a_damaged_compilation_cache_gives_one_warning(capsys):
    def compile_both():
        return [int(jax.jit(lambda x, n=n: x * n + 4141)(2)) for n in (3, 5)]

    cache = Path(jax.config.jax_compilation_cache_dir)
    expected = compile_both()
    cut_short = mock.patch("jax._src.lru_cache.LRUCache.get", return_value=b"cut")
    with warnings.catch_warnings(record=True) as shown, cut_short:
        warnings.simplefilter("always")
        configure_cache()
        assert compile_both() == expected
        warnings.warn("something else", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["something else"]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: the compilation cache in {cache} failed")


def test_a_resume_compiles_the_gradient_once(train, capsys):
    train(run__max_steps=1)
    capsys.readouterr()
    train(run__max_steps=4)
    assert capsys.readouterr().err.count("compiling the gradient") == 1


def test_samples_are_in_index_order_and_keep_their_stop_token_out_of_the_text(run):
    assert [s["sample_index"] for s in run.samples] == list(range(44))
    for sample in run.samples:
        assert sample.keys() == set(FIELDS.split())
        assert len(sample["tokens"]) == len(sample["logprobs"]) == len(sample["policy_versions"])
        assert (sample["tokens"][-1] == 2) == (sample["stop_reason"] == "stop")
        assert "</s>" not in sample["completion"]


def test_config_json_has_the_resolved_settings(run):
    stored = json.loads((run.path / "config.json").read_text())
    config = parse({section: stored[section] for section in SECTIONS})
    assert (config.mesh.fsdp, config.algorithm.clip_low, config.run.max_epochs) == (1, 0.2, 1)
    assert config.rollout.slots_per_replica == 12
    assert stored["versions"]["jax"]
    assert stored["format_version"] == 1
