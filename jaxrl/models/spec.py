"""A model's architecture as data. `hf/config.py` reads it from a `config.json`."""

import functools
import math
from dataclasses import dataclass, replace

from jaxrl.errors import InputError
from jaxrl.models.families import FAMILIES, Family
from jaxrl.models.rope import Rope, RopeScaling


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's softmax attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    rope: Rope | None
    keys_are_values: bool = False
    """Whether one projection gives both."""
    kv_source: int | None = None
    """The earlier layer whose keys and values this one reads, having none of its own."""
    lends_kv: bool = False
    """Whether this layer is the `kv_source` of later ones."""

    def split_kv_heads(self, tensor: int) -> int:
        """The number of key-value heads, after they are repeated to divide by the tensor axis."""
        return math.lcm(self.kv_heads, tensor)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """One layer's gated delta net: linear attention, whose state has a fixed size."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def value_group(self) -> int:
        """The number of value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """What the convolution takes of one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.value_group * self.value_dim


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """One layer's mixture of experts."""

    count: int
    active: int
    """The experts that each token is routed to."""
    size: int
    """The inner size of one expert."""
    renormalizes: bool
    """Whether the weights of a token's experts are divided by their sum."""
    scale: float = 1.0
    groups: int = 1
    active_groups: int = 1
    """A token's experts all come from this many of the `groups`."""
    shared_size: int = 0
    """The inner size of an expert that every token takes; 0 if there is none."""


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A layer: a mixer, and then a dense MLP, experts, or both side by side."""

    mixer: AttentionSpec | DeltaNetSpec
    mlp_size: int | None
    experts: ExpertsSpec | None


@dataclass(frozen=True)
class ModelSpec:
    """The sizes and options that define a model's architecture, named as in transformers."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    initializer_range: float
    tie_word_embeddings: bool
    rope_theta: float
    rope_scaling: RopeScaling
    sliding_layers: tuple[int, ...]
    """The numbers of the layers that have a sliding window."""
    sliding_window: int | None = None
    rope_local_base_freq: float | None = None
    """The sliding layers' own theta, which is never scaled."""
    attention_bias: bool = False
    mlp_bias: bool = False
    query_pre_attn_scalar: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    partial_rotary_factor: float = 1.0
    """The share of a head that RoPE turns."""
    layers_without_rope: tuple[int, ...] = ()
    use_qk_norm: bool = False
    linear_layers: tuple[int, ...] = ()
    """The numbers of the layers that have the `delta_net` in the place of attention."""
    delta_net: DeltaNetSpec | None = None
    expert_layers: tuple[int, ...] = ()
    """The numbers of the layers that have the `experts`."""
    experts: ExpertsSpec | None = None
    global_head_dim: int | None = None
    """This and the next two hold for the layers without a window."""
    num_global_key_value_heads: int | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = 0
    """So many last layers read the keys and values of the last earlier layer of their kind."""
    use_double_wide_mlp: bool = False
    """Whether those layers' MLPs are twice as wide."""
    hidden_size_per_layer_input: int = 0
    """The size of the further embedding that a token has for each layer."""
    wrapper_type: str | None = None
    """The `model_type` of the multimodal checkpoint whose text model this is."""
    has_value_head: bool = False
    """Whether the model is a critic, which gives values and has no output head."""

    @property
    def context_advice(self) -> str:
        """The end of an error about the context: a sentence, if a setting would lengthen it."""
        scaling = self.rope_scaling
        has_long_factors = scaling.rope_type == "longrope" and not scaling.is_long
        takes_yarn = self.family.takes_yarn and scaling.can_add_yarn(self.max_position_embeddings)
        if not (has_long_factors or takes_yarn):
            return ""
        return " For the model's long context, set model.long_rope."

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @functools.cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(self._layer(index) for index in range(self.num_hidden_layers))

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The mixers that are softmax attention, in their layers' order."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    def head_counts(self) -> dict[str, int]:
        """The heads that devices share out among them, by their names in the config."""
        counts = {"num_attention_heads": self.num_attention_heads}
        if self.delta_net:
            counts["linear_num_key_heads"] = self.delta_net.key_heads
        return counts

    def tensor_divisors(self) -> dict[str, int]:
        """The sizes that a tensor axis must divide, by their names in the config."""
        sizes = self.head_counts()
        if self.family.fuses_projections:
            sizes["intermediate_size"] = self.intermediate_size
        return sizes

    def check_tensor_axis(self, setting: str, size: int) -> None:
        """Refuse a tensor axis that would split a head. `setting` is named in the error."""
        for name, divisor in self.tensor_divisors().items():
            if divisor % size:
                raise InputError(f"{setting}={size} does not divide the model's {name}={divisor}.")

    def _layer(self, index: int) -> LayerSpec:
        experts = self.experts if index in self.expert_layers else None
        is_wide = self.use_double_wide_mlp and index >= self._first_shared_layer
        mlp_size = self.intermediate_size * (2 if is_wide else 1)
        has_mlp = experts is None or self.family.router == "beside_mlp"
        delta_net = self.delta_net if index in self.linear_layers else None
        return LayerSpec(
            mixer=delta_net or self._attention(index),
            mlp_size=mlp_size if has_mlp else None,
            experts=experts,
        )

    def _attention(self, index: int) -> AttentionSpec:
        is_sliding = index in self.sliding_layers
        head_dim = self.head_dim if is_sliding else self.global_head_dim or self.head_dim
        global_kv_heads = self.num_global_key_value_heads or self.num_key_value_heads
        rope = Rope(
            theta=self.rope_theta,
            scaling=self.rope_scaling,
            dim=int(head_dim * self.partial_rotary_factor),
        )
        if is_sliding and self.rope_local_base_freq:
            rope = replace(rope, theta=self.rope_local_base_freq, scaling=RopeScaling())
        borrowers = range(self._first_shared_layer, self.num_hidden_layers)
        return AttentionSpec(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads if is_sliding else global_kv_heads,
            head_dim=head_dim,
            window=self.sliding_window if is_sliding else None,
            rope=None if index in self.layers_without_rope else rope,
            keys_are_values=self.attention_k_eq_v and not is_sliding,
            kv_source=self._kv_source(index) if index in borrowers else None,
            lends_kv=any(self._kv_source(borrower) == index for borrower in borrowers),
        )

    @property
    def _first_shared_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _kv_source(self, index: int) -> int:
        is_sliding = index in self.sliding_layers
        earlier = range(self._first_shared_layer)
        return max(other for other in earlier if (other in self.sliding_layers) == is_sliding)
