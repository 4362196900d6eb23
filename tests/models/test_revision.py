"""A run keeps the commit that it began with, whatever becomes of the repository."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import save

import jaxrl
from jaxrl.checkpoint.ref import find_checkpoint
from jaxrl.config.schema import MeshConfig, ModelConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.models.loading import TrainedModel
from jaxrl.models.revision import choose_commit
from jaxrl.plan.workload import Workload
from jaxrl.storage.paths import locate
from tests import fakes, helpers
from tests.hub_stand_in import files_in

pytestmark = pytest.mark.usefixtures("shared_programs", "inline_rewards")

NAME = "lab/tiny"
ON_HUB = {"model__path": NAME, "model__random_weights": False}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def versions():
    """Two versions of a model that differ in config and weights. Each weight is the version."""
    abstract = helpers.model(helpers.config()).abstract_params
    files = files_in(locate("example:reverse"))

    def version(number):
        config = json.loads(files["config.json"]) | {"max_position_embeddings": 100 * number}
        weights = {name: np.full(x.shape, number, np.float32) for name, x in abstract.items()}
        return {
            "config.json": json.dumps(config).encode(),
            "tokenizer.model": files["tokenizer.model"],
            "model.safetensors": save(weights),
        }

    return {number: version(number) for number in (1, 2)}


@pytest.fixture
def first(hub, versions):
    return hub.push(NAME, versions[1])


@pytest.fixture
def move_on(hub, first, versions):
    """Replace the model on the hub, and go to a new host."""

    def move_on(branch="main"):
        hub.empty_cache()
        return hub.push(NAME, versions[2], branch)

    return move_on


def identity(run):
    return find_checkpoint(run.path, HostGroup()).state.identity


def trained_model(run, **changes):
    """The model as `eval`, `sample`, `serve` and `export` open it."""
    checkpoint = find_checkpoint(run.path, HostGroup())
    settings = dataclasses.replace(checkpoint.state.config.model, **changes)
    with helpers.only_devices(1):
        return TrainedModel(
            settings, MeshConfig(), HostGroup(), seed=0, checkpoint=checkpoint
        ).model


def local_copy(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


def test_a_revision_chooses_the_config_and_the_weights(hub, first, versions):
    hub.push(NAME, versions[2], "refs/pr/1")
    for revision, version in ((None, 1), ("refs/pr/1", 2), (first, 1)):
        with helpers.only_devices(1):
            model = jaxrl.load_model(NAME, revision=revision)
        assert model.spec.max_position_embeddings == 100 * version
        assert model.load_params([NORM])[NORM][0] == version
        planned = Workload(helpers.config(**ON_HUB, model__revision=revision))
        assert planned.spec == model.spec


@pytest.mark.parametrize("revision", [None, "stable"])
def test_a_resume_and_a_lora_base_use_the_stored_commit(
    hub, versions, move_on, fake_train, revision
):
    commit = hub.push(NAME, versions[1], revision or "main")
    options = ON_HUB | {"model__revision": revision, "model__lora_rank": 2}
    fake_train(**options)
    move_on(revision or "main")
    run = fake_train(**options, run__max_steps=3)
    assert run.summary["step"] == 3
    assert json.loads((run.path / "config.json").read_text())["model"]["revision"] == commit
    hub.empty_cache()
    assert trained_model(run).load_params([NORM])[NORM][0] == 1


def test_another_revision_on_a_resume_must_hold_the_same_model(hub, versions, move_on, fake_train):
    fake_train(**ON_HUB)
    move_on("changed")
    with pytest.raises(InputError, match=r"(?s)other starting weights.*model\.revision: changed"):
        fake_train(**ON_HUB, model__revision="changed", run__max_steps=3)
    same = hub.push(NAME, versions[1], "same")
    run = fake_train(**ON_HUB, model__revision="same", run__max_steps=3)
    assert identity(run).hub_commit.commit == same


def test_a_run_that_starts_from_a_run_and_a_teacher_keep_their_commits(first, move_on, fake_train):
    distill = ON_HUB | {"algorithm__name": "distill", "algorithm__teacher_path": NAME}
    parent = fake_train("parent", **distill)
    move_on()
    resumed = fake_train("parent", **distill, run__max_steps=3)
    assert identity(resumed).teacher_hub_commit.commit == first
    from_parent = ON_HUB | {"model__path": str(parent.path)}
    child = fake_train("child", **from_parent)
    assert identity(child).hub_commit.commit == first
    assert trained_model(child).spec.max_position_embeddings == 100
    assert Workload(helpers.config(**from_parent)).spec.max_position_embeddings == 100


def test_a_checkpoint_without_a_commit_resumes_with_the_revision_given(first, move_on, fake_train):
    run = fake_train(**ON_HUB)
    file = run.path / "checkpoints/2/state/metadata"
    state = json.loads(file.read_text())
    del state["origin"]["hub"], state["config"]["model"]["revision"]
    file.write_text(json.dumps(state))
    notes_file = run.path / "checkpoints/2/_CHECKPOINT_METADATA"
    notes = json.loads(notes_file.read_text())
    del notes["custom_metadata"]["state_digest"]  # A checkpoint of that age has none either.
    notes_file.write_text(json.dumps(notes))
    move_on()
    with pytest.raises(InputError, match="set it to the commit that the run began with"):
        fake_train(**ON_HUB, run__max_steps=3)
    fake_train(**ON_HUB, model__revision=first, run__max_steps=3)
    assert identity(run).hub_commit.commit == first


def test_a_copy_on_disk_takes_no_revision_and_does_not_lose_the_commit(
    first, versions, move_on, fake_train, tmp_path
):
    copy = local_copy(tmp_path / "copy", versions[1])
    on_disk = ON_HUB | {"model__path": copy}
    run = fake_train(**ON_HUB, model__revision="main")
    assert trained_model(run, path=copy).files.hub_commit is None
    for path in (copy, str(run.path)):
        with pytest.raises(InputError, match=r"model\.revision=main .* is a folder"):
            jaxrl.load_model(path, revision="main")
        with pytest.raises(InputError, match=r"model\.revision=main .* is a folder"):
            Workload(helpers.config(**ON_HUB | {"model__path": path}, model__revision="main"))
    fake_train(**on_disk, run__max_steps=3)
    move_on()
    assert fake_train(**ON_HUB, run__max_steps=4).summary["step"] == 4


def test_all_hosts_use_the_commit_that_the_leader_found(hub, first, versions):
    def push_once_the_leader_has_asked(method, revision, file):
        if revision == first:
            hub.push(NAME, versions[2])

    hub.fault = push_once_the_leader_has_asked
    chosen = fakes.on_hosts(3, lambda hosts: choose_commit(ModelConfig(path=NAME), None, hosts))
    assert [each.commit for each in chosen] == [first] * 3
    assert hub.revisions[NAME]["main"] != first
