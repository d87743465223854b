"""Describes Llama 4."""

from shardwise.models import parts, towers
from shardwise.models.config import Config
from shardwise.models.parts import decoder, gated_mlp, pre_norm, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Attention, Experts, Modules, Shape

_TEXT = sizes(202048, 5120, 8192, 48, 40, 8, 131072) | {"head_dim": 128, "intermediate_size_mlp": 16384}
_TEXT |= {"num_local_experts": 16, "num_experts_per_tok": 1, "attention_chunk_size": 8192}
_VISION = {"hidden_size": 768, "intermediate_size": 5632, "num_hidden_layers": 34, "image_size": 448, "patch_size": 14}
_VISION |= {"vision_output_dim": 7680, "projector_input_dim": 4096, "projector_output_dim": 4096}


def _attentions(config: Config, depth: int) -> list[Attention]:
    """Return each block's attention. Most rotate and see one chunk; the others see all, with no positions."""
    plain = rotary_attention(config, bias=config.flag("attention_bias"))
    norms = (rms(config, width=plain.head_dim).replace(learned=False),) * 2 if config.flag("use_qk_norm", True) else ()
    rotary = plain.replace(norms=norms)
    unrotated = plain.replace(rotary_dim=0, temperature=bool(config.get("attn_temperature_tuning", True)))
    period = config.optional("no_rope_layer_interval") or 4
    rotates = config.numbers("no_rope_layers") or [(index + 1) % period for index in range(depth)]  # the key misleads
    if len(rotates) < depth:
        raise config.fault("no_rope_layers", rotates, f"a list with an entry for each of the {depth} layers")
    listed = config.layer_kinds("layer_types", depth, ("chunked_attention", "full_attention"))
    chunked = [kind == "chunked_attention" for kind in listed] if listed else rotates
    chunk = config.optional("attention_chunk_size")
    return [(rotary if rotates[i] else unrotated).replace(window=chunk if chunked[i] else None) for i in range(depth)]


def _experts(config: Config) -> Experts:
    mlp = gated_mlp(config)
    experts = parts.routed(
        config, "num_local_experts", mlp, router="router", adaptable=False, routing="sigmoid", shared=mlp
    )
    return experts.replace(router=experts.router.replace(module=True))


@family("llama4_text", "Llama 4", _TEXT)
def llama4_text(config: Config) -> Shape:
    depth, sparse = config.depth("num_hidden_layers"), config.numbers("moe_layers")
    if sparse is None:
        step = config.optional("interleave_moe_layer_step") or 1
        sparse = list(range(step - 1, depth, step))
    experts, dense, norm = _experts(config), gated_mlp(config, width=config.size("intermediate_size_mlp")), rms(config)
    mixers = enumerate(_attentions(config, depth))
    return decoder(
        config,
        tuple(pre_norm(mixer, experts if index in sparse else dense, norm) for index, mixer in mixers),
        norm,
        modules=Modules(mlp="feed_forward", shared="feed_forward.shared_expert"),
        quirks=Quirks(
            rotary="complex",
            scores="native",
            keeps="outputs",
            late_head_norms=True,
            dense_experts=True,
            has_flash=False,
        ),
    )


@family("llama4", "Llama 4 with vision", {})
def llama4(config: Config) -> Shape:
    text, vision = llama4_text(config.nested("text_config", _TEXT)), config.tower("vision_config", _VISION)
    hidden, width, outputs = (vision.size(key) for key in ("hidden_size", "intermediate_size", "projector_output_dim"))
    tower = towers.Tower("vision_model", "multi_modal_projector")
    sides = towers.attention_sides("self_attn", hidden) | towers.mlp_sides(hidden, width)
    tower.add_layers(
        "vision_model.model.layers", vision.depth("num_hidden_layers"), sides, bias=True, vectors=4 * hidden
    )
    sides = {
        "patch_embedding.linear": (towers.patch_inputs(vision), hidden),
        "vision_adapter.mlp.fc1": (width, vision.size("projector_input_dim")),
        "vision_adapter.mlp.fc2": (outputs, outputs),
    }
    # The positions of the patches and of a class token, that token, and two norms.
    tower.add("vision_model", sides, bias=False, vectors=(towers.patch_count(vision) + 6) * hidden)
    tower.add("multi_modal_projector", {"linear_1": (vision.size("vision_output_dim"), text.hidden)}, bias=False)
    return towers.beside(text, tower, tied=text.tied, language="language_model.model", head="language_model.lm_head")
