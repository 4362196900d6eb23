"""Downloads from a hub that fails. A fault that may pass is never called bad input."""

import json
import socket
from unittest import mock

import pytest
from huggingface_hub import constants

from jaxrl.errors import InputError, RunError
from jaxrl.models.hf import download
from jaxrl.models.hf.download import _pauses
from jaxrl.models.hf.hub import find_folder
from tests.hub_stand_in import files_in

NAME = "lab/tiny"
SHARDS = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
FILES = {
    "config.json": b'{"model_type": "llama"}',
    "chat_template.jinja": b"template",
    "tokenizer.json": b"tokenizer",
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}).encode(),
    "model-1.safetensors": b"first",
    "model-2.safetensors": b"second",
}
PASSING = [
    *[(fault, "config.json") for fault in ("drop", "stall", "cut", 408, 429, 500, 503)],
    *[(fault, "chat_template.jinja") for fault in ("drop", 502)],
    *[(fault, "model-2.safetensors") for fault in ("drop", "cut", 429)],
]


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.push(NAME, FILES | {"pytorch_model.bin": b"not needed"})


def find(name=NAME, revision=None):
    return find_folder(name, with_weights=True, revision=revision)


@pytest.mark.parametrize(("fault", "failing_file"), PASSING)
def test_a_fault_that_lasts_is_a_run_error_and_spoils_no_later_download(
    hub, commit, monkeypatch, fault, failing_file
):
    faults = []

    def fail(method, revision, file):
        if file == failing_file and (fault != "cut" or method == "GET"):
            faults.append(fault)
            return fault

    hub.fault = fail
    with monkeypatch.context() as patch:
        if fault == "stall":
            patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
        with pytest.raises(RunError, match="try again"):
            find()
    assert len(faults) >= 3
    hub.fault = lambda *_: None
    folder = find()
    assert (folder.name, files_in(folder)) == (commit, FILES)


@pytest.mark.parametrize("fault", ["drop", 429, 503])
def test_one_fault_is_outlasted_and_does_not_fall_back_to_an_older_commit(hub, fault):
    find()
    newer = hub.push(NAME, FILES | {"chat_template.jinja": b"newer"})
    faults = [fault]
    hub.fault = lambda *_: faults.pop() if faults else None
    assert find().name == newer


def test_a_name_that_does_not_resolve_is_a_run_error():
    failure = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    with (
        mock.patch("socket.getaddrinfo", side_effect=failure),
        pytest.raises(RunError, match="name resolution"),
    ):
        find()


def test_a_whole_copy_in_the_cache_serves_through_an_outage(hub, commit, monkeypatch):
    folder = find()
    hub.fault = lambda *_: "drop"
    assert find() == find(revision=commit) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find() == folder


@pytest.mark.parametrize("first_lost", ["chat_template.jinja", "model-2.safetensors"])
def test_half_a_download_is_not_taken_for_the_whole(hub, first_lost):
    def go_down(method, revision, file):
        if file == first_lost:
            hub.fault = lambda *_: "drop"
            return "drop"

    hub.fault = go_down
    with pytest.raises(RunError):
        find_folder(NAME, with_weights=first_lost.endswith("safetensors"))


@pytest.mark.parametrize(
    ("name", "revision", "fault", "message"),
    [
        ("lab/other", None, None, "lab/other is not a folder.*401"),
        (NAME, "v9", None, "revision v9.*404"),
        (NAME, None, 403, "403"),
        ("lab/two--hyphens", None, None, "not a folder or a hub name"),
    ],
)
def test_a_refusal_is_bad_input_and_is_not_retried(hub, name, revision, fault, message):
    hub.fault = mock.Mock(return_value=fault)
    with pytest.raises(InputError, match=message):
        find(name, revision)
    assert hub.fault.call_count <= 1


def test_the_pauses_grow_and_end():
    now = 0.0
    pauses = []
    with mock.patch.object(download, "time", monotonic=lambda: now):
        for pause in _pauses():
            pauses.append(pause)
            now += pause
    assert pauses == [0.25, 0.5, 1, 2, 4, 8]
