"""What the tests share: a tiny run, readers for its folder, and an independent Llama."""

import contextlib
import datetime
import json
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxrl
from jaxrl.config.parse import parse
from jaxrl.config.resolve import resolve
from jaxrl.distributed.hosts import HostGroup
from jaxrl.distributed.mesh import training_mesh
from jaxrl.models.loading import open_model
from jaxrl.run import builder
from jaxrl.sampler.requests import rollout_params
from jaxrl.sampler.sequence import Request
from jaxrl.types import Draw, Group, Prompt, Score, Trajectory

ROOT = Path(__file__).parents[1]
REWARDS = str(ROOT / "tests" / "rewards_for_tests.py")
AGENTS = str(ROOT / "tests" / "agents_for_tests.py")
TODAY = datetime.date(2026, 1, 2)
TINY = {
    "model.path": "example:reverse",
    "model.random_weights": True,
    "model.dtype": "float32",
    "data.train": "example:reverse/eval.jsonl",
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 8,
    "reward.functions": [f"{REWARDS}:varied"],
    "reward.workers_per_host": 1,
    "optimizer.learning_rate": 1e-3,
    "run.max_steps": 2,
    "log.samples": True,
}


def settings(**changes):
    """The tiny run's settings, with `section__name=value` changes."""
    return TINY | {name.replace("__", "."): value for name, value in changes.items()}


def resolved(**changes):
    """The defaults, with `section__name=value` changes and the preset."""
    return resolve(parse({}, {name.replace("__", "."): value for name, value in changes.items()}))


def own(name):
    return f"{ROOT}/tests/functions_for_tests.py:{name}"


def agent(name):
    return {"rollout__agent": f"{AGENTS}:{name}"}


def reward(*names):
    return [f"{REWARDS}:{name}" for name in names]


@contextlib.contextmanager
def only_devices(count):
    def smaller(config, devices):
        return training_mesh(config, devices[:count])

    with mock.patch("jaxrl.models.model.training_mesh", smaller):
        yield


def config(**changes):
    """The tiny run's resolved config."""
    return resolve(parse({}, settings(**changes)))


def model(config, devices=1):
    """The model of a config, as a run opens it."""
    with only_devices(devices):
        return open_model(config.model, config.mesh, HostGroup(), seed=config.run.seed, date=TODAY)


def train(workdir, devices=1, **changes):
    with only_devices(devices):
        jaxrl.train(parse({}, settings(**changes)), workdir)
    return Folder(workdir)


def sampler(config, model, prompts, group_size):
    """A sampler that is sized for a group for each prompt."""
    demand = builder.sampler_demand(config, model, len(prompts), group_size, max(map(len, prompts)))
    return builder.build_sampler(config, model, demand)


def sample(config, sampler, params, prompts, group_size):
    """The outputs of a group for each prompt, in index order, by the `rollout` settings."""
    requests = [
        Request(sample_index=index, prompt=prompt, params=rollout_params(config), group=group)
        for group, prompt in enumerate(prompts)
        for index in range(group * group_size, (group + 1) * group_size)
    ]
    sampler.set_params(params)
    outputs = [output for new in sampler.generate(requests) for output in new]
    return sorted(outputs, key=lambda output: output.sample_index)


def flags(**changes):
    return [
        f"--config.{name}={str(value) if isinstance(value, Path) else value!r}"
        for name, value in settings(**changes).items()
    ]


