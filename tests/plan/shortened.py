"""Published shapes with fewer layers, which compile sooner."""

import dataclasses


def first_layers(spec, count):
    """The model that has only the first `count` layers of `spec`."""
    lists = "sliding_layers", "linear_layers", "expert_layers"
    kept = {name: tuple(x for x in getattr(spec, name) if x < count) for name in lists}
    return dataclasses.replace(spec, num_hidden_layers=count, **kept)
