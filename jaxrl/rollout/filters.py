"""A user's own group filter."""

from collections.abc import Sequence

import numpy as np

from jaxrl.config.functions import find_function
from jaxrl.distributed.hosts import HostGroup
from jaxrl.rollout.collector import GroupFilter
from jaxrl.types import Group

_SETTING = "rollout.group_filter"


def load_filter(spec: str | None, hosts: HostGroup) -> GroupFilter | None:
    if spec is None:
        return None
    function = find_function(_SETTING, spec, "rewards", "samples")

    def keeps(group: Group) -> bool:
        result = function(np.array(group.rewards, np.float64), group.scored_samples)
        if not isinstance(result, bool | np.bool_):
            raise TypeError(f"It must return True or False, not {result!r:.100}.")
        return bool(result)

    def keeps_each(groups: Sequence[Group]) -> list[bool]:
        return hosts.call_user_code(_SETTING, lambda: [keeps(group) for group in groups])

    return keeps_each
