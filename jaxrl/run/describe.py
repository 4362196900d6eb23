"""Describe a run's layout on the devices, for the terminal and for `config.json`."""

import contextlib
import dataclasses
import importlib.metadata
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl.config.parse import updated
from jaxrl.config.resolve import ResolvedConfig
from jaxrl.run.builder import Engine, token_limits
from jaxrl.trainer.trainer import Trainer

_LIBRARIES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "tokenizers")


def describe_layout(engine: Engine) -> str:
    model = engine.trainer.model
    kind = model.mesh.devices.flat[0].device_kind
    sampling = f", sampling on {_axes(engine.sampler.runner.mesh)}" if engine.sampler else ""
    return (
        f"{model.mesh.size} x {kind} in {model.dtype}: training on {_axes(model.mesh)}{sampling}; "
        f"attention by {model.kernels}"
    )


def describe_micro_batch(trainer: Trainer) -> dict[str, Any]:
    """The largest shape of a micro-batch, with the smaller ones."""
    *smaller, largest = map(dataclasses.asdict, trainer.sizer.expected_shapes)
    return largest | {"smaller": smaller}


def describe_run(config: ResolvedConfig, engine: Engine) -> dict[str, Any]:
    """The settings with each automatic choice written out, the versions and the layout."""
    model = engine.trainer.model
    sampler = engine.sampler
    limits = token_limits(config, model.spec)
    shape = engine.trainer.sizer.expected_shapes[-1]
    # If the run starts from another, its commit is that run's setting and not its own.
    commit = model.files.hub_commit
    is_own_commit = commit and commit.name == config.model.path
    chosen = {
        "run.max_epochs": config.run.epoch_limit,
        "model.revision": commit.commit if commit and is_own_commit else None,
        "model.dtype": model.dtype,
        "data.max_prompt_tokens": limits.row_tokens,
        "rollout.max_context_tokens": limits.episode_tokens or config.rollout.max_context_tokens,
        "rollout.slots_per_replica": sampler and sampler.sizes.slots,
        "rollout.cache_tokens_per_replica": sampler and sampler.sizes.cache_tokens,
        "optimizer.micro_batch_tokens_per_shard": shape.rows_per_shard * shape.row_tokens,
        "mesh.sampler_tensor": (sampler.runner.mesh if sampler else model.mesh).shape["tensor"],
        **{f"mesh.{axis}": size for axis, size in model.mesh.shape.items()},
    }
    versions = {}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    layout = {
        "processes": model.hosts.count,
        "devices": jax.device_count(),
        "device_kind": jax.devices()[0].device_kind,
        "kernels": str(model.kernels),
        "sampler": sampler and dataclasses.asdict(sampler.sizes),
        "micro_batch": describe_micro_batch(engine.trainer),
    }
    return dataclasses.asdict(updated(config, chosen)) | {"versions": versions, "layout": layout}


def _axes(mesh: Mesh) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
