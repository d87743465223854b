"""Describes Llama 3.2 Vision, in which some blocks attend to the image, and are skipped where there is none."""

from shardwise.models import parts, towers
from shardwise.models.config import Config
from shardwise.models.parts import decoder, gated_mlp, pre_norm, rms, rotary_attention, sizes
from shardwise.models.registry import family
from shardwise.models.towers import Tower
from shardwise.spec.quirks import Quirks
from shardwise.spec.shape import Block, NoMixer, Shape

_TEXT = sizes(128256, 4096, 14336, 40, 32, 8, 131072)
_VISION = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_global_layers": 8}
_VISION |= {"image_size": 448, "patch_size": 14, "max_num_tiles": 4, "vision_output_dim": 7680}
_CROSS_LAYERS = range(3, 40, 5)
_ASPECT_RATIOS = 8
_IMAGE_TOKENS = 8  # rows of the embedding past the vocabulary


def _tower(vision: Config, text_hidden: int) -> Tower:
    path, hidden = "model.vision_model", vision.size("hidden_size")
    tower = Tower(path, "model.multi_modal_projector")
    attention, mlp = (
        towers.attention_sides("self_attn", hidden),
        towers.mlp_sides(hidden, vision.size("intermediate_size")),
    )
    for name, key, gates in (("transformer", "num_hidden_layers", 0), ("global_transformer", "num_global_layers", 2)):
        tower.add_layers(f"{path}.{name}.layers", vision.depth(key), attention, bias=False)
        tower.add_layers(f"{path}.{name}.layers", vision.depth(key), mlp, bias=True, vectors=4 * hidden + gates)
    ratios = vision.get("supported_aspect_ratios")
    tiles = ((len(ratios) if isinstance(ratios, list) else _ASPECT_RATIOS) + 1) * vision.size("max_num_tiles")
    positions = towers.patch_count(vision) + 1
    # Three gated tables of tiles, one of which is by position; a class token; and two norms.
    tower.vectors += (towers.patch_inputs(vision) + positions + tiles * (positions + 2) + 5) * hidden + 3
    tower.add("model", {"multi_modal_projector": (vision.size("vision_output_dim"), text_hidden)}, bias=True)
    return tower


@family("mllama", "Llama 3.2 Vision", {})
def mllama(config: Config) -> Shape:
    text = config.text_model(_TEXT)
    text.values["head_dim"] = text.head_size("hidden_size", "num_attention_heads")  # whatever the config says
    attention, mlp = rotary_attention(text, dropout=text.fraction("dropout")), gated_mlp(text)
    own = pre_norm(attention, mlp, rms(text))
    named = [("cross_attn", attention.linears()), ("mlp", mlp.linears())]
    cross = Block(
        mixer=NoMixer(),
        mlp=None,
        norms=(),
        other_parameters=own.replace(mixer=parts.with_head_norms(attention)).parameters + 2,  # a gate on each half
        other_linears=tuple(linear.replace(name=f"{path}.{linear.name}") for path, found in named for linear in found),
    )
    listed = text.numbers("cross_attention_layers")
    skipped = _CROSS_LAYERS if listed is None else listed
    blocks = tuple(cross if index in skipped else own for index in range(text.depth("num_hidden_layers")))
    shape = decoder(text, blocks, rms(text), extra_rows=_IMAGE_TOKENS, quirks=Quirks(has_flash=False))
    untrained = tuple(f"language_model.layers.{index}" for index, block in enumerate(blocks) if block is cross)
    shape = shape.replace(modules=shape.modules.replace(untrained=untrained))
    return towers.beside(shape, _tower(config.tower("vision_config", _VISION), shape.hidden), tied=False)
