"""Find the repeating blocks of layers, over which training scans."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrl.models.decoder_layer import DecoderLayer, LayerInputs, LayerOutputs
from jaxrl.models.layers import Hidden
from jaxrl.models.spec import LayerSpec

RunLayer = Callable[[DecoderLayer, Hidden, LayerInputs], tuple[Hidden, LayerOutputs]]


class Stretch(NamedTuple):
    """Consecutive layers that repeat a block of `period` layers."""

    start: int
    period: int
    repeats: int

    @property
    def layers(self) -> range:
        return range(self.start, self.start + self.period * self.repeats)


Scan = Callable[
    [Stretch, RunLayer, Hidden, Sequence[LayerInputs]], tuple[Hidden, list[LayerOutputs]]
]
"""Runs the layers of a stretch, given the inputs of each. See `trainer/scanning.py`."""


@functools.cache
def find_stretches(specs: tuple[LayerSpec, ...], start: int = 0) -> tuple[Stretch, ...]:
    """Split the layers from `start` on into stretches, with the fewest layers to compile."""
    options: list[tuple[Stretch, ...]] = []
    for period in range(1, len(specs) - start + 1):
        block = specs[start : start + period]
        repeats = 1
        while specs[start + repeats * period :][:period] == block:
            repeats += 1
        if repeats > 1 or period == 1:
            stretch = Stretch(start=start, period=period, repeats=repeats)
            options.append((stretch, *find_stretches(specs, stretch.layers.stop)))
    return min(options, key=lambda option: sum(stretch.period for stretch in option), default=())
