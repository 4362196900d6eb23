"""Version 1 of the stored format, with every key spelled out.

Users' checkpoints depend on the strings in this file, and on no Python name. A key may be added if
its absence has a meaning. Any other change takes a new version, and a migration from this one.

A checkpoint is the Orbax folder `checkpoints/<step>`, with up to seven items. The parameters are
stored under their Hugging Face names, and the settings under their public names.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.checkpoint.carried_arrays import CarriedArrays
from jaxrl.checkpoint.state import (
    PARTS,
    CriticState,
    Fingerprint,
    HubCommit,
    RunIdentity,
    RunState,
    TrainerState,
)
from jaxrl.config.parse import parse
from jaxrl.errors import InputError
from jaxrl.sampling_masks import MASKS_FIELD, SamplingMasks
from jaxrl.types import (
    CollectorState,
    Draw,
    DrawRef,
    Group,
    Ledger,
    Score,
    Trajectory,
    Turn,
    shared_length,
)

if TYPE_CHECKING:
    from jaxrl.models.model import Model
    from jaxrl.models.spec import ModelSpec

Json = Mapping[str, Any]
Arrays = Mapping[str, np.ndarray]

FORMAT_VERSION = 1
PARAMS_ITEM = "weights"
"""The trained parameters: all of them, or a LoRA adapter's."""
OPTIMIZER_ITEM = "optimizer"
"""The optimizer's state. It is absent if the optimizer has none."""
CRITIC_PARAMS_ITEM = "critic_weights"
CRITIC_OPTIMIZER_ITEM = "critic_optimizer"
"""The same two of a model with a value head. They are absent in a run that has no critic."""
ROUTES_ITEM = "routes"
"""One array under the same key, with the carried samples' routes. It is absent if they have none.

The state has its shape and type, and each response's or turn's span in it.
"""
MASKS_ITEM = "sampling_masks"
"""Likewise, the entries of their sampling masks. Each is a word's index, times 2**16, and the word.

Bit b of word w stands for the token 16 w + b. A response has its span, and each mask's size.
"""
STATE_ITEM = "state"
"""The JSON object that `encode_run` or `encode_trainer` gives."""

_INTEGERS = "<i4"
_FLOATS = "<f4"
_MASK_SIZES = "<u2"
_TOKEN_FIELDS = {
    # A trajectory's field: its key, and the type of its numbers.
    "sampled_logprobs": ("logprobs", _FLOATS),
    "entropies": ("entropies", _FLOATS),
    "policy_versions": ("policy_versions", _INTEGERS),
}


def check_version(stored: Json, source: object) -> None:
    version = stored.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{source} has the format version {version}, and this jaxrl reads {FORMAT_VERSION}. "
            "Upgrade jaxrl."
        )


def digest(stored: Json) -> str:
    """The fingerprint of a checkpoint that another run starts from."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def encode_trainer(state: TrainerState) -> dict[str, Any]:
    """The state that `Trainer.save` writes. A run's state has these keys too."""
    return {
        "format_version": FORMAT_VERSION,
        "updates": state.updates,
        "skipped_updates": state.skipped_updates,
        "optimizer": state.optimizer,
        "origin": {"model": state.model},
    }


def decode_trainer(stored: Json) -> TrainerState:
    return TrainerState(
        updates=stored["updates"],
        skipped_updates=stored["skipped_updates"],
        optimizer=stored.get("optimizer", ""),
        model=stored["origin"]["model"],
    )


def is_run(stored: Json) -> bool:
    """Whether a training run wrote this state, and not `Trainer.save`."""
    return "config" in stored


def encode_run(state: RunState) -> dict[str, Any]:
    identity = state.identity
    return encode_trainer(state.trainer) | {
        "step": state.step,
        "config": dataclasses.asdict(state.config),
        "origin": {
            "date": identity.date,
            "planned_updates": identity.planned_updates,
            "model": state.trainer.model,
            "data": {"rows": identity.data_rows, "fingerprint": identity.data_fingerprint},
            **_encode_commit("hub", identity.hub_commit),
            **_encode_commit("teacher_hub", identity.teacher_hub_commit),
            **_encode_commit("critic_hub", identity.critic_hub_commit),
        },
        "judges": state.scoring_digest,
        **({"agent_rewards": state.agent_rewards_digest} if state.agent_rewards_digest else {}),
        "teacher": state.teacher,
        **({"critic": _encode_critic(state.critic)} if state.critic else {}),
        "collector": state.collector,
        **_describe_arrays(state.carried_arrays),
    }


def _encode_critic(state: CriticState) -> dict[str, Any]:
    return encode_trainer(state.trainer) | {"steps": state.steps}


