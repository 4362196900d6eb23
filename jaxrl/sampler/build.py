"""Size a sampler for its work, and make its model runner."""

from jaxrl.config.schema import RolloutConfig
from jaxrl.distributed.mesh import bytes_per_device, platform
from jaxrl.errors import InputError
from jaxrl.models.model import Model
from jaxrl.sampler.runner import ModelRunner
from jaxrl.sampler.sampling import Truncation
from jaxrl.sampler.sizes import Demand, Sizer
from jaxrl.sampling_masks import MOST_TOKENS

_USUAL_GROUP_SIZE = 8
_GROUPS_PER_CPU = 8
_GROUPS_PER_ACCELERATOR = 128


def default_demand(model: Model, max_context_tokens: int | None, slots: int | None) -> Demand:
    """The demand of a user's own loop, which may ask for anything and probably trains by AdamW."""
    context = model.spec.max_position_embeddings
    if max_context_tokens and max_context_tokens > context:
        raise InputError(
            f"max_context_tokens={max_context_tokens} exceeds the model's context of {context}."
            f"{model.spec.context_advice}"
        )
    groups = _GROUPS_PER_CPU if platform(model.mesh) == "cpu" else _GROUPS_PER_ACCELERATOR
    moment_bytes = 2 * bytes_per_device(model.abstract_trained)
    return Demand(
        groups=max(groups, slots or 0) * model.mesh.size // model.mesh.shape["tensor"],
        group_size=_USUAL_GROUP_SIZE,
        longest_tokens=max_context_tokens or context,
        longest_name="a sequence of max_context_tokens",
        held_bytes=bytes_per_device(model.abstract_params) + moment_bytes,
    )


def build_runner(
    model: Model, demand: Demand, settings: RolloutConfig, truncation: Truncation | None = None
) -> ModelRunner:
    """A `truncation` replaces the demand's in the programs, and leaves all sizes as they are."""
    truncation = truncation or demand.truncation
    if truncation.keeps_masks and model.spec.vocab_size > MOST_TOKENS:
        raise InputError(
            f"rollout.keep_sampling_mask needs a vocabulary of at most {MOST_TOKENS} tokens."
        )
    sizer = Sizer(
        model=model,
        demand=demand,
        slots=settings.slots_per_replica,
        cache_tokens=settings.cache_tokens_per_replica,
    )
    mesh = model.sampler_mesh or sizer.choose_mesh()
    if demand.must_fit:
        sizer.check_memory(mesh)
    return ModelRunner(
        network=model.network,
        held=model.abstract_params,
        mesh=mesh,
        dtype=model.dtype,
        kernels=model.kernels,
        sizes=sizer.choose_sizes(mesh),
        distribution=model.distribution(temperature=1.0),  # each request brings its own
        truncation=truncation,
        stop_ids=model.vocabulary.stop_ids,
    )
