import contextlib
import gc
import importlib.metadata
import os
import pkgutil
import sys
from unittest import mock

# Before JAX loads, here and in every process that a test starts: CPU only, no metadata server.
os.environ |= {
    "JAX_PLATFORMS": os.environ.get("JAXRL_TEST_PLATFORM", "cpu"),
    "JAX_NUM_CPU_DEVICES": "8",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Tiny models spend their time compiling. The shipped examples are tested without these.
    "XLA_FLAGS": "--xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    * importlib.metadata.version("jaxlib").startswith("0.10."),
}
if os.environ["JAX_PLATFORMS"] == "cpu":
    sys.path.insert(0, f"{sys.prefix}/gpu-compiler")  # where `make gpu-compiler` installs it

# Importing and tracing make many objects that last, and by default Python looks at them too often.
gc.set_threshold(50_000, 20, 20)

import jax
import pytest

from jaxrl.models.network import Network
from jaxrl.plan.topology import has_gpu_compiler
from tests import fakes, fork_server, gcs_stand_in, helpers

# The classes that hold jitted programs, each by the name under which a run looks it up.
PROGRAM_CONSTRUCTORS = (
    "jaxrl.sampler.build.ModelRunner",
    "jaxrl.trainer.trainer.TrainerPrograms",
    "jaxrl.trainer.trainer.Optimizer",
)
# For each constructor. Compiled programs take memory maps, of which a process has a limited number.
KEPT_PROGRAMS = 32


def pytest_collection_modifyitems(items):
    """The longest files first, so that no worker idles at the end."""
    longest = {
        "test_against_transformers.py",
        "test_episodes.py",
        "test_examples.py",
        "test_families.py",
        "test_gpu_check.py",
        "test_hosts.py",
        "test_interruption.py",
        "test_layouts.py",
        "test_sampler.py",
        "test_stored_runs.py",
        "test_tpu.py",
    }
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """One cache on disk for all workers. `helpers.cache_variables` gives it to child processes."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    jax.config.update("jax_compilation_cache_dir", str(shared / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def _built_programs():
    """By constructor, a list of (arguments, object) with the most recently used last."""
    return {}


def _comparable(argument):
    return (argument.spec, argument.lora) if isinstance(argument, Network) else argument


def _reusing(target, built_programs):
    """A stand-in for the constructor `target` that returns one object for equal arguments."""
    construct = pkgutil.resolve_name(target)

    def find_or_construct(*arguments, **keywords):
        key = (
            [_comparable(argument) for argument in arguments],
            {name: _comparable(argument) for name, argument in keywords.items()},
        )
        built = built_programs.setdefault(target, [])
        keys = [known for known, _ in built]
        if key in keys:
            _, programs = built.pop(keys.index(key))
        else:
            programs = construct(*arguments, **keywords)
        built.append((key, programs))
        del built[:-KEPT_PROGRAMS]
        return programs

    return find_or_construct


@pytest.fixture(scope="module")
def shared_programs(_built_programs):
    """Runs reuse the programs that any module with this fixture has built from equal arguments.

    That saves tracing them again. It does not suit tests that count compilations.
    """
    with contextlib.ExitStack() as patches:
        for target in PROGRAM_CONSTRUCTORS:
            patches.enter_context(mock.patch(target, _reusing(target, _built_programs)))
        yield


@pytest.fixture
def own_programs(_built_programs):
    """For a test that patches traced code: it takes no shared program, and leaves none behind."""
    with mock.patch.dict(_built_programs, clear=True):
        yield


@pytest.fixture
def train(tmp_path):
    """Train the tiny model in this process; see `helpers.train`."""
    return lambda name="run", **options: helpers.train(tmp_path / name, **options)


@pytest.fixture
def fake_train(tmp_path):
    """Like `train`, with a fake sampler and trainer; see `fakes.train`."""
    return lambda name="run", **options: fakes.train(tmp_path / name, **options)


@pytest.fixture(scope="module")
def inline_rewards():
    """The runs of this process start no reward process."""
    with fakes.inline_rewards():
        yield


@pytest.fixture
def gpu_compiler(monkeypatch):
    """For a test that compiles for H100s, as a user with no memory setting would."""
    if not has_gpu_compiler():
        give_up = pytest.fail if os.environ.get("JAXRL_TEST_NEEDS_GPU_COMPILER") else pytest.skip
        give_up("needs the GPU compiler: make gpu-compiler")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)


@pytest.fixture(scope="session")
def hosts():
    """Start `jaxrl` as several processes on loopback. `own(i)` gives one its own arguments."""
    started = []

    def hosts(count, *arguments, own=lambda _: (), **options):
        joining = f"--coordinator_address={helpers.free_address()}", f"--num_processes={count}"
        for i in range(count):
            started.append(
                helpers.start(*arguments, *joining, f"--process_id={i}", *own(i), **options)
            )
        return started[-count:]

    yield hosts
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def fork(tmp_path_factory, _compile_each_program_once):
    """Like `helpers.start`, but the process has done its imports already."""
    folder = tmp_path_factory.mktemp("forked")
    with contextlib.closing(fork_server.ForkServer(folder, helpers.cache_variables())) as server:
        yield server.start


@pytest.fixture(scope="session")
def fork_hosts(fork):
    """Like `hosts`, but the processes have done their imports already."""

    def fork_hosts(count, *arguments, own=lambda _: (), **options):
        joining = f"--coordinator_address={helpers.free_address()}", f"--num_processes={count}"
        return [
            fork(*arguments, *joining, f"--process_id={index}", *own(index), **options)
            for index in range(count)
        ]

    return fork_hosts


@pytest.fixture(scope="session")
def _storage():
    server = gcs_stand_in.Storage()
    os.environ.update(server.env)
    yield server
    server.shutdown()


@pytest.fixture
def storage(_storage):
    """An empty gs://bucket, for this process and those that it starts."""
    _storage.objects.clear()
    _storage.sent.clear()
    yield _storage
    assert _storage.unknown_requests == []


@pytest.fixture(scope="session")
def smollm2():
    from jaxrl.errors import InputError, RunError
    from jaxrl.models.hf.hub import find_folder

    try:
        return find_folder("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=True)
    except (InputError, RunError) as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