def decode_critic(stored: Json) -> CriticState | None:
    """The critic in a run's state, if it has one."""
    critic = stored.get("critic")
    return CriticState(trainer=decode_trainer(critic), steps=critic["steps"]) if critic else None


def _describe_arrays(arrays: Arrays) -> dict[str, Any]:
    return {item: {"shape": list(x.shape), "dtype": x.dtype.name} for item, x in arrays.items()}


def carried_items(arrays: Arrays) -> dict[str, Any]:
    return {item: {item: array} for item, array in arrays.items()}


def empty_carried_arrays(stored: Json) -> dict[str, np.ndarray]:
    """An array of the shape and type of each item that a run's carried samples have."""
    items = [item for item in (ROUTES_ITEM, MASKS_ITEM) if item in stored]
    return {item: np.empty(stored[item]["shape"], stored[item]["dtype"]) for item in items}


def decode_run(stored: Json, arrays: Arrays | None = None) -> RunState:
    origin = stored["origin"]
    return RunState(
        step=stored["step"],
        trainer=decode_trainer(stored),
        config=parse(stored["config"]),
        identity=RunIdentity(
            date=origin["date"],
            planned_updates=origin["planned_updates"],
            data_rows=origin["data"]["rows"],
            data_fingerprint=origin["data"]["fingerprint"],
            hub_commit=_decode_commit(origin.get("hub")),
            teacher_hub_commit=_decode_commit(origin.get("teacher_hub")),
            critic_hub_commit=_decode_commit(origin.get("critic_hub")),
        ),
        scoring_digest=stored.get("judges", ""),
        agent_rewards_digest=stored.get("agent_rewards"),
        teacher=stored.get("teacher"),
        critic=decode_critic(stored),
        collector=stored["collector"],
        carried_arrays=arrays or {},
    )


def _encode_commit(key: str, commit: HubCommit | None) -> dict[str, Any]:
    """The key is absent if no commit is known, as for a model in a folder."""
    if commit is None:
        return {}
    return {key: {"name": commit.name, "revision": commit.revision, "commit": commit.commit}}


def _decode_commit(stored: Json | None) -> HubCommit | None:
    if stored is None:
        return None
    return HubCommit(name=stored["name"], revision=stored["revision"], commit=stored["commit"])


def encode_model(
    model: Model, *, tokenizer: str, base: str | None, adapter: str | None
) -> Fingerprint:
    """A model's fingerprint, given those of its files. None stands for files that were not read."""
    spec = model.spec
    scaling = spec.rope_scaling
    lora = model.network.lora
    stored: Fingerprint = {
        "model_type": spec.model_type,
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": spec.num_hidden_layers,
        "num_attention_heads": spec.num_attention_heads,
        "num_key_value_heads": spec.num_key_value_heads,
        "head_dim": spec.head_dim,
        "max_position_embeddings": spec.max_position_embeddings,
        "rms_norm_eps": spec.rms_norm_eps,
        "initializer_range": spec.initializer_range,
        "tie_word_embeddings": spec.tie_word_embeddings,
        "rope_theta": spec.rope_theta,
        "rope_scaling": {
            "rope_type": scaling.rope_type,
            "factor": scaling.factor,
            "original_max_position_embeddings": scaling.original_max_position_embeddings,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "beta_fast": scaling.beta_fast,
            "beta_slow": scaling.beta_slow,
            "attention_factor": scaling.attention_factor,
        },
        "sliding_layers": spec.sliding_layers,
        "sliding_window": spec.sliding_window,
        "rope_local_base_freq": spec.rope_local_base_freq,
        "attention_bias": spec.attention_bias,
        "mlp_bias": spec.mlp_bias,
        "query_pre_attn_scalar": spec.query_pre_attn_scalar,
        "attn_logit_softcapping": spec.attn_logit_softcapping,
        "final_logit_softcapping": spec.final_logit_softcapping,
        "tokenizer or chat template": tokenizer,
        "template arguments": model.settings.template_arguments or {},
        "LoRA settings": lora and {"rank": lora.rank, "alpha": lora.alpha, "targets": lora.targets},
    }
    if parts := _encode_parts(spec):
        stored[PARTS] = parts
    stored["rope_scaling"] |= _without_defaults(
        llama_4_scaling_beta=scaling.llama_4_scaling_beta,
        partial_rotary_factor=scaling.partial_rotary_factor,
        short_factor=scaling.short_factor,
        long_factor=scaling.long_factor,
    )
    if lora and model.settings.random_weights:
        stored["run.seed of the random base"] = model.seed
    if base is not None:
        stored["starting weights"] = base
    if adapter is not None:
        stored["starting adapter"] = adapter
    return json.loads(json.dumps(stored))  # with lists for tuples, as a checkpoint gives it back


