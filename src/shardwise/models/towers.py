"""Counts the towers of multimodal models, and sets one beside a text model. Text never runs them."""

from collections.abc import Mapping

from shardwise.models.config import Config, NotDescribedError
from shardwise.spec.shape import Linear, Shape

Sides = Mapping[str, tuple[int, int]]  # linear layers by name, with their inputs and outputs

_ENCODER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_ENCODERS = {  # transformers' defaults
    "clip_vision_model": _ENCODER | {"patch_size": 32},
    "siglip_vision_model": _ENCODER | {"patch_size": 16},
    "pixtral": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "patch_size": 16},
}


class Tower:
    """A tower gathers its linear layers, which quantization and LoRA go by, and a count of its other parameters."""

    def __init__(self, *modules: str) -> None:
        self.modules = modules  # the full names of all that holds its parameters
        self.linears: list[Linear] = []
        self.vectors = 0

    @property
    def parameters(self) -> int:
        return self.vectors + sum(linear.parameters for linear in self.linears)

    def add(self, path: str, sides: Sides, *, bias: bool, vectors: int = 0, adaptable: bool = True) -> None:
        self.linears += [
            Linear(name=f"{path}.{name}", inputs=inputs, outputs=outputs, bias=bias, adaptable=adaptable)
            for name, (inputs, outputs) in sides.items()
        ]
        self.vectors += vectors

    def add_layers(
        self, path: str, depth: int, sides: Sides, *, bias: bool, vectors: int = 0, adaptable: bool = True
    ) -> None:
        for index in range(depth):
            self.add(f"{path}.{index}", sides, bias=bias, vectors=vectors, adaptable=adaptable)


def attention_sides(path: str, hidden: int, output: str = "o_proj") -> dict[str, tuple[int, int]]:
    return {f"{path}.{name}": (hidden, hidden) for name in ("q_proj", "k_proj", "v_proj", output)}


def mlp_sides(hidden: int, width: int, up: str = "mlp.fc1", down: str = "mlp.fc2") -> dict[str, tuple[int, int]]:
    return {up: (hidden, width), down: (width, hidden)}


def gated_sides(path: str, hidden: int, width: int) -> dict[str, tuple[int, int]]:
    return {f"{path}.gate_proj": (hidden, width), **mlp_sides(hidden, width, f"{path}.up_proj", f"{path}.down_proj")}


def patch_inputs(config: Config) -> int:
    return (config.optional("num_channels") or 3) * config.size("patch_size") ** 2


def patch_count(config: Config) -> int:
    return (config.size("image_size") // config.size("patch_size")) ** 2


def image_encoder(config: Config, kind: str, absent: Mapping[str, int] | None = None) -> tuple[Tower, int]:
    """Describe a CLIP, SigLIP or Pixtral tower, and return it with its width.

    `absent` holds the sizes that the model takes where it has no `vision_config` at all.
    """
    if kind not in _ENCODERS:
        raise NotDescribedError(f"vision_config.model_type={kind}")
    is_absent = config.get("vision_config") is None
    vision = config.tower("vision_config", {**_ENCODERS[kind], **(absent if absent and is_absent else {})})
    hidden, width, depth = (
        vision.size("hidden_size"),
        vision.size("intermediate_size"),
        vision.depth("num_hidden_layers"),
    )
    path = "model.vision_tower"
    tower = Tower(path, "model.multi_modal_projector")
    tower.vectors += patch_inputs(vision) * hidden
    if kind == "pixtral":
        sides = attention_sides("attention", hidden) | gated_sides("feed_forward", hidden, width)
        tower.add_layers(f"{path}.transformer.layers", depth, sides, bias=False, vectors=2 * hidden)
        tower.vectors += hidden
        return tower, hidden
    sides = attention_sides("self_attn", hidden, "out_proj") | mlp_sides(hidden, width)
    tower.add_layers(f"{path}.encoder.layers", depth, sides, bias=True, vectors=4 * hidden)
    tower.vectors += patch_count(vision) * hidden
    if kind == "clip_vision_model":
        tower.vectors += 6 * hidden  # a class token and its position, and two norms
        return tower, hidden
    tower.vectors += 3 * hidden  # the patches' bias, and a norm
    if vision.flag("vision_use_head", True):  # it pools by attention, from a learned probe
        sides = {"attention.out_proj": (hidden, hidden), **mlp_sides(hidden, width)}
        tower.add(f"{path}.head", sides, bias=True, vectors=3 * hidden * (hidden + 1) + 3 * hidden)
    return tower, hidden


def beside(
    text: Shape, tower: Tower, *, tied: bool, language: str = "model.language_model", head: str = "lm_head"
) -> Shape:
    """Describe a model that holds `text` under the name `language`, with a tower and a head of its own."""

    def moved(name: str) -> str:
        return f"{language}.{name.partition('.')[2]}"

    names, per_layer = text.modules, text.per_layer
    return text.replace(
        tied=tied,
        other_parameters=tower.parameters,
        other_linears=tuple(tower.linears),
        per_layer=per_layer
        and per_layer.replace(projection=per_layer.projection.replace(name=moved(per_layer.projection.name))),
        modules=names.replace(
            before=(*map(moved, names.before), *tower.modules),
            blocks=moved(names.blocks),
            after=(*map(moved, names.after[:-1]), head),
            untrained=(*names.untrained, *tower.modules),
        ),
    )
