"""The model's shape and the data's size. A plan does without what this machine cannot get."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.agents.history import require_template
from jaxrl.config.parse import updated
from jaxrl.config.presets import check_training, resolve
from jaxrl.config.schema import Config, Paths
from jaxrl.data.prompts import read_source
from jaxrl.errors import InputError, RunError
from jaxrl.learning.sizes import longest_sample, new_tokens
from jaxrl.models.hf.hub import find_folder, is_hub_name, read_config, read_tokenizer
from jaxrl.models.lora import read_lora
from jaxrl.models.network import Network
from jaxrl.run.judges import open_judge
from jaxrl.run.layout import Vocabulary, fit_context, row_limit
from jaxrl.run.setup import read_prompts
from jaxrl.run.snapshot import first_model
from jaxrl.run.teacher import about_the_teacher
from jaxrl.storage.paths import Location, locate_on_disk, names_in


@dataclass
class _AssumedVocabulary:
    size: int
    stop_ids: tuple[int, ...] = (0,)

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError("A plan samples nothing.")


class Workload:
    def __init__(self, config: Config) -> None:
        check_training(config := resolve(config))
        if judge := open_judge(updated(config, {"reward.workers_per_host": 1})):
            judge.close()
        read_lora(config.model)
        self.notes: list[str] = []
        folder = self._find_model(config.model.path)
        self.spec = architecture = read_config(folder)
        self.config = config = fit_context(config, architecture)
        self.teacher = None
        if path := config.algorithm.teacher_path:
            with about_the_teacher():
                self.teacher = read_config(self._find_model(path))
        limit, tokenizer = row_limit(config, architecture), None
        if {"tokenizer.json", "tokenizer.model"}.intersection(names_in(folder)):
            tokenizer = read_tokenizer(folder, datetime.date.today(), architecture)
            if config.rollout.agent:
                require_template(tokenizer)
        self.vocabulary: Vocabulary = tokenizer or _AssumedVocabulary(architecture.vocab_size)

        def lengths(paths: Paths, held_out: bool = False) -> np.ndarray:
            if tokenizer and paths:
                return read_prompts(paths, config, architecture, tokenizer, held_out).lengths
            rows = len(read_source(paths, config.data.prompt_key)) if paths else 1
            return np.full(rows, 1 if config.rollout.agent else limit)

        self.lengths = lengths(config.data.train)
        longest_sample(config, self.lengths)
        self.eval_lengths = [lengths(paths, True) for paths in config.data.eval_sets.values()]
        self.rows = len(self.lengths) if config.data.train else None
        if config.rollout.agent:
            self.notes.append(
                f"an episode counts as one sequence of {limit} tokens (rollout.max_context_tokens)"
            )
        elif not (tokenizer and config.data.train):
            missing = "tokenizer" if config.data.train else "data.train"
            self.notes.append(
                f"with no {missing}, each prompt counts as {limit} tokens (data.max_prompt_tokens)"
            )

    def _find_model(self, path: str | None) -> Location:
        path = first_model(path)
        try:
            return find_folder(path, with_weights=False)
        except (InputError, RunError):
            shipped = locate_on_disk("example:shapes") / (path or "")
            if not (path and is_hub_name(path) and (shipped / "config.json").is_file()):
                raise
        self.notes.append(f"the hub did not supply {path}, so this uses the shape that jaxrl ships")
        return shipped

    def counts(self) -> dict[str, Any]:
        """If no group is dropped or fails. None where the answer needs the data."""
        run, rollout = self.config.run, self.config.rollout
        limits = [run.max_steps * rollout.prompts_per_step] if run.max_steps else []
        if self.rows and run.epoch_limit:
            limits.append(self.rows * run.epoch_limit)
        known = limits and (self.rows or not run.epoch_limit)
        draws = min(limits) if known else 0
        steps, samples = -(-draws // rollout.prompts_per_step), draws * rollout.samples_per_prompt
        if rollout.agent:  # which writes its own prompts
            read, written = 0, rollout.max_turns * rollout.max_new_tokens
        else:
            read, written = round(draws * float(self.lengths.mean())), new_tokens(self.config)
        counts = {
            "steps": steps,
            "updates": self.config.planned_updates(draws),
            "prompts": draws,
            "samples": samples,
            "prompt_tokens": read,
            "max_response_tokens": samples * written,
        }
        sizes = {"parameters": Network(self.spec).size, "rows": self.rows}
        return sizes | {name: count or None for name, count in counts.items()}
