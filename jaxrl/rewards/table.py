"""All of a run's reward functions in one table, and which of them score each source."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxrl.config.functions import function_name
from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError, suggest


class Entry(NamedTuple):
    """One function in the sum that is a sample's reward."""

    position: int
    """Its place among all the functions, which every reward process loads."""
    spec: str
    name: str
    """What the metrics call it."""
    weight: float


class RewardTable:
    """The entries of `reward.functions` and `reward.by_source`."""

    def __init__(self, config: RewardConfig) -> None:
        specs = config.all_functions
        self.names = metric_names(specs)
        self.worker_config = dataclasses.replace(config, functions=specs, weights=None)
        """The settings of a reward process, with all the functions as one list."""
        by_name = config.weights if isinstance(config.weights, dict) else {}
        for name in by_name:
            check_name("reward.weights", name, specs)
        entries = []
        for position, (spec, name) in enumerate(zip(specs, self.names, strict=True)):
            weight = by_name.get(name, by_name.get(function_name(spec), 1.0))
            entries.append(Entry(position=position, spec=spec, name=name, weight=weight))
        self._usual = entries[: len(config.functions)]
        if isinstance(config.weights, tuple):
            pairs = zip(self._usual, config.weights, strict=True)
            self._usual = [entry._replace(weight=weight) for entry, weight in pairs]
        self._by_source = {
            source: [entries[specs.index(spec)] for spec in own]
            for source, own in (config.by_source or {}).items()
        }

    def entries(self, source: str | None) -> list[Entry]:
        """The functions of a training source or an evaluation set, in the order given."""
        return self._by_source.get(source or "", self._usual)

    def names_of(self, source: str | None) -> list[str]:
        return [entry.name for entry in self.entries(source)]


def metric_names(specs: Sequence[str]) -> list[str]:
    """Each function's name in the metrics. Those that share one get their positions added."""
    names = [function_name(spec) for spec in specs]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def setting_of(spec: str, by_source: Mapping[str, Sequence[str]] | None) -> str:
    """A setting that lists this function, for a message to name."""
    is_by_source = any(spec in own for own in (by_source or {}).values())
    return "reward.by_source" if is_by_source else "reward.functions"


def check_name(setting: str, name: str, specs: Sequence[str]) -> None:
    """Refuse a key of a setting that is the name of none of these functions."""
    names = metric_names(specs)
    known = {*names, *map(function_name, specs)}
    if name not in known:
        raise InputError(
            f"{setting}: {name} is none of reward.functions ({', '.join(names)})."
            f"{suggest(name, known)}"
        )
