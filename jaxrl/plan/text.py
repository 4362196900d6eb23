"""The text that `jaxrl plan` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

_COUNTS = {
    "parameters": "parameters",
    "rows": "rows",
    "steps": "steps",
    "updates": "updates",
    "prompts": "prompts",
    "samples": "samples",
    "prompt_tokens": "prompt tokens",
    "max_response_tokens": "response tokens, at most",
}


def render(plan: Mapping[str, Any]) -> str:
    """A plan as lines of text. Memory and speed are included if it was made for a topology."""
    lines = []
    for key, label in _COUNTS.items():
        count = plan[key]
        lines.append(_row(label, [f"{count:,}" if count else "unknown"]))
    lines += [f"note: {note}" for note in plan["notes"]]
    if "topology" in plan:
        lines += _topology_lines(plan)
    return "\n".join(lines)


def _topology_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    yield f"\n{plan['layout']}"
    if plan["sampler"]:
        yield from _sampler_lines(plan["sampler"], plan["decode"])
    batch = plan["micro_batch"]
    size = f"{batch['rows_per_shard']} x {batch['row_tokens']}"
    yield f"a micro-batch has up to {size} tokens per shard\n"
    yield from _memory_lines(plan["memory_bytes"])
    verdict = "fits" if plan["fits"] else "does not fit"
    yield f"peak {_gib(plan['peak_bytes'])} of {_gib(plan['hbm_bytes'])} GiB: {verdict}"
    if plan["fits"]:
        yield from _collective_lines(plan["collectives"])
        yield from _estimate_lines(plan["roofline_estimate"])


def _memory_lines(phases: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    """A table with a column for each phase, and a row for each thing that takes memory."""
    yield _row("GiB per device", list(phases))
    parts = dict.fromkeys(part for phase in phases.values() for part in phase if part != "total")
    arrays_first = sorted(parts, key=lambda part: part in ("temporaries", "code"))
    for part in [*arrays_first, "total"]:
        sizes = [phase.get(part) for phase in phases.values()]
        if any(sizes):
            cells = [_gib(size) if size else "-" for size in sizes]
            yield _row(f"  {part.replace('_', ' ')}", cells)


def _collective_lines(collectives: Mapping[str, Any]) -> Iterator[str]:
    yield "\ncollectives, with the size of their results on one device"
    labels = {
        "per_decoded_token": "decoded token",
        "per_rollout": "rollout, to lay out the sampler's weights",
        "per_update": f"update of {collectives['micro_batches_per_update']} micro-batch(es)",
    }
    for key, label in labels.items():
        listed = [
            f"{total['count']:,} {kind} ({total['bytes'] / 2**20:,.1f} MiB)"
            for kind, total in collectives[key].items()
        ]
        yield f"  per {label}: {', '.join(listed) or 'none'}"


def _estimate_lines(estimate: Mapping[str, float]) -> Iterator[str]:
    yield "\nroofline estimate, not measured: peak rates, full-length responses, no collectives"
    yield (
        f"  {estimate['decode_seconds_per_token'] * 1e3:.2f} ms per decoded token; a step of "
        f"{estimate['step_seconds']:.1f} s ({estimate['sample_seconds']:.1f} sampling, "
        f"{estimate['update_seconds']:.1f} update)"
    )


def _sampler_lines(sizes: Mapping[str, Any], decode: Mapping[str, int]) -> Iterator[str]:
    yield (
        f"a replica's cache holds {sizes['cache_tokens']:,} tokens in pages of "
        f"{sizes['page_tokens']}, for up to {sizes['slots']:,} sequences"
    )
    if sizes["states"]:
        yield f"it also holds {sizes['states']['slots']:,} recurrent states, snapshots included"
    yield (
        f"with responses halfway to their limit, at {decode['context_tokens']:,} tokens, "
        f"all replicas decode {decode['batch']:,} sequences at once"
    )
    if "bytes_moved" in decode:
        yield (
            f"such a decode step moves {decode['bytes_moved'] / 1e9:.1f} GB on a device, "
            f"and needs {decode['bytes_needed'] / 1e9:.1f}"
        )


def _row(label: str, cells: list[str]) -> str:
    return f"{label:<26}" + "".join(f"{cell:>16}" for cell in cells)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
