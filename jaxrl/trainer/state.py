"""What training changes, and how it is saved and restored."""

from dataclasses import dataclass
from typing import Any

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.manager import CheckpointManager, read_state, restore_items
from jaxrl.checkpoint.state import PARTS, TrainerState, model_differences
from jaxrl.errors import InputError
from jaxrl.models.model import Model
from jaxrl.models.network import Params
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import Location
from jaxrl.trainer.optimizer import Optimizer


@dataclass(kw_only=True)
class TrainState:
    """The parameters, the optimizer's state and the counts of updates."""

    params: Params
    """All of them, frozen ones too."""
    optimizer_state: Any
    updates: int = 0
    skipped_updates: int = 0


def starting_state(model: Model, optimizer: Optimizer | None) -> TrainState:
    params = model.starting_params()
    trained = model.network.only_trained(params)
    return TrainState(params=params, optimizer_state=optimizer and optimizer.init(trained))


def item_names(model: Model) -> tuple[str, str]:
    """The items of the parameters and the optimizer's state. A run may hold a critic's too."""
    if model.spec.has_value_head:
        return format_v1.CRITIC_PARAMS_ITEM, format_v1.CRITIC_OPTIMIZER_ITEM
    return format_v1.PARAMS_ITEM, format_v1.OPTIMIZER_ITEM


def checkpoint_items(state: TrainState, model: Model) -> dict[str, Any]:
    """The arrays that a checkpoint holds, by item. A frozen base is not among them."""
    params_item, optimizer_item = item_names(model)
    items = {params_item: model.network.only_trained(state.params)}
    if state.optimizer_state:
        items[optimizer_item] = state.optimizer_state
    return items


def save_state(folder: Location, state: TrainState, model: Model, optimizer: Optimizer) -> None:
    """Save under the folder's next number. The save before is deleted once this one is whole."""

    def next_number() -> int:
        stored = read_state(folder)
        with explaining(f"Cannot save to {folder}"):
            is_run = (folder / "config.json").is_file() and (folder / "metrics.jsonl").is_file()
        if is_run or (stored and format_v1.is_run(stored.content)):
            raise InputError(f"{folder} is the workdir of a run; save to another folder.")
        if stored:
            _check_same_head(folder, format_v1.decode_trainer(stored.content), model)
        return stored.step + 1 if stored else 0

    number = model.hosts.broadcast(next_number)
    described = TrainerState(
        updates=state.updates,
        skipped_updates=state.skipped_updates,
        optimizer=optimizer.identity,
        model=model.fingerprint,
    )
    manager = CheckpointManager(folder, keep=1, hosts=model.hosts)
    manager.save(number, format_v1.encode_trainer(described), checkpoint_items(state, model))
    manager.wait()


def find_state(
    folder: Location, model: Model, optimizer: Optimizer | None
) -> tuple[int, TrainerState]:
    """The number and state of a folder's newest checkpoint, checked against model and optimizer."""

    def read() -> tuple[int, TrainerState]:
        stored = read_state(folder)
        if stored is None:
            raise InputError(f"There is no checkpoint in {folder}.")
        if not (model.spec.has_value_head and format_v1.is_run(stored.content)):
            return stored.step, format_v1.decode_trainer(stored.content)
        critic = format_v1.decode_critic(stored.content)
        if critic is None:
            raise InputError(f"The run in {folder} has no critic.")
        return stored.step, critic.trainer

    number, stored = model.hosts.broadcast(read)
    _check_same_head(folder, stored, model)
    differences = model_differences(stored.model, model.fingerprint)
    if differences:
        raise InputError(f"{folder} holds another model:\n  " + "\n  ".join(differences))
    if optimizer and stored.optimizer != optimizer.identity:
        raise InputError(
            f"{folder} holds the state of another optimizer. To restore only the parameters, "
            "pass with_optimizer=False."
        )
    return number, stored


def restore_state(
    folder: Location,
    number: int,
    stored: TrainerState,
    model: Model,
    optimizer: Optimizer | None,
    *,
    with_optimizer: bool,
) -> TrainState:
    """Read the arrays of the checkpoint that `find_state` has found."""
    params_item, optimizer_item = item_names(model)
    wanted = {params_item: model.abstract_trained}
    if optimizer and with_optimizer and optimizer.abstract_state:
        wanted[optimizer_item] = optimizer.abstract_state
    items = restore_items(folder, number, wanted)
    trained = items[params_item]
    optimizer_state = items.get(optimizer_item)
    if optimizer and optimizer_state is None:
        optimizer_state = optimizer.init(trained)
    return TrainState(
        params=model.frozen_params | trained,
        optimizer_state=optimizer_state,
        updates=stored.updates,
        skipped_updates=stored.skipped_updates,
    )


def _check_same_head(folder: Location, stored: TrainerState, model: Model) -> None:
    """A policy and its critic are trained side by side, and one's save would delete the other's."""
    is_critic = stored.model.get(PARTS, {}).get("has_value_head", False)
    if is_critic != model.spec.has_value_head:
        raise InputError(
            f"{folder} holds the save of a {'critic' if is_critic else 'policy'}. "
            "A policy and a critic each need a folder of their own."
        )
