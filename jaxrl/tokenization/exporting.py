"""The files in which an export's tokenizer differs from that of the folder it came from."""

import json
from typing import Any

from jaxrl.storage.paths import Location, read_json
from jaxrl.tokenization.tokenizer import TOOL_TEMPLATE, Tokenizer

_MAY_HOLD_A_TEMPLATE = ("tokenizer_config.json", "processor_config.json", "chat_template.json")


def changed_files(tokenizer: Tokenizer, source: Location) -> dict[str, bytes | None]:
    """The files that give other programs this template and these stop tokens, by name.

    None stands for a file of `source` that must be left out.
    """
    files: dict[str, bytes | None] = {}
    template = tokenizer.replacement_template
    if template:
        files["chat_template.jinja"] = template.encode()
        files[TOOL_TEMPLATE] = None
        for name in _MAY_HOLD_A_TEMPLATE:
            settings = read_json(source / name)
            if "chat_template" in settings:
                files[name] = _json(settings | {"chat_template": template})
    if tokenizer.stop_ids != tokenizer.listed_stop_ids:
        generation = read_json(source / "generation_config.json")
        files["generation_config.json"] = _json(generation | {"eos_token_id": tokenizer.stop_ids})
    return files


def _json(content: dict[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