def _encode_parts(spec: ModelSpec) -> dict[str, Any]:
    """The parts that most models lack. A key is absent if the model lacks its part."""
    delta_net = spec.delta_net
    experts = spec.experts
    long_rope = {"model.long_rope": {"is_long": True}} if spec.rope_scaling.is_long else {}
    return long_rope | _without_defaults(
        wrapper_type=spec.wrapper_type,
        partial_rotary_factor=spec.partial_rotary_factor,
        layers_without_rope=spec.layers_without_rope,
        use_qk_norm=spec.use_qk_norm,
        linear_layers=spec.linear_layers,
        delta_net=delta_net
        and {
            "key_heads": delta_net.key_heads,
            "value_heads": delta_net.value_heads,
            "key_dim": delta_net.key_dim,
            "value_dim": delta_net.value_dim,
            "conv_width": delta_net.conv_width,
        },
        expert_layers=spec.expert_layers,
        experts=experts
        and {
            "count": experts.count,
            "active": experts.active,
            "size": experts.size,
            "renormalizes": experts.renormalizes,
            "scale": experts.scale,
            "groups": experts.groups,
            "active_groups": experts.active_groups,
            "shared_size": experts.shared_size,
        },
        global_head_dim=spec.global_head_dim,
        num_global_key_value_heads=spec.num_global_key_value_heads,
        attention_k_eq_v=spec.attention_k_eq_v,
        num_kv_shared_layers=spec.num_kv_shared_layers,
        use_double_wide_mlp=spec.use_double_wide_mlp,
        hidden_size_per_layer_input=spec.hidden_size_per_layer_input,
        has_value_head=spec.has_value_head,
    )


def _without_defaults(*, partial_rotary_factor: float, **parts: Any) -> dict[str, Any]:
    stored = {key: value for key, value in parts.items() if value}
    if partial_rotary_factor != 1:
        stored["partial_rotary_factor"] = partial_rotary_factor
    return stored


def encode_collector(state: CollectorState, arrays: CarriedArrays) -> dict[str, Any]:
    """The carried groups are stored without their prompts, which the data gives again.

    Their routes and sampling masks are added to `arrays`. The keys inside `prompt_source` are
    spelled out where it gives its state.
    """
    ledger = state.ledger
    return {
        "prompt_source": dict(state.source_state),
        "ledger": {
            "drawn": ledger.drawn,
            "trained": ledger.trained,
            "filtered": ledger.filtered,
            "failed": ledger.failed,
            "pending": ledger.pending,
        },
        "ready": [_encode_group(group, arrays) for group in state.ready],
        "running": [_encode_group(group, arrays) for group in state.running],
    }


def decode_position(stored: Json) -> CollectorState:
    """The collector's state without its carried groups, which takes no data to decode."""
    counts = stored["ledger"]
    ledger = Ledger(
        drawn=counts["drawn"],
        trained=counts["trained"],
        filtered=counts["filtered"],
        failed=counts["failed"],
        pending=counts["pending"],
    )
    # Where the iterator's state is absent, the count of draws is its position.
    source_state = stored.get("prompt_source", {"next_index": ledger.drawn})
    return CollectorState(source_state=source_state, ledger=ledger)


def decode_collector(state: RunState, get_draw: Callable[[DrawRef], Draw]) -> CollectorState:
    def decode(key: str) -> tuple[Group, ...]:
        return tuple(_decode_group(each, state, get_draw) for each in state.collector.get(key, ()))

    position = decode_position(state.collector)
    return dataclasses.replace(position, ready=decode("ready"), running=decode("running"))


def _encode_group(group: Group, arrays: CarriedArrays) -> dict[str, Any]:
    draw = group.draw
    return {
        "draw_index": draw.index,
        "source": draw.source,
        "position": draw.position,
        "step": draw.step,
        "responses": [_encode_trajectory(trajectory, arrays) for trajectory in group.trajectories],
    }


def _decode_group(stored: Json, state: RunState, get_draw: Callable[[DrawRef], Draw]) -> Group:
    ref = DrawRef(
        index=stored["draw_index"],
        source=stored.get("source"),
        position=stored.get("position", stored["draw_index"]),
        step=stored.get("step", state.step),
    )
    trajectories = tuple(
        _decode_trajectory(each, state.carried_arrays) for each in stored["responses"]
    )
    return Group(draw=get_draw(ref), trajectories=trajectories)


