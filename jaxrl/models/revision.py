"""Choose the commit of a model on the hub: the same for all hosts, and for a run's whole life."""

from jaxrl.checkpoint.ref import checkpoint_named_by, first_model
from jaxrl.checkpoint.state import HubCommit
from jaxrl.config.schema import ModelConfig
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.models.hf.hub import DEFAULT_REVISION, find_folder, is_on_hub


def inherited_commit(path: str | None, hosts: HostGroup) -> HubCommit | None:
    """The commit that the run at `path` has stored, if that is a run which began on the hub."""
    if not is_on_hub(first_model(path)):
        return None
    checkpoint = checkpoint_named_by(path, hosts)
    return checkpoint.state.identity.hub_commit if checkpoint else None


def check_revision(settings: ModelConfig) -> None:
    if settings.revision and settings.path and not is_on_hub(settings.path):
        raise InputError(
            f"model.revision={settings.revision} chooses among the commits of a hub name, but "
            f"model.path={settings.path} is a folder. Set model.revision to None."
        )


def choose_commit(
    settings: ModelConfig, stored: HubCommit | None, hosts: HostGroup
) -> HubCommit | None:
    """The commit to read, or None if the model is not on the hub. All hosts call this.

    The `stored` commit holds unless the settings name another model or another revision. Otherwise
    the leader asks the hub, since a branch may move while the hosts start.
    """
    check_revision(settings)
    name = first_model(settings.path)

    def choose(known: HubCommit | None) -> HubCommit | None:
        if not (name and is_on_hub(name)):
            return None
        if known and known.answers(name, settings.revision):
            return known
        revision = settings.revision or DEFAULT_REVISION
        folder = find_folder(name, with_weights=False, revision=revision)
        return HubCommit(name=name, revision=revision, commit=folder.name)

    leaders = hosts.broadcast(lambda: choose(stored))
    return choose(leaders or stored)  # The leader alone may have a copy on its disk.
