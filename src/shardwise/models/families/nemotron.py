"""Describes Nemotron-H and Nemotron 3, in which a block is one of Mamba 2, attention, an MLP or a mixture."""

from shardwise.models import parts
from shardwise.models.config import Config
from shardwise.models.families.mamba import mamba2_layer
from shardwise.models.parts import decoder, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Block, Experts, Linear, Mlp, Modules, NoMixer, Shape

_LETTERS = {"M": "linear_attention", "E": "moe", "*": "full_attention", "-": "mlp"}
_MAMBA_KEYS = {"num_heads": "mamba_num_heads", "state_size": "ssm_state_size", "hidden_act": "mamba_hidden_act"}
_MODULES = Modules(
    before=("model.embeddings",),
    after=("model.norm_f", "lm_head"),
    mixer="mixer",
    mlp="mixer",
    shared="mixer.shared_experts",
)


def _mlp(config: Config, hidden: int, width_key: str, *, bias: bool) -> Mlp:
    act = parts.activation(config, "mlp_hidden_act", "relu2")
    return parts.plain_mlp(("up_proj", "down_proj"), hidden, config.size(width_key), act, bias=bias)


def _experts(config: Config) -> Experts:
    hidden, narrow, bias = config.size("hidden_size"), config.optional("moe_latent_size"), config.flag("mlp_bias")
    ends = (("fc1_latent_proj", hidden, narrow), ("fc2_latent_proj", narrow, hidden)) if narrow else ()
    return parts.routed(
        config,
        "n_routed_experts",
        _mlp(config, narrow or hidden, "moe_intermediate_size", bias=False),
        adaptable=False,
        routing="sigmoid-fp32",
        shared=_mlp(config, hidden, "moe_shared_expert_intermediate_size", bias=bias),
        latent=tuple(Linear(name=name, inputs=inputs, outputs=outputs, bias=bias) for name, inputs, outputs in ends),
    )


def _block(config: Config, kind: str) -> Block:
    empty = Block(mixer=NoMixer(), mlp=None, norms=(rms(config, "rms-late"),))
    if kind == "linear_attention":
        return empty.replace(
            mixer=mamba2_layer(config, config.size("mamba_head_dim"), _MAMBA_KEYS, adaptable_output=False)
        )
    if kind == "full_attention":
        return empty.replace(mixer=rotary_attention(config, rotary_dim=0))
    if kind == "moe":
        return empty.replace(mlp=_experts(config))
    return empty.replace(
        mlp=_mlp(config, config.size("hidden_size"), "intermediate_size", bias=config.flag("mlp_bias"))
    )


@family(
    "nemotron_h",
    "Nemotron-H and Nemotron 3",
    sizes(131072, 4096, 21504, 4, 32, 8, 4096)
    | {"head_dim": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    | {"conv_kernel": 4, "chunk_size": 128, "n_routed_experts": 8, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
    aliases={
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_chunk_size": "chunk_size",
    },
    tensor_parallel=True,
)
def nemotron_h(config: Config) -> Shape:
    config.get("num_hidden_layers")  # the list alone sets the depth, but `--set` cuts it by this key
    kinds = config.layer_kinds("layers_block_type", None, _LETTERS.values())
    kinds = kinds or config.spelled_kinds("hybrid_override_pattern", _LETTERS) or list(_LETTERS.values())
    by_kind = {kind: _block(config, kind) for kind in dict.fromkeys(kinds)}
    config.values["tie_word_embeddings"] = False  # transformers never ties this family's head
    blocks = tuple(by_kind[kind] for kind in kinds)
    return decoder(config, blocks, rms(config, "rms-late"), modules=_MODULES, quirks=Quirks(fp32_logits=True))
