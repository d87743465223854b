"""Describes Mamba and Mamba 2, which have no attention, and builds the Mamba 2 layer of the hybrids."""

from collections.abc import Mapping

from shardwise.models import parts
from shardwise.models.config import Config, NotDescribedError
from shardwise.models.parts import column, decoder, repeated, rms, row
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.recurrent import Mamba, Mamba2, Recurrent
from shardwise.spec.shape import Block, Modules, Shape

_COMMON = {"expand": 2, "conv_kernel": 4}
# What each family calls a Mamba 2 layer's sizes and switches, where it differs from these.
_KEYS = ("num_heads", "n_groups", "state_size", "conv_kernel", "chunk_size", "use_bias", "use_conv_bias", "hidden_act")


def _require_one_kernel(config: Config, key: str) -> None:
    if (name := parts.activation(config, key)) not in ("silu", "gelu"):
        raise NotDescribedError(f"{key}={name}")


def mamba2_layer(config: Config, head_dim: int, renamed: Mapping[str, str], *, adaptable_output: bool) -> Mamba2:
    """Describe a Mamba 2 layer. In the families that peft knows to be Mambas, it refuses to adapt the output."""
    key = {name: renamed.get(name, name) for name in _KEYS}
    hidden, heads, groups = config.size("hidden_size"), config.size(key["num_heads"]), config.size(key["n_groups"])
    config.require_multiple(key["num_heads"], heads, key["n_groups"], groups)
    _require_one_kernel(config, key["hidden_act"])
    state_dim, bias, width = config.size(key["state_size"]), config.flag(key["use_bias"]), heads * head_dim
    return Mamba2(
        projections=(column("in_proj", hidden, 2 * width + 2 * groups * state_dim + heads, bias),),
        output=row("out_proj", width, hidden, bias).replace(adaptable=adaptable_output),
        heads=heads,
        head_dim=head_dim,
        state_dim=state_dim,
        groups=groups,
        conv_kernel=config.size(key["conv_kernel"]),
        conv_bias=config.flag(key["use_conv_bias"], True),
        chunk=config.size(key["chunk_size"]),
    )


def _mixers_only(config: Config, mixer: Recurrent) -> Shape:
    return decoder(
        config,
        repeated(config, Block(mixer=mixer, mlp=None, norms=(rms(config),))),
        rms(config),
        modules=Modules(
            before=("backbone.embeddings",), blocks="backbone.layers", after=("backbone.norm_f", "lm_head")
        ),
        quirks=Quirks(fp32_residual=config.flag("residual_in_fp32", True), fp32_logits=True, has_flash=False),
    )


@family(
    "mamba",
    "Mamba",
    _COMMON
    | {"vocab_size": 50280, "hidden_size": 768, "state_size": 16, "num_hidden_layers": 32, "tie_word_embeddings": True},
)
def mamba(config: Config) -> Shape:
    config.refuse("use_mambapy")
    _require_one_kernel(config, "hidden_act")
    hidden, state_dim, bias = config.size("hidden_size"), config.size("state_size"), config.flag("use_bias")
    width = config.optional("intermediate_size") or hidden * config.size("expand")
    rank = -(-hidden // 16) if config.get("time_step_rank", "auto") == "auto" else config.size("time_step_rank")
    mixer = Mamba(
        projections=(
            column("in_proj", hidden, 2 * width, bias),
            row("x_proj", width, rank + 2 * state_dim),
            # The layer reads this matrix without calling its module, so an adapter on it would never run.
            column("dt_proj", rank, width, bias=True).replace(module=False, adaptable=False),
        ),
        output=row("out_proj", width, hidden, bias).replace(adaptable=False),
        heads=width,
        head_dim=1,
        state_dim=state_dim,
        groups=1,
        conv_kernel=config.size("conv_kernel"),
        conv_bias=config.flag("use_conv_bias", True),
    )
    return _mixers_only(config, mixer)


@family(
    "mamba2",
    "Mamba 2 and Codestral Mamba",
    _COMMON
    | {"vocab_size": 32768, "hidden_size": 4096, "state_size": 128, "num_hidden_layers": 64}
    | {"num_heads": 128, "head_dim": 64, "n_groups": 8, "chunk_size": 256},
)
def mamba2(config: Config) -> Shape:
    mixer = mamba2_layer(config, config.size("head_dim"), {}, adaptable_output=False)
    if mixer.width != config.size("hidden_size") * config.size("expand"):
        raise config.fault("head_dim", mixer.head_dim, "`hidden_size` × `expand` ÷ `num_heads`")
    return _mixers_only(config, mixer)
