"""Run the layers as scans over a repeating block, so that compiling does not grow with depth."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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


def scan_layers(
    run_layer: RunLayer,
    layers: Sequence[DecoderLayer],
    x: Hidden,
    inputs: Sequence[LayerInputs],
    period: int,
) -> tuple[Hidden, list[LayerOutputs]]:
    """Run the layers of a stretch, with their parameters stacked in the compute type."""

    def stack(*params: Any) -> Any:
        return jnp.stack(params, dtype=x.dtype)

    def step(x: Hidden, block: list[tuple[DecoderLayer, Any, Any]]) -> tuple[Hidden, Any]:
        outputs = []
        # Layers that are alike have the same rotation, and borrow from the same layer.
        for (layer, routes, embedding), common in zip(block, inputs, strict=False):
            x, output = run_layer(layer, x, common._replace(routes=routes, embedding=embedding))
            outputs.append(output)
        return x, outputs

    blocks = []
    for place in range(period):
        own = [(given.routes, given.embedding) for given in inputs[place::period]]
        routes, embedding = jax.tree.map(lambda *arrays: jnp.stack(arrays), *own)
        blocks.append((jax.tree.map(stack, *layers[place::period]), routes, embedding))
    x, stacked = jax.lax.scan(step, x, blocks)
    return x, [
        jax.tree.map(lambda array, at=index // period: array[at], stacked[index % period])
        for index in range(len(layers))
    ]
