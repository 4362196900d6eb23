"""The resume check: whether a config continues a stored run, and what then becomes of its state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.state import RunState, model_differences
from jaxrl.config.functions import without_folder
from jaxrl.config.parse import flatten
from jaxrl.config.resolve import resolve
from jaxrl.config.schema import FUNCTION_SETTINGS, PATH_SETTINGS, Config
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError
from jaxrl.rollout.collector import Collector
from jaxrl.sampling_masks import MASKS_FIELD, SamplingMasks
from jaxrl.types import NOT_YET_SCORED, CollectorState, Group, Trajectory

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
_SCORE_A_GROUP = (
    "rollout.max_new_tokens",
    "rollout.drop_uniform_groups",
    "rollout.group_filter",
    "rollout.agent",
    "rollout.tool_format",
    "rollout.max_turns",
    "rollout.max_context_tokens",
    "rollout.limit_reward",
    "reward.functions",
    "reward.by_source",
    "reward.weights",
    "reward.arguments",
    "reward.answer_pattern",
    "reward.format_pattern",
    "algorithm.advantage",
)


def check_resume(saved: RunState, now: RunState) -> list[str]:
    """Refuse what would make this another run, and describe the other changes."""
    before = flatten(saved.config)
    changes = {
        name: f"{name}: {before[name]!r} -> {value!r}"
        for name, value in flatten(now.config).items()
        if value != before[name]
    }
    refused = [changes[name] for name in _FIXED if name in changes]
    old = saved.config.algorithm
    new = now.config.algorithm
    if (old.supervised, old.pairwise) != (new.supervised, new.pairwise):
        refused.append(f"{changes['algorithm.name']}; give this workdir as a new run's model.path")
    differences = model_differences(saved.trainer.model, now.trainer.model)
    refused += differences
    template = now.config.model.chat_template or saved.config.model.chat_template
    if template and any("chat template" in difference for difference in differences):
        refused.append(changes.get("model.chat_template", f"model.chat_template: {template}"))
    commit = now.identity.hub_commit
    if differences and commit and commit != saved.identity.hub_commit:
        refused.append(
            f"model.revision: {commit.revision} is now the commit {commit.commit}; set it to the "
            "commit that the run began with"
        )
    if "algorithm.teacher_path" not in changes and saved.teacher != now.teacher:
        refused.append(
            "algorithm.teacher_path holds another model than before; to go on with that one, or "
            "with the old, name it by another path, such as WORKDIR/checkpoints/STEP"
        )
    critics = [state.critic.trainer.model for state in (saved, now) if state.critic]
    if len(critics) == 2 and critics[0] != critics[1] and not differences:
        change = changes.get("critic.path", "critic.path")
        refused.append(f"{change} holds another model than the one that the critic started from")
    if has_other_data(saved, now) and not now.config.data.allow_change:
        rows = f"{saved.identity.data_rows} rows -> {now.identity.data_rows}"
        refused.append(
            f"data.train: other sources, rows, prompts or answers ({rows}); "
            "data.allow_change=True goes on with them"
        )
        refused += [changes[name] for name in _SHAPE_THE_ROWS if name in changes]
    if refused:
        raise InputError(
            f"Cannot resume from step {saved.step}, because this would be another run. "
            "Undo these changes, or use a new workdir:\n  " + "\n  ".join(refused)
        )
    return list(changes.values())


def restore_collector(collector: Collector, saved: RunState, now: RunState) -> list[str]:
    """Give the collector its carried groups back, and describe any change to them."""
    if has_other_data(saved, now):
        return _start_other_data(collector, format_v1.decode_position(saved.collector))
    state = format_v1.decode_collector(saved, collector.source.get)
    state = _with_masks(state, now.config.rollout.keeps_masks)
    if not state.ledger.pending or _scores_alike(saved, now):
        collector.restore(state)
        return []
    rollout = now.config.rollout
    collector.restore(reopened(state, rollout.max_new_tokens, has_agent=bool(rollout.agent)))
    return ["how groups are judged, so the carried ones are scored anew"]


def has_other_data(saved: RunState, now: RunState) -> bool:
    return saved.identity.data_fingerprint != now.identity.data_fingerprint


def _start_other_data(collector: Collector, before: CollectorState) -> list[str]:
    """The ledger and the draws' numbers go on. The carried groups have lost their rows."""
    carried = before.ledger.pending
    ledger = replace(before.ledger, filtered=before.ledger.filtered + carried, pending=0)
    collector.source.count_on_from(before.source_state)
    collector.restore(CollectorState(source_state=collector.source.get_state(), ledger=ledger))
    dropped = f"; {carried} carried group(s) of the old ones count as filtered" if carried else ""
    return [f"the training rows, which are drawn from their start{dropped}"]