def _encode_trajectory(trajectory: Trajectory, arrays: CarriedArrays) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "sample_index": trajectory.sample_index,
        "stop_reason": trajectory.stop_reason,
        "completion": trajectory.completion,
        "tokens": _encode_array(trajectory.tokens, _INTEGERS),
        "score": _encode_score(trajectory.score),
        **_encode_routes(trajectory.routes, arrays),
    }
    for name, values in trajectory.fields.items():
        if name == MASKS_FIELD:
            stored["sampling_masks"] = _encode_masks(values, arrays)
        else:
            key, number_type = _TOKEN_FIELDS[name]
            stored[key] = _encode_array(values, number_type)
    if trajectory.is_episode:
        stored["turns"] = list(_encode_turns(trajectory.turns, arrays))
    return stored


def _decode_trajectory(stored: Json, arrays: Arrays) -> Trajectory:
    fields: dict[str, Any] = {
        name: _decode_array(stored[key], number_type)
        for name, (key, number_type) in _TOKEN_FIELDS.items()
    }
    if "sampling_masks" in stored:
        fields[MASKS_FIELD] = _decode_masks(stored["sampling_masks"], arrays)
    return Trajectory(
        sample_index=stored["sample_index"],
        tokens=_decode_array(stored["tokens"], _INTEGERS),
        fields=fields,
        stop_reason=stored["stop_reason"],
        completion=stored["completion"],
        score=_decode_score(stored["score"]),
        turns=tuple(_decode_turns(stored.get("turns", ()), arrays)),
        is_episode="turns" in stored,
        routes=_decode_routes(stored, arrays),
    )


def _encode_score(score: Score) -> dict[str, Any]:
    stored = {"reward": score.reward, "parts": score.parts, "failure": score.failure}
    return stored | ({"metrics": dict(score.metrics)} if score.metrics else {})


def _decode_score(stored: Json) -> Score:
    return Score(
        reward=stored["reward"],
        parts=tuple(stored["parts"]),
        failure=stored["failure"],
        metrics=stored.get("metrics", {}),
    )


def _encode_turns(turns: Iterable[Turn], arrays: CarriedArrays) -> Iterator[dict[str, Any]]:
    """A turn's prompt is stored from where it departs from the turn before."""
    before: list[int] = []
    for turn in turns:
        shared = shared_length(before, turn.prompt_tokens)
        yield {
            "shared_tokens": shared,
            "prompt_tokens": _encode_array(turn.prompt_tokens[shared:], _INTEGERS),
            "tokens": _encode_array(turn.tokens, _INTEGERS),
            "stop_reason": turn.stop_reason,
            "observation": turn.observation,
            "completion": turn.completion,
            **_encode_routes(turn.routes, arrays),
            **({"stop_strings": list(turn.stop_strings)} if turn.stop_strings else {}),
            **({"max_tokens": turn.max_tokens} if turn.max_tokens else {}),
        }
        before = turn.sequence


def _decode_turns(stored_turns: Iterable[Json], arrays: Arrays) -> Iterator[Turn]:
    before: list[int] = []
    for stored in stored_turns:
        new_prompt_tokens = _decode_array(stored["prompt_tokens"], _INTEGERS).tolist()
        turn = Turn(
            prompt_tokens=before[: stored["shared_tokens"]] + new_prompt_tokens,
            tokens=_decode_array(stored["tokens"], _INTEGERS).tolist(),
            stop_reason=stored["stop_reason"],
            observation=stored["observation"],
            completion=stored["completion"],
            routes=_decode_routes(stored, arrays),
            stop_strings=tuple(stored.get("stop_strings", ())),
            max_tokens=stored.get("max_tokens"),
        )
        yield turn
        before = turn.sequence


def _encode_routes(own: np.ndarray | None, arrays: CarriedArrays) -> dict[str, Any]:
    return {} if own is None else {"routes": arrays.add(ROUTES_ITEM, own)}


def _decode_routes(stored: Json, arrays: Arrays) -> np.ndarray | None:
    if "routes" not in stored:
        return None
    start, end = stored["routes"]
    return arrays[ROUTES_ITEM][start:end]


def _encode_masks(masks: SamplingMasks, arrays: CarriedArrays) -> dict[str, Any]:
    return {
        "sizes": _encode_array(masks.sizes, _MASK_SIZES),
        "entries": arrays.add(MASKS_ITEM, masks.entries),
    }


def _decode_masks(stored: Json, arrays: Arrays) -> SamplingMasks:
    start, end = stored["entries"]
    entries = arrays[MASKS_ITEM][start:end] if start < end else np.zeros(0, np.uint32)
    return SamplingMasks(sizes=_decode_array(stored["sizes"], _MASK_SIZES), entries=entries)


def _encode_array(values: Any, number_type: str) -> str:
    return base64.b64encode(np.asarray(values).astype(number_type).tobytes()).decode()


def _decode_array(text: str, number_type: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), number_type)
