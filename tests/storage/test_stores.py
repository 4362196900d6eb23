"""A workdir in a bucket."""

from pathlib import Path
from unittest import mock

import pytest
from google.api_core.exceptions import ServiceUnavailable

import jaxrl
from jaxrl.config.parse import parse
from jaxrl.errors import InputError, RunError
from jaxrl.run.workdir import Workdir
from jaxrl.storage import stores
from jaxrl.storage.gcs import GcsPath
from jaxrl.storage.paths import locate
from jaxrl.storage.stores import BucketStore
from tests import fakes, helpers

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.fixture
def leased_store(storage, monkeypatch):
    monkeypatch.setattr(stores, "RENEW_SECONDS", 0.5)
    made = []

    def leased_store():
        made.append(BucketStore(locate("gs://bucket/run")))
        made[-1].acquire_lease()
        return made[-1]

    yield leased_store
    for store in made:
        store.close()


def test_appends_continue_what_an_earlier_run_uploaded(leased_store, storage):
    for lines in ([b"1\n", b"2\n"], [b"3\n"]):
        store = leased_store()
        for line in lines:
            store.append("log", line)
            store.sync()
        store.append("log", b"-")
        store.close()
    assert {k: v[0] for k, v in storage.objects.items()} == {"run/log": b"1\n2\n-3\n-"}


@pytest.mark.usefixtures("no_backoff")
def test_records_outlast_an_outage_and_arrive_once(leased_store, storage):
    store = leased_store()
    store.append("log", b"1")
    store.sync()
    with mock.patch.object(storage, "outage", 503):
        store.append("log", b"2")
        with pytest.raises(RunError, match="A request for gs://bucket/run"):
            store.sync()

    def lose_the_reply(path, data):
        storage.put("run/log", data)
        raise RunError("no reply")

    with mock.patch.object(GcsPath, "write_bytes", lose_the_reply), pytest.raises(RunError):
        store.sync()
    store.append("log", b"3")
    store.sync()
    assert storage.objects["run/log"][0] == b"123"


def test_a_live_lease_refuses_a_second_run_and_stays(leased_store, storage):
    first = leased_store()
    with pytest.raises(InputError, match="Another run is using the workdir gs://bucket/run"):
        leased_store()
    first.replace("summary", b"mine")
    assert storage.objects["run/summary"][0] == b"mine"


def test_a_stalled_run_loses_its_lease_and_writes_no_more(leased_store, storage, monkeypatch):
    monkeypatch.setattr(BucketStore, "_renew", lambda _: None)
    stalled = leased_store()
    stalled.append("log", b"old")
    successor = leased_store()
    with pytest.raises(RunError, match="taken over"):
        stalled.sync()
    stalled.close()
    successor.sync()
    assert list(storage.objects) == ["run/.lock"]


@pytest.mark.parametrize(
    ("workdir", "settings", "message"),
    [
        ("gs://forbidden/run", {}, "Cannot use gs://forbidden/run as a workdir: 403"),
        ("gs://missing/run", {}, "Cannot use gs://missing/run as a workdir: No such"),
        ("gs://", {}, "names no bucket"),
        ("s3://bucket/run", {}, "paths are local, or gs://"),
        (Path("gs://bucket/run"), {}, "lacks a slash"),
        ("gs://bucket/run", {"data__train": "gs://bucket/x*"}, "No data file matches gs://"),
        ("gs://bucket/run", {"data__train": "gs://forbidden/x"}, "Cannot read gs://forbidden/x"),
        ("gs://bucket/run", {"data__train": "gs://bucket/bad"}, "gs://bucket/bad:2: not a JSON"),
        ("gs://bucket/run", {"model__path": "gs://bucket/x"}, "gs://bucket/x has no config.json"),
    ],
)
def test_a_wrong_path_is_named_and_leaves_nothing(storage, workdir, settings, message):
    storage.put("bad", b'{"prompt": "1"}\n{')
    with pytest.raises(InputError, match=message):
        jaxrl.train(parse({}, helpers.settings(**settings)), workdir)
    assert list(storage.objects) == ["bad"]


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("status", [503, 429, 0])
def test_an_outage_is_not_bad_input_at_which_launchers_would_give_up(storage, monkeypatch, status):
    monkeypatch.setattr(storage, "outage", status)
    with pytest.raises(RunError, match="A request for gs://bucket/run failed"):
        jaxrl.train(parse({}, helpers.settings()), "gs://bucket/run")


@pytest.mark.parametrize("error", [ServiceUnavailable("later"), ConnectionError("reset")])
def test_nor_is_an_outage_while_the_lease_is_taken(leased_store, monkeypatch, error):
    monkeypatch.setattr("google.cloud.storage.Blob.reload", mock.Mock(side_effect=error))
    with pytest.raises(RunError, match=r"A request for gs://bucket/run/\.lock failed"):
        leased_store()


@pytest.mark.usefixtures("no_backoff")
def test_an_outage_during_an_evaluation_does_not_stop_the_run(storage, tmp_path):
    write_evaluation = Workdir.write_evaluation

    def during_an_outage(*arguments):
        with mock.patch.object(storage, "outage", 503):
            write_evaluation(*arguments)

    rows = helpers.write_rows(tmp_path / "rows.jsonl", 2)
    with mock.patch.object(Workdir, "write_evaluation", during_an_outage):
        fakes.train("gs://bucket/run", data__eval=rows)
    run = helpers.Folder(storage.copy_out("run", tmp_path / "copy"))
    assert {step: len(samples) for step, samples in run.eval_samples.items()} == {0: 2, 2: 2}