def _with_masks(state: CollectorState, keeps_masks: bool) -> CollectorState:
    """The state in which all carried samples have sampling masks, or none has, as the run now asks.

    A token that was sampled with no mask kept is trained over the whole vocabulary.
    """

    def adapted(sample: Trajectory) -> Trajectory:
        fields = {MASKS_FIELD: SamplingMasks.whole_vocabulary(len(sample.tokens)), **sample.fields}
        if not keeps_masks:
            del fields[MASKS_FIELD]
        return replace(sample, fields=fields)

    def all_adapted(groups: tuple[Group, ...]) -> tuple[Group, ...]:
        return tuple(replace(x, trajectories=tuple(map(adapted, x.trajectories))) for x in groups)

    return replace(state, ready=all_adapted(state.ready), running=all_adapted(state.running))


def reopened(state: CollectorState, max_new_tokens: int, has_agent: bool = False) -> CollectorState:
    """The state for other settings: each carried sample is cut to the limit, and scored anew.

    An episode is replayed. If the run has gained or lost its agent, groups are sampled anew.
    """

    def reopen(sample: Trajectory) -> Trajectory:
        length = len(sample.tokens)
        reason = sample.stop_reason
        if sample.is_episode:
            reason = None
        elif length > max_new_tokens or (length == max_new_tokens and reason is None):
            sample = sample.truncated(max_new_tokens)
            reason = "length"
        elif length < max_new_tokens and reason == "length":
            reason = None
        return replace(sample, stop_reason=reason, score=NOT_YET_SCORED)

    running = []
    for group in sorted(state.ready + state.running, key=lambda group: group.draw.index):
        kept = (sample for sample in group.trajectories if sample.is_episode == has_agent)
        running.append(Group(group.draw, tuple(map(reopen, kept))))
    return replace(state, ready=(), running=tuple(running))


def is_finished(
    summary: Mapping[str, Any], saved: RunState | None, now: RunState, collector: Collector
) -> bool:
    """Whether the run that wrote this summary has nothing left to do, with the present limits."""
    step = summary["step"]
    if saved and saved.step < step:
        return False
    if saved and has_other_data(saved, now):
        return collector.last_step(step) <= step
    if saved and summary["end_reason"] == "solved":  # The last rows may be so in no checkpoint.
        return saved.config.data == now.config.data or collector.last_step(step) <= step
    # Groups that were rejected after the last step are in the summary, and in no checkpoint.
    ledger = collector.state.ledger
    gone_by_checkpoint = ledger.drawn - ledger.pending
    gone_since = summary["data/drawn"] - summary["data/pending"] - gone_by_checkpoint
    return collector.last_step(step, max(0, collector.remaining - gone_since)) <= step


def check_hosts_agree(config: Config, contents: Mapping[str, Any], hosts: HostGroup) -> None:
    """Refuse hosts that differ, as they would hang or train on nonsense.

    Files may lie in different places. So `contents` has a fingerprint for each setting that names
    some and is in use, by the setting's name.
    """
    own = _portable(config) | dict.fromkeys(PATH_SETTINGS) | dict(contents)
    own["the version of jax"] = jax.__version__
    leaders, *others = hosts.all_gather(own)
    for index, theirs in enumerate(others, start=1):
        differing = [name for name in leaders if theirs.get(name) != leaders[name]]
        if differing:
            raise InputError(
                f"Processes 0 and {index} differ in {', '.join(differing)}. "
                "Every host needs the same settings and files."
            )


def _scores_alike(before: RunState, after: RunState) -> bool:
    """Whether what was decided about the carried groups still holds."""
    old = _portable(resolve(before.config))
    new = _portable(resolve(after.config))
    same_code = before.scoring_digest == after.scoring_digest
    same_code &= before.agent_rewards_digest in (None, after.agent_rewards_digest)
    return same_code and all(old[name] == new[name] for name in _SCORE_A_GROUP)


def _portable(config: Config) -> dict[str, Any]:
    """The settings, with no word of where the user's functions lie."""
    values = flatten(config)
    return values | {name: _without_folders(values[name]) for name in FUNCTION_SETTINGS}


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_without_folders(item) for item in value]
    return without_folder(value) if isinstance(value, str) else value
