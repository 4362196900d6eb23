"""The keyword arguments of the Python API, which are settings without their section's name."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxrl.config.parse import SETTINGS, parse
from jaxrl.config.schema import Config
from jaxrl.errors import InputError, suggest


def settings_of(*sections: str) -> list[str]:
    """The dotted names of all the settings in these sections."""
    return [name for name in SETTINGS if name.partition(".")[0] in sections]


def parse_keywords(caller: str, keywords: Mapping[str, Any], accepted: Collection[str]) -> Config:
    """A checked config with these values. `accepted` has the dotted names that `caller` reads."""
    by_keyword = {name.partition(".")[2]: name for name in accepted}
    for keyword in keywords:
        if keyword not in by_keyword:
            hint = suggest(keyword, by_keyword) or f" Its settings are {', '.join(by_keyword)}."
            raise InputError(f"{caller} takes no {keyword}.{hint}")
    return parse({}, {by_keyword[keyword]: _plain(value) for keyword, value in keywords.items()})


def _plain(value: Any) -> Any:
    """The number in an array of no dimensions, such as an Optax schedule gives."""
    return value.item() if getattr(value, "shape", None) == () else value
