"""Chooses the samples that a report shows, so that its size does not grow with the run's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxrl.report.lines import Lines, Record, records
from jaxrl.storage.paths import Location, names_in

STEPS = 10
GROUPS = 4
SAMPLES = 16
TURNS = 24
METRICS = 12
FILE_BYTES = 16 << 20
_SAMPLE_CHARACTERS = 6000
_LEAST_CHARACTERS = 400

T = TypeVar("T")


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
    names = {str(step): name for step, name in numbered_files(folder).items()}
    if (folder / "final.jsonl").is_file():
        names["final"] = "final.jsonl"
    excerpts = [_excerpt(folder / names[step], step) for step in spread(list(names), STEPS)]
    return [excerpt for excerpt in excerpts if excerpt.groups or excerpt.hit_limit], len(names)


def numbered_files(folder: Location) -> dict[int, str]:
    """The names of a folder's sample files by step, in rising order."""
    stems = [name.removesuffix(".jsonl") for name in names_in(folder) if name.endswith(".jsonl")]
    return {int(stem): f"{stem}.jsonl" for stem in sorted(filter(str.isdecimal, stems), key=int)}


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    places = {round(index * (len(items) - 1) / (count - 1)) for index in range(count)}
    return [item for place, item in enumerate(items) if place in places]


def _excerpt(path: Location, step: str) -> Excerpt:
    lines = Lines(path, limit=FILE_BYTES)
    groups: dict[int, list[dict[str, Any]]] = {}
    for record in records(path, lines, "draw_index"):
        if record["draw_index"] not in groups and len(groups) == GROUPS:
            return Excerpt(step=step, groups=list(groups.values()), has_more=True, hit_limit=False)
        groups.setdefault(record["draw_index"], []).append(shown(record))
    return Excerpt(
        step=step, groups=list(groups.values()), has_more=False, hit_limit=lines.hit_limit
    )


def shown(record: Record, sharing: int = 1) -> dict[str, Any]:
    """A sample as the page shows it: token counts in place of ids, and shortened texts.

    It gets the room of one sample, divided by `sharing`.
    """
    turns = record.get("turns") or []
    room = _SAMPLE_CHARACTERS // sharing
    share = max(_LEAST_CHARACTERS, room // max(1, 2 * len(turns)))
    metrics = list((record.get("metrics") or {}).items())
    return {
        **{key: record.get(key) for key in ("row_index", "reward", "advantage", "status")},
        **{key: shortened(record.get(key)) for key in ("source", "prompt", "answer")},
        **{key: shortened(record.get(key), room) for key in ("completion", "failure")},
        "correct": record.get("correct"),
        "metrics": metrics[:METRICS],
        "metrics_left_out": len(metrics[METRICS:]),
        "tokens": len(record.get("tokens") or ()),
        "truncated": record.get("stop_reason") == "length",
        "is_episode": "turns" in record,
        "turn_count": len(turns),
        "turns": [
            {
                "number": number,
                **{key: shortened(turn.get(key), share) for key in ("observation", "completion")},
                **{key: len(turn.get(key) or ()) for key in ("prompt_tokens", "tokens")},
                "restarts": number > 1 and turn.get("continues") is False,
            }
            for number, turn in enumerate(turns, start=1)
            if number < TURNS // sharing or number == len(turns)
        ],
    }


def shortened(value: Any, limit: int = _SAMPLE_CHARACTERS) -> str | None:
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
