"""Real processes and real signals."""

import random
import signal
import time

import pytest

from jaxrl.cli import main
from tests import helpers
from tests.helpers import Folder, assert_identical, finish, flags, wait_for, write_rows

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

STEPS = 24


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("shared") / "d", 5)
    return {
        "data__train": data,
        "data__eval": data,
        "run__max_steps": STEPS,
        "eval__every_steps": 3,
        "checkpoint__every_steps": 2,
        "checkpoint__keep": 1,
        "optimizer__decay": "cosine",
    }


@pytest.fixture(scope="module")
def launch(fork, options):
    """Only a run that will get a signal needs a process of its own."""
    return lambda workdir: fork("train", f"--workdir={workdir}", *flags(**options))


@pytest.fixture(scope="module")
def unbroken(options, tmp_path_factory):
    return helpers.train(tmp_path_factory.mktemp("unbroken"), **options)


def wait_for_step(workdir, step, process):
    """For this process to write the step, and not for what an earlier one left."""
    started, file = time.time(), workdir / "samples" / f"{step:06d}.jsonl"

    def written():
        try:
            return file.stat().st_mtime > started
        except FileNotFoundError:
            return False

    wait_for(written, process)


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_sigkill_at_random_moments_and_in_saves_changes_no_bit(
    launch, options, unbroken, tmp_path, seed
):
    generator, torn_saves = random.Random(seed), 0

    def saving():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    for number, step in enumerate(range(2, STEPS - 4, 4)):
        process = launch(tmp_path)
        saved = max(
            (int(f.name) for f in tmp_path.glob("checkpoints/*") if f.name.isdecimal()), default=0
        )
        wait_for_step(tmp_path, max(step, saved + 1), process)
        if number % 2:
            time.sleep(generator.uniform(0, 0.15))
        else:
            wait_for(saving, process)
            time.sleep(generator.uniform(0, 0.03))
        process.kill()
        finish(process, -signal.SIGKILL)
        torn_saves += saving()
    helpers.train(tmp_path, **options)
    assert torn_saves
    assert_identical(Folder(tmp_path), unbroken)
    assert Folder(tmp_path).saved_steps == [STEPS]


def test_a_second_run_is_locked_out_and_a_signal_saves_and_exits_75(
    launch, options, unbroken, tmp_path, capsys
):
    for step, number in ((3, signal.SIGTERM), (13, signal.SIGINT)):
        process = launch(tmp_path)
        wait_for_step(tmp_path, step, process)
        if number == signal.SIGTERM:
            process.send_signal(signal.SIGSTOP)
            with helpers.only_devices(1):
                assert main.run(["train", f"--workdir={tmp_path}", *flags(**options)]) == 2
            assert "Another run is using" in capsys.readouterr().err
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in finish(process, 75)[1]
        assert Folder(tmp_path).saved_steps == Folder(tmp_path).column("step")[-1:]
    helpers.train(tmp_path, **options)
    assert_identical(Folder(tmp_path), unbroken)
