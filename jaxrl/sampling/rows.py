"""Pack the tokens that caches still lack into few rows of one shape, side by side for replicas."""

from collections.abc import Sequence

import numpy as np

from jaxrl.kernels.decode_attention import Stretches
from jaxrl.sampling.programs import PrefillRow, RebuildRow
from jaxrl.sampling.scheduler import Cached, Resumed

_STRETCH_TOKENS = 16


def prefill_rows(prompts: Sequence[Cached], replicas: int, width: int) -> list[PrefillRow]:
    rows: list[np.ndarray] = []
    cursors = [(0, 0)] * replicas
    for replica, entry, (*prefix, _) in prompts:
        row, start = cursors[replica]
        if start + len(prefix) > width:
            row, start = row + 1, 0
        if row == len(rows):
            rows.append(np.zeros((3, replicas, width), np.int32))
            rows[row][2] = -1
        tokens, positions, entries = rows[row][:, replica, start : start + len(prefix)]
        tokens[:], positions[:], entries[:] = prefix, range(len(prefix)), entry
        cursors[replica] = row, start + len(prefix)
    return [PrefillRow(*row) for row in rows]


def rebuild_rows(responses: Sequence[Resumed], replicas: int, width: int) -> list[RebuildRow]:
    """A response has read its prompt's last token, and all its own but the last."""
    size, count = _STRETCH_TOKENS, width // _STRETCH_TOKENS
    rows: list[tuple[np.ndarray, np.ndarray]] = []
    used = [0] * replicas
    for replica, slot, entry, prompt, tokens, done in responses:
        read = np.append(prompt[-1], tokens[:-1])
        for start in range(done, len(read), size):
            row, place = divmod(used[replica], count)
            if row == len(rows):
                shapes = (replicas * count, size), (len(Stretches._fields), replicas * count)
                rows.append((np.zeros(shapes[0], np.int32), np.zeros(shapes[1], np.int32)))
            stretch, place = read[start : start + size], replica * count + place
            rows[row][0][place, : len(stretch)] = stretch
            rows[row][1][:, place] = slot, start, len(stretch), entry, len(prompt) - 1
            used[replica] += 1
    return [RebuildRow._make([tokens, Stretches(*at)]) for tokens, at in rows]
