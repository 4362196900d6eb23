"""What a checkpoint holds beside arrays, and whether a config may continue from it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import jax

from jaxrl.config.functions import without_folder
from jaxrl.config.parse import flatten, parse
from jaxrl.config.presets import resolve
from jaxrl.config.schema import FUNCTION_SETTINGS, Config
from jaxrl.distributed.processes import exchange
from jaxrl.errors import InputError

FORMAT_VERSION = 1
"""Of checkpoints and run folders. Raising it takes a migration from every earlier one."""

# These decide which samples a run consists of. Data and model are compared by content instead.
_FIXED = (
    "run.seed",
    "rollout.samples_per_prompt",
    "data.shuffle",
    "model.random_weights",
    "model.lora_rank",
)
_SHAPE_THE_ROWS = (
    "data.prompt_key",
    "data.answer_key",
    "data.system_prompt",
    "data.prompt_template",
    "data.long_prompts",
    "data.max_prompt_tokens",
)
_JUDGE_A_GROUP = (
    "rollout.max_new_tokens",
    "rollout.drop_uniform_groups",
    "rollout.group_filter",
    "rollout.agent",
    "rollout.max_turns",
    "rollout.max_context_tokens",
    "reward.functions",
    "reward.weights",
    "reward.answer_pattern",
    "reward.format_pattern",
    "algorithm.advantage",
)


@dataclass(frozen=True)
class Origin:
    """What is settled when a run first starts."""

    date: str
    planned_updates: int
    model: dict[str, Any]
    data: dict[str, Any]


@dataclass(frozen=True)
class RunState:
    """A run between two steps."""

    step: int
    updates: int
    skipped_updates: int
    collector: dict[str, Any]
    config: Config
    origin: Origin
    optimizer: str = ""
    """Which optimizer's state is stored; empty for AdamW."""
    judges: str = ""
    """A digest of the files of the rewards or the agent, and of the filter."""
    teacher: dict[str, Any] | None = None
    digest: str = field(default="", compare=False)
    """Of the stored state that this was read from, and not itself stored."""

    def to_json(self) -> dict[str, Any]:
        stored = {name: value for name, value in asdict(self).items() if name != "digest"}
        return {"format_version": FORMAT_VERSION, **stored}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunState":
        plain = {name: stored[name] for name in ("step", "updates", "skipped_updates", "collector")}
        plain |= {n: stored[n] for n in ("optimizer", "judges", "teacher") if n in stored}
        plain["digest"] = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
        return cls(**plain, config=parse(stored["config"]), origin=Origin(**stored["origin"]))


def check_format(stored: Mapping[str, Any], source: object) -> None:
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{source} has the format version {version}, and this jaxrl reads {FORMAT_VERSION}. "
            "Upgrade jaxrl."
        )


def check_resume(saved: RunState, now: RunState) -> list[str]:
    """Refuse what would make this another run, and describe the other changes."""
    config, origin = now.config, now.origin
    before, after = flatten(saved.config), flatten(config)
    changes = {
        name: f"{name}: {before[name]!r} -> {value!r}"
        for name, value in after.items()
        if value != before[name]
    }
    refused = [changes[name] for name in _FIXED if name in changes]
    if saved.config.algorithm.supervised != config.algorithm.supervised:
        refused.append(f"{changes['algorithm.name']}; give this workdir as a new run's model.path")
    refused += model_differences(saved.origin.model, origin.model)
    if "algorithm.teacher_path" not in changes and saved.teacher != now.teacher:
        refused.append(
            "algorithm.teacher_path holds another model than before; to go on with that one, or "
            "with the old, name it by another path, such as WORKDIR/checkpoints/STEP"
        )
    if saved.origin.data != origin.data:
        rows = f"{saved.origin.data['rows']} rows -> {origin.data['rows']}"
        refused.append(f"data.train: other rows, prompts or answers ({rows})")
        refused += [changes[name] for name in _SHAPE_THE_ROWS if name in changes]
    if refused:
        raise InputError(
            f"Cannot resume from step {saved.step}, because this would be another run. "
            "Undo these changes, or use a new workdir:\n  " + "\n  ".join(refused)
        )
    return list(changes.values())


def judges_alike(before: RunState, after: RunState) -> bool:
    """Whether what was decided about carried-over groups still holds."""
    old, new = (_portable(resolve(state.config)) for state in (before, after))
    return before.judges == after.judges and all(old[name] == new[name] for name in _JUDGE_A_GROUP)


def _portable(config: Config) -> dict[str, Any]:
    """The settings, with no word of where the user's functions lie."""
    values = flatten(config)
    for name in FUNCTION_SETTINGS:
        specs = values[name] if isinstance(values[name], tuple) else [values[name] or ""]
        values[name] = list(map(without_folder, specs))
    return values


def check_hosts_agree(
    config: Config, model: Any, train: Any, eval_sets: Mapping[str, str], teacher: Any = None
) -> None:
    """Hosts that differ would hang, or train on nonsense. Files may lie in different places."""
    ours = _portable(config) | {
        "algorithm.teacher_path": teacher,
        "model.path": model,
        "model.lora_path": None,
        "data.train": train,
        "data.eval": list(eval_sets.items()),
        "the version of jax": jax.__version__,
    }
    leaders, *others = exchange(ours)
    for process, theirs in enumerate(others, start=1):
        if differing := [name for name in leaders if theirs.get(name) != leaders[name]]:
            raise InputError(
                f"Processes 0 and {process} differ in {', '.join(differing)}. "
                "Every host needs the same settings and files."
            )


def model_differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [
        f"model.path: other {name}" + ("" if isinstance(old, str) else f" ({old} -> {after[name]})")
        for name, old in before.items()
        if after.get(name, old) != old
    ]
