"""The model's shape and the data's size. A plan does without what this machine cannot get."""

import contextlib
import dataclasses
import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.checkpoint.ref import chat_template_path, first_model, has_long_rope
from jaxrl.config.consistency import check_training
from jaxrl.config.parse import updated
from jaxrl.config.resolve import resolve
from jaxrl.config.schema import Config, ModelConfig, Paths
from jaxrl.data.prompts import read_source
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import InputError, RunError
from jaxrl.models.hf.hub import find_folder, is_on_hub, read_config, read_tokenizer
from jaxrl.models.lora import read_lora
from jaxrl.models.model import Model, Vocabulary
from jaxrl.models.network import Network
from jaxrl.models.revision import check_revision, inherited_commit
from jaxrl.models.spec import ModelSpec
from jaxrl.run import builder
from jaxrl.run.limits import with_eval_limit
from jaxrl.run.prepare import with_decay_length
from jaxrl.storage.paths import Location, locate_on_disk, names_in
from jaxrl.trainer.sizes import check_budget


@dataclass
class _AssumedVocabulary:
    """Stands in for a tokenizer that this machine does not have."""

    size: int
    stop_ids: tuple[int, ...] = (0,)

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError("A plan samples nothing.")


@dataclass(frozen=True, kw_only=True)
class _OtherModel:
    """A teacher or a critic that has files of its own."""

    setting: str
    """The name of the setting that has its path."""
    settings: ModelConfig
    spec: ModelSpec


class Workload:
    """A run's work in steps and tokens, checked as the run would check it."""

    def __init__(self, given: Config) -> None:
        config = resolve(given)
        check_training(config)
        with contextlib.ExitStack() as stack:
            builder.open_rewards(updated(config, {"reward.workers_per_host": 1}), stack)
        read_lora(config.model)
        self.config = config
        self.notes: list[str] = []
        folder = self._find_model(config.model)
        self.spec = read_config(folder, long_rope=has_long_rope(config.model))
        self._teacher = self._other_model(
            "algorithm.teacher_path", builder.teacher_settings(config)
        )
        self._critic = self._other_model("critic.path", builder.critic_settings(config))
        self.limits = builder.token_limits(config, self.spec)
        self._tokenizer = None
        if {"tokenizer.json", "tokenizer.model"}.intersection(names_in(folder)):
            template = chat_template_path(config.model)
            self._tokenizer = read_tokenizer(folder, datetime.date.today(), self.spec, template)

        sources = config.data.sources or {"": ()}
        self.lengths = np.concatenate(
            [self._row_lengths(name, paths, held_out=False) for name, paths in sources.items()]
        )
        longest = builder.batch_demand(config, self.spec, self.lengths).longest_positions
        check_budget(config.optimizer.micro_batch_tokens_per_shard, longest)
        self.eval_lengths = [
            self._row_lengths(name, paths, held_out=True)
            for name, paths in config.data.eval_sets.items()
        ]
        self.rows = len(self.lengths) if config.data.train else None
        self._note_assumed_lengths()

    def engine(self, devices: Sequence[Any]) -> builder.Engine:
        """The trainer, algorithm and sampler that the run would have on these devices."""
        config = with_decay_length(self.config, planned_updates=1)  # No program depends on it.
        vocabulary: Vocabulary = self._tokenizer or _AssumedVocabulary(self.spec.vocab_size)
        hosts = HostGroup()
        model = Model(
            spec=self.spec,
            vocabulary=vocabulary,
            settings=config.model,
            mesh_settings=config.mesh,
            devices=devices,
            hosts=hosts,
        )

        def lay_out(other: _OtherModel, *, is_critic: bool) -> Model:
            with builder.errors_about(other.setting):
                return Model(
                    spec=dataclasses.replace(other.spec, has_value_head=is_critic),
                    vocabulary=vocabulary,
                    settings=other.settings,
                    mesh_settings=dataclasses.replace(config.mesh, sampler_tensor=None),
                    devices=devices,
                    hosts=hosts,
                    trainable=is_critic,
                )

        teacher = lay_out(self._teacher, is_critic=False) if self._teacher else None
        critic = lay_out(self._critic, is_critic=True) if self._critic else None
        return builder.build_engine(
            config, model, teacher, self.lengths, self.eval_lengths, critic=critic, must_fit=False
        )

    def counts(self) -> dict[str, Any]:
        """The run's totals if no group is rejected, with None where the answer needs the data."""
        run = self.config.run
        rollout = self.config.rollout
        limits = [run.max_steps * rollout.prompts_per_step] if run.max_steps else []
        if self.rows and run.epoch_limit:
            limits.append(self.rows * run.epoch_limit)
        is_known = limits and (self.rows or not run.epoch_limit)
        draws = min(limits) if is_known else 0
        samples = draws * rollout.samples_per_prompt
        counts = {
            "steps": math.ceil(draws / rollout.prompts_per_step),
            "updates": self.config.planned_updates(draws, self.config.critic.warmup_steps),
            "prompts": draws,
            "samples": samples,
            "prompt_tokens": round(draws * float(self.lengths.mean())),
            "max_response_tokens": samples * self.limits.sampled_tokens,
        }
        sizes = {"parameters": Network(self.spec).size, "rows": self.rows}
        return sizes | {name: count or None for name, count in counts.items()}

    def _other_model(self, setting: str, settings: ModelConfig | None) -> _OtherModel | None:
        if settings is None:
            return None
        with builder.errors_about(setting):
            spec = read_config(self._find_model(settings), long_rope=has_long_rope(settings))
        return _OtherModel(setting=setting, settings=settings, spec=spec)

    def _row_lengths(self, name: str, paths: Paths, *, held_out: bool) -> np.ndarray:
        config = self.config
        if self._tokenizer and paths:
            prompts = builder.read_prompts(
                config, name, self.spec, self._tokenizer, held_out=held_out
            )
            return prompts.lengths
        rows = len(read_source(paths, config.data.prompt_key)) if paths else 1
        limits = builder.token_limits(
            with_eval_limit(config, name) if held_out else config, self.spec
        )
        return np.full(rows, 0 if limits.episode_tokens else limits.row_tokens)

    def _note_assumed_lengths(self) -> None:
        limit = self.limits.row_tokens
        if self.limits.episode_tokens:
            self.notes.append(
                f"an episode counts as one sequence of {limit} tokens (rollout.max_context_tokens)"
            )
        elif not (self._tokenizer and self.config.data.train):
            missing = "tokenizer" if self.config.data.train else "data.train"
            self.notes.append(
                f"with no {missing}, each prompt counts as {limit} tokens (data.max_prompt_tokens)"
            )

    def _find_model(self, settings: ModelConfig) -> Location:
        check_revision(settings)
        path = first_model(settings.path)
        inherited = inherited_commit(settings.path, HostGroup())
        revision = inherited.commit if inherited else settings.revision
        shipped = locate_on_disk("example:shapes") / (path or "")
        is_shipped = is_on_hub(path) and (shipped / "config.json").is_file()
        try:
            return find_folder(path, with_weights=False, revision=revision, retries=not is_shipped)
        except (InputError, RunError):
            if not is_shipped:
                raise
        wanted = f"{path} at the revision {revision}" if revision else path
        self.notes.append(
            f"the hub did not supply {wanted}, so this uses the shape that jaxrl ships"
        )
        return shipped
