"""A plan for people to read."""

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
    lines = [_row(label, [plan[key] and f"{plan[key]:,}"]) for key, label in _COUNTS.items()]
    lines += [f"note: {note}" for note in plan["notes"]]
    if "topology" in plan:
        lines += _pod(plan)
    return "\n".join(lines)


def _pod(plan: Mapping[str, Any]) -> Iterator[str]:
    sampler, batch, memory = plan["sampler"], plan["micro_batch"], plan["memory_bytes"]
    yield f"\n{plan['layout']}"
    if sampler:
        yield from _sampler(sampler, plan["decode"])
    yield (
        f"a micro-batch has {batch['rows_per_shard']} x {batch['row_tokens']} tokens per shard\n"
    )
    yield _row("GiB per device", list(memory))
    parts = {part: None for phase in memory.values() for part in phase if part != "total"}
    for part in [*sorted(parts, key=lambda part: part in ("temporaries", "code")), "total"]:
        sizes = [phase.get(part) for phase in memory.values()]
        if any(sizes):
            yield _row(f"  {part.replace('_', ' ')}", [_gib(x) if x else "-" for x in sizes])
    verdict = "fits" if plan["fits"] else "does not fit"
    yield f"peak {_gib(plan['peak_bytes'])} of {_gib(plan['hbm_bytes'])} GiB: {verdict}"
    if not plan["fits"]:
        return

    collectives, estimate = plan["collectives"], plan["roofline_estimate"]
    yield "\ncollectives, with the size of their results on one device"
    for key, label in (
        ("per_decoded_token", "decoded token"),
        ("per_rollout", "rollout, to lay out the sampler's weights"),
        ("per_update", f"update of {collectives['micro_batches_per_update']} micro-batch(es)"),
    ):
        kinds = collectives[key].items()
        listed = (f"{x['count']:,} {kind} ({x['bytes'] / 2**20:,.1f} MiB)" for kind, x in kinds)
        yield f"  per {label}: {', '.join(listed) or 'none'}"
    yield "\nroofline estimate, not measured: peak rates, full-length responses, no collectives"
    yield (
        f"  {estimate['decode_seconds_per_token'] * 1e3:.2f} ms per decoded token; a step of "
        f"{estimate['step_seconds']:.1f} s ({estimate['sample_seconds']:.1f} sampling, "
        f"{estimate['update_seconds']:.1f} update)"
    )


def _sampler(sizes: Mapping[str, Any], decode: Mapping[str, int]) -> Iterator[str]:
    yield (
        f"a replica's cache holds {sizes['cache_tokens']:,} tokens in pages of "
        f"{sizes['page_tokens']}, for up to {sizes['slots']:,} sequences"
    )
    yield (
        f"with responses halfway to their limit, at {decode['context_tokens']:,} tokens, "
        f"all replicas decode {decode['batch']:,} sequences at once"
    )
    if "bytes_moved" in decode:
        yield (
            f"such a decode step moves {decode['bytes_moved'] / 1e9:.1f} GB on a device, "
            f"and needs {decode['bytes_needed'] / 1e9:.1f}"
        )


def _row(label: str, values: list[Any]) -> str:
    return f"{label:<26}" + "".join(f"{value or 'unknown':>16}" for value in values)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
