"""Chooses the layers of a model that run lean."""

from shardwise.modeling.lean.adapters import is_adapted_linear, lighten_adapter
from shardwise.modeling.lean.mlp import lean_gated_mlp
from shardwise.modeling.lean.norms import is_plain_rms_norm, lighten_norm
from shardwise.modeling.lean.tiles import tile_mlp
from shardwise.modeling.structure import ModelStructure
from shardwise.spec.engine import can_tile
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload


def apply_lean_layers(structure: ModelStructure, workload: Workload, layout: Layout) -> None:
    """Call it after the adapters are added. Only a described family's gradients are tested, so others stay stock."""
    shape = structure.shape
    if shape is None or not workload.facts.layers.lean_backward:
        return
    offset = float(any(norm.kind == "rms-offset" for block in set(shape.blocks) for norm in block.norms))
    for module in structure.model.modules():
        if is_adapted_linear(module) and module is not structure.head:
            lighten_adapter(module)
        elif is_plain_rms_norm(module):
            lighten_norm(module, offset=offset)
        elif forward := lean_gated_mlp(module):
            module.forward = forward
    if workload.lora and layout.tp == 1:
        recomputed = layout.recomputed_blocks(len(shape.blocks))
        for module, block in zip(structure.blocks[:recomputed], shape.blocks, strict=False):
            if can_tile(block):
                mlp = next(child for child in module.children() if hasattr(child, "down_proj"))
                tile_mlp(mlp, layout.batch * -(-workload.seq // layout.cp), drops=workload.lora.dropout > 0)
