"""Chooses the samples that a report shows, so that its size does not grow with the run's."""

import json
from dataclasses import dataclass
from typing import Any

from jaxrl.report.folder import FirstLines, records
from jaxrl.storage.paths import Location, names_in

STEPS = 10
GROUPS = 4
SAMPLES = 16
TURNS = 24
FILE_BYTES = 16 << 20
_SAMPLE_CHARACTERS = 6000
_LEAST_CHARACTERS = 400


@dataclass(frozen=True)
class Excerpt:
    """The start of one step's samples. A group has all of its records that were read."""

    step: str
    groups: list[list[dict[str, Any]]]
    has_more: bool
    hit_limit: bool


def read_excerpts(workdir: Location) -> tuple[list[Excerpt], int]:
    """Excerpts of sample files spread evenly over the run, and the number of such files."""
    folder = workdir / "samples"
    stems = [name.removesuffix(".jsonl") for name in names_in(folder) if name.endswith(".jsonl")]
    stems = sorted(filter(str.isdecimal, stems), key=int) + [s for s in stems if s == "final"]
    places = {round(index * (len(stems) - 1) / (STEPS - 1)) for index in range(STEPS)}
    chosen = [stem for place, stem in enumerate(stems) if place in places]
    excerpts = [_excerpt(folder / f"{stem}.jsonl", stem.lstrip("0")) for stem in chosen]
    return [excerpt for excerpt in excerpts if excerpt.groups or excerpt.hit_limit], len(stems)


def _excerpt(path: Location, step: str) -> Excerpt:
    lines = FirstLines(path, FILE_BYTES)
    groups: dict[int, list[dict[str, Any]]] = {}
    for record in records(path, lines, "draw_index"):
        if record["draw_index"] not in groups and len(groups) == GROUPS:
            return Excerpt(step=step, groups=list(groups.values()), has_more=True, hit_limit=False)
        groups.setdefault(record["draw_index"], []).append(_shown(record))
    return Excerpt(
        step=step, groups=list(groups.values()), has_more=False, hit_limit=lines.hit_limit
    )


def _shown(record: dict[str, Any]) -> dict[str, Any]:
    """A sample as the page shows it: token counts in place of ids, and shortened texts."""
    turns = record.get("turns") or []
    share = max(_LEAST_CHARACTERS, _SAMPLE_CHARACTERS // max(1, 2 * len(turns)))
    return {
        **{key: record.get(key) for key in ("row_index", "reward", "advantage", "status")},
        **{key: _text(record.get(key)) for key in ("prompt", "answer", "completion", "failure")},
        "tokens": len(record.get("tokens") or ()),
        "truncated": record.get("stop_reason") == "length",
        "is_episode": "turns" in record,
        "turn_count": len(turns),
        "turns": [
            {
                "number": number,
                **{key: _text(turn.get(key), share) for key in ("observation", "completion")},
                **{key: len(turn.get(key) or ()) for key in ("prompt_tokens", "tokens")},
                "restarts": number > 1 and turn.get("continues") is False,
            }
            for number, turn in enumerate(turns, start=1)
            if number < TURNS or number == len(turns)
        ],
    }


def _text(value: Any, limit: int = _SAMPLE_CHARACTERS) -> str | None:
    """A value as text, cut in the middle to `limit` characters: the answer is at the end."""
    if value is None:
        return None
    text = "\n\n".join(map(_message, value)) if isinstance(value, list) else _plain(value)
    if len(text) <= limit:
        return text
    gap = f"[… {len(text) - limit:,} characters left out …]"
    return f"{text[: limit // 2]}\n{gap}\n{text[len(text) - (limit - limit // 2) :]}"


def _message(message: Any) -> str:
    if isinstance(message, dict) and message.keys() == {"role", "content"}:
        return f"{message['role']}: {_plain(message['content'])}"
    return _plain(message)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
