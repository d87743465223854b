"""Holds our own rules for tensor parallelism, for what transformers' `base_model_tp_plan` leaves out or gathers.

Paths are within a block. One that a block lacks is skipped, since a model's blocks may differ.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Rule:
    """A rule says how a module's weights, or one bare parameter, are shared among the ranks.

    columns, rows: a linear layer's outputs or inputs are cut. Of a bare parameter, as in transformers, that is its
    last dimension but one, or its last. heads: the first dimension is cut. norm: so is that of an RMSNorm over all
    heads, whose ranks share its mean square. addend: a bias that the sum over ranks must hold once. whole: not cut.
    """

    kind: Literal["columns", "rows", "heads", "norm", "addend", "whole"]
    # The proportions of what is packed along the cut, given the block's child that holds it. Each part is cut alone.
    packs: Callable[[Any], Sequence[int]] | None = None


@dataclass(frozen=True, kw_only=True)
class FamilyRules:
    """These are a family's corrections to transformers' plan, and what its code needs in order to run on slices."""

    rules: Mapping[str, Rule] = field(default_factory=dict)
    counts: tuple[str, ...] = ()  # attributes that count heads or their features, and so are divided
    switched_off: tuple[str, ...] = ()  # flags of code that would go round a row-parallel layer's sum
    head_inputs: tuple[str, ...] = ()  # attention's keyword arguments that may have an entry for each head
    reshapes_output: bool = False  # the final norm's output is viewed at the whole length


COLUMNS, ROWS, HEADS, WHOLE = Rule("columns"), Rule("rows"), Rule("heads"), Rule("whole")
HALVES = Rule("columns", lambda _: (1, 1))


def _under(parent: str, **rules: Rule) -> dict[str, Rule]:
    return {f"{parent}.{name}": rule for name, rule in rules.items()}


def _paths(parent: str, names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names.split())


def _attention(parent: str, output: str = "o_proj") -> dict[str, Rule]:
    return _under(parent, q_proj=COLUMNS, k_proj=COLUMNS, v_proj=COLUMNS, **{output: ROWS})


def _experts(parent: str) -> dict[str, Rule]:
    return _under(parent, gate_up_proj=HALVES, up_proj=COLUMNS, down_proj=ROWS)


# These hold in any family whose plan is silent on them. 5.17 has no rule for DeepSeek V3's attention, and later
# releases have moved experts to a plan for expert parallelism.
USUAL_RULES = {
    **_attention("self_attn"),
    **_under("self_attn", q_b_proj=COLUMNS, kv_b_proj=COLUMNS),
    **_under("mlp", gate_proj=COLUMNS, up_proj=COLUMNS, down_proj=ROWS),
    **_experts("mlp.experts"),
}

_PACKED_MLP = _under("mlp", gate_up_proj=HALVES, down_proj=ROWS)
_NORMED_OVER_HEADS = FamilyRules(
    rules=_attention("self_attn") | _under("self_attn", q_norm=Rule("norm"), k_norm=Rule("norm"))
)
_PHI3_QKV = Rule("columns", lambda attention: (attention.num_key_value_groups, 1, 1))
_MPT_QKV = Rule("columns", lambda _: (1, 1, 1))
_BLOOM = {
    **_under("self_attention", query_key_value=COLUMNS, dense=ROWS),  # packed head by head
    **_under("mlp", dense_h_to_4h=COLUMNS, dense_4h_to_h=ROWS),
}


def _delta_channels(mixer: Any) -> tuple[int, ...]:
    return mixer.key_dim, mixer.key_dim, mixer.value_dim


_DELTA_NET = FamilyRules(
    rules=_under(
        "linear_attn",
        in_proj_qkvz=COLUMNS,  # Qwen3-Next packs these two by key head
        in_proj_ba=COLUMNS,
        in_proj_qkv=Rule("columns", _delta_channels),
        in_proj_z=COLUMNS,
        in_proj_b=COLUMNS,
        in_proj_a=COLUMNS,
        conv1d=Rule("heads", _delta_channels),
        dt_bias=HEADS,
        A_log=HEADS,
        out_proj=ROWS,
    ),
    counts=_paths("linear_attn", "num_v_heads num_k_heads key_dim value_dim conv_dim conv1d.groups"),
)


def _mamba_channels(mixer: Any) -> tuple[int, ...]:
    state = mixer.n_groups * mixer.ssm_state_size
    return mixer.intermediate_size, state, state


# Its blocks each have one `mixer`: Mamba 2, attention, an MLP or experts.
_NEMOTRON = FamilyRules(
    rules={
        "mixer.in_proj": Rule(
            "columns", lambda mixer: (mixer.intermediate_size, *_mamba_channels(mixer), mixer.num_heads)
        ),
        **_under("mixer", conv1d=Rule("heads", _mamba_channels), dt_bias=HEADS, A_log=HEADS, D=HEADS, out_proj=ROWS),
        "mixer.norm": HEADS,  # it is over one group of heads
        **_attention("mixer"),
        **_under("mixer", up_proj=COLUMNS, down_proj=ROWS),
        **_under("mixer.shared_experts", up_proj=COLUMNS, down_proj=ROWS),
        **_experts("mixer.experts"),
        "mixer.fc2_latent_proj.bias": Rule("addend"),
    },
    counts=_paths("mixer", "num_heads n_groups intermediate_size conv_dim conv1d.groups"),
)

# By the text model's type.
FAMILY_RULES = {
    "phi3": FamilyRules(
        rules=_under("self_attn", qkv_proj=_PHI3_QKV, o_proj=ROWS) | _PACKED_MLP,
        counts=_paths("self_attn", "num_key_value_heads config.num_attention_heads"),
    ),
    "glm": FamilyRules(rules=_PACKED_MLP),
    "glm4": FamilyRules(rules=_PACKED_MLP),
    "olmo2": _NORMED_OVER_HEADS,
    "olmo3": _NORMED_OVER_HEADS,
    "minimax_m2": _NORMED_OVER_HEADS,
    "gpt_oss": FamilyRules(
        rules={
            "self_attn.sinks": HEADS,
            # Its matrices are [experts, in, out], and the gate's and the up projection's outputs alternate.
            **_under("mlp.experts", gate_up_proj=ROWS, gate_up_proj_bias=ROWS, down_proj=COLUMNS),
            "mlp.experts.down_proj_bias": Rule("addend"),
        }
    ),
    "qwen2_moe": FamilyRules(rules=_under("mlp.shared_expert", gate_proj=COLUMNS, up_proj=COLUMNS, down_proj=ROWS)),
    "granitemoe": FamilyRules(rules=_experts("block_sparse_moe.experts")),
    "qwen3_next": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "gemma4_text": FamilyRules(rules=_experts("experts")),
    "nemotron_h": _NEMOTRON,
    "gptj": FamilyRules(
        rules=_attention("attn", "out_proj") | _under("mlp", fc_in=COLUMNS, fc_out=ROWS),
        counts=("attn.num_attention_heads",),
        reshapes_output=True,
    ),
    "opt": FamilyRules(
        rules=_attention("self_attn", "out_proj") | {"fc1": COLUMNS, "fc2": ROWS}, counts=("self_attn.num_heads",)
    ),
    "bloom": FamilyRules(
        rules=_BLOOM,
        counts=("self_attention.num_heads",),
        switched_off=("self_attention.slow_but_exact", "mlp.slow_but_exact"),
        head_inputs=("alibi",),
    ),
    "falcon": FamilyRules(
        rules=_BLOOM, counts=_paths("self_attention", "num_heads num_kv_heads"), head_inputs=("alibi", "attention_mask")
    ),
    "mpt": FamilyRules(
        rules=_under("attn", Wqkv=_MPT_QKV, out_proj=ROWS) | _under("ffn", up_proj=COLUMNS, down_proj=ROWS),
        counts=("attn.n_heads",),
        head_inputs=("position_bias",),
    ),
}