def cache_variables():
    """With these, a child process compiles as this one does, and into the same cache."""
    return {
        "XLA_FLAGS": os.environ["XLA_FLAGS"],
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def start(*arguments, devices=1, env=None, **options):
    """`jaxrl` in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "jaxrl", *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | cache_variables() | (env or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


def finish(process, status=0, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def finish_all(processes, status=0):
    return [finish(process, status) for process in processes]


def wait_for(condition, process, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, f"{process.returncode}: {process.communicate()[1][-2000:]}"
        assert time.monotonic() < deadline
        time.sleep(0.002)


def write_rows(path, rows):
    """Rows as given, or that many with prompts of different lengths."""
    if isinstance(rows, int):
        rows = [{"prompt": f"{i}{'7' * (i % 5)}=", "answer": str(i)} for i in range(rows)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Folder:
    path: Path

    @property
    def metrics(self):
        """Without `perf/`, which alone may differ between two runs."""
        steps = read_lines(self.path / "metrics.jsonl")
        return [{k: v for k, v in step.items() if not k.startswith("perf/")} for step in steps]

    @property
    def evaluations(self):
        file = self.path / "eval.jsonl"
        return read_lines(file) if file.exists() else []

    @property
    def samples(self):
        return [s for file in sorted(self.path.glob("samples/*")) for s in read_lines(file)]

    @property
    def eval_samples(self):
        """By step."""
        return {int(file.stem): read_lines(file) for file in self.path.glob("eval_samples/*")}

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def saved_steps(self):
        return sorted(int(folder.name) for folder in (self.path / "checkpoints").iterdir())

    def column(self, name):
        return [step[name] for step in self.metrics]

    def rows_drawn(self):
        return list({s["draw_index"]: s["row_index"] for s in self.samples}.values())

    def arrays(self, item="weights", step=None):
        """A part of the checkpoint of this step, by default the last."""
        folder = self.path / "checkpoints" / str(step or self.saved_steps[-1]) / item
        with ocp.PyTreeCheckpointer() as reader:
            tree = reader.metadata(folder).item_metadata.tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            return reader.restore(folder, restore_args=as_numpy)

    def contents(self):
        return {
            f: (f.read_bytes(), f.stat().st_mtime_ns) for f in self.path.rglob("*") if f.is_file()
        }


def assert_identical(a, b):
    assert a.metrics == b.metrics
    assert a.samples == b.samples
    assert a.evaluations == b.evaluations
    assert a.eval_samples == b.eval_samples
    assert a.summary == b.summary
    for item in ("weights", "optimizer"):
        jax.tree.map(np.testing.assert_array_equal, a.arrays(item), b.arrays(item))


def assert_same_to_rounding(a, b, added_metrics=""):
    """`added_metrics` is a pattern of those that `b` is too old to have."""
    for x, y in zip(a.samples, b.samples, strict=True):
        for p, q in zip([x, *x.get("turns", ())], [y, *y.get("turns", ())], strict=True):
            logprobs = (record.pop("logprobs", None) or [] for record in (p, q))
            np.testing.assert_allclose(*logprobs, atol=1e-4)
        assert {"source": None} | x == {"source": None} | y  # An old record lacks it.
    for x, y in zip(a.metrics + a.evaluations, b.metrics + b.evaluations, strict=True):
        assert x.keys() >= y.keys()
        assert not [name for name in x.keys() - y.keys() if not re.fullmatch(added_metrics, name)]
        for name in y:
            np.testing.assert_allclose(x[name], y[name], rtol=1e-4, atol=1e-5, err_msg=name)


def trajectory(index=0, tokens=(3,), reward=None, advantage=None, entropy=0.0):
    zeros = np.zeros(len(tokens), np.float32)
    versions = np.zeros(len(tokens), np.int32)
    return Trajectory(
        sample_index=index,
        tokens=np.array(tokens, np.int32),
        fields={
            "sampled_logprobs": zeros,
            "entropies": zeros + entropy,
            "policy_versions": versions,
        },
        stop_reason="stop",
        score=Score(reward, () if reward is None else (reward,)),
        advantage=advantage,
    )


def group(trajectories, prompt=(1, 3), index=0):
    return Group(Draw(index, 0, index, Prompt("", None, {}, list(prompt))), tuple(trajectories))


@jax.default_matmul_precision("highest")
def plain_logprobs(architecture, weights, tokens, temperature=1.0):
    """Next-token log-probabilities of one sequence, by a Llama that shares no code with jaxrl."""
    a, n = architecture, len(tokens)

    def norm(x, name):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + a.rms_norm_eps) * weights[name]

    def rotate(x):
        half = a.head_dim // 2
        turn = np.exp(1j * np.outer(np.arange(n), a.rope_theta ** (-np.arange(half) / half)))
        z = (x[..., :half] + 1j * x[..., half:]) * turn[:, None]
        return jnp.concatenate([z.real, z.imag], -1)

    x = weights["model.embed_tokens.weight"][jnp.asarray(tokens)]
    for layer in (f"model.layers.{i}" for i in range(a.num_hidden_layers)):
        h = norm(x, f"{layer}.input_layernorm.weight")
        q, k, v = (
            (h @ weights[f"{layer}.self_attn.{p}_proj.weight"].T).reshape(n, -1, a.head_dim)
            for p in "qkv"
        )
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += mixed.reshape(n, -1) @ weights[f"{layer}.self_attn.o_proj.weight"].T
        h = norm(x, f"{layer}.post_attention_layernorm.weight")
        gate, up, down = (weights[f"{layer}.mlp.{p}_proj.weight"] for p in ("gate", "up", "down"))
        x += (jax.nn.silu(h @ gate.T) * (h @ up.T)) @ down.T
    return jax.nn.log_softmax(
        norm(x, "model.norm.weight") @ weights["lm_head.weight"].T / temperature
    )
