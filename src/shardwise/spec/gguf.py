"""Describes a model as llama.cpp holds it: ggml's types, the quants that mix them, and the sizes of its layers."""

import re
from typing import NamedTuple


class GgmlType(NamedTuple):
    """A ggml type stores each row of a tensor in blocks of so many weights."""

    id: int
    block: int
    block_bytes: int

    def size_bytes(self, weights: int) -> int:
        return weights * self.block_bytes // self.block


GGML_TYPES = {
    "f32": GgmlType(0, 1, 4),
    "f16": GgmlType(1, 1, 2),
    "q4_0": GgmlType(2, 32, 18),
    "q4_1": GgmlType(3, 32, 20),
    "q5_0": GgmlType(6, 32, 22),
    "q5_1": GgmlType(7, 32, 24),
    "q8_0": GgmlType(8, 32, 34),
    "q2_k": GgmlType(10, 256, 84),
    "q3_k": GgmlType(11, 256, 110),
    "q4_k": GgmlType(12, 256, 144),
    "q5_k": GgmlType(13, 256, 176),
    "q6_k": GgmlType(14, 256, 210),
    "iq2_xxs": GgmlType(16, 256, 66),
    "iq2_xs": GgmlType(17, 256, 74),
    "iq3_xxs": GgmlType(18, 256, 98),
    "iq1_s": GgmlType(19, 256, 50),
    "iq4_nl": GgmlType(20, 32, 18),
    "iq3_s": GgmlType(21, 256, 110),
    "iq2_s": GgmlType(22, 256, 82),
    "iq4_xs": GgmlType(23, 256, 136),
    "i32": GgmlType(26, 1, 4),
    "iq1_m": GgmlType(29, 256, 56),
    "bf16": GgmlType(30, 1, 2),
    "tq1_0": GgmlType(34, 256, 54),
    "tq2_0": GgmlType(35, 256, 66),
    "mxfp4": GgmlType(39, 32, 17),
    "nvfp4": GgmlType(40, 64, 36),
    "q1_0": GgmlType(41, 128, 18),
}
FLOAT_TYPES = ("f32", "f16", "bf16")
CACHE_TYPES = (*FLOAT_TYPES, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


class Quant(NamedTuple):
    """A quant, such as Q4_K_M, is a recipe of `llama-quantize` that mixes types around a base type."""

    file_type: int  # its number under `general.file_type`
    base: str


QUANTS = {
    "f32": Quant(0, "f32"),
    "f16": Quant(1, "f16"),
    "bf16": Quant(32, "bf16"),
    "q8_0": Quant(7, "q8_0"),
    "q6_k": Quant(18, "q6_k"),
    "q5_1": Quant(9, "q5_1"),
    "q5_k_m": Quant(17, "q5_k"),
    "q5_k_s": Quant(16, "q5_k"),
    "q5_0": Quant(8, "q5_0"),
    "q4_1": Quant(3, "q4_1"),
    "q4_k_m": Quant(15, "q4_k"),
    "q4_k_s": Quant(14, "q4_k"),
    "q4_0": Quant(2, "q4_0"),
    "iq4_nl": Quant(25, "iq4_nl"),
    "iq4_xs": Quant(30, "iq4_xs"),
    "mxfp4_moe": Quant(38, "mxfp4"),
    "q3_k_l": Quant(13, "q3_k"),
    "q3_k_m": Quant(12, "q3_k"),
    "q3_k_s": Quant(11, "q3_k"),
    "iq3_m": Quant(27, "iq3_s"),
    "iq3_s": Quant(26, "iq3_s"),
    "iq3_xs": Quant(22, "iq3_s"),
    "iq3_xxs": Quant(23, "iq3_xxs"),
    "q2_k": Quant(10, "q2_k"),
    "q2_k_s": Quant(21, "q2_k"),
    "iq2_m": Quant(29, "iq2_s"),
    "iq2_s": Quant(28, "iq2_xs"),
    "iq2_xs": Quant(20, "iq2_xs"),
    "iq2_xxs": Quant(19, "iq2_xxs"),
    "iq1_m": Quant(31, "iq1_m"),
    "iq1_s": Quant(24, "iq1_s"),
}
QUANT_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "mxfp4": "mxfp4_moe", "fp16": "f16"}
USUAL_QUANT = "q4_k_m"


class GgufTensor(NamedTuple):
    """This is one entry of a GGUF file's table of tensors."""

    name: str  # within its layer, as `attn_q.weight`
    layer: int | None
    row: int  # the weights in a row, which is what blocks divide
    weights: int
    type: str = "f32"
    size_bytes: int = 0


class LayerState(NamedTuple):
    """This says what a layer attends to, and what it keeps for each sequence. The default has neither."""

    heads: int = 0
    kv_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    window: int | None = None
    keys: int = 0  # values that it caches for each token: none where it borrows another layer's cache
    values: int = 0  # none either in latent attention
    state_floats: int = 0  # of a recurrent layer


class GgufArchitecture(NamedTuple):
    """This holds a model's sizes, apart from its tensors."""

    name: str
    hidden: int
    vocab: int
    max_seq: int | None
    experts: int
    active_experts: int
    states: tuple[LayerState, ...]  # of each layer
    idle_layers: int = 0  # the last ones, for multi-token prediction, which are stored and not loaded


class GgufLayer(NamedTuple):
    """This sums up the tensors of one layer, or of the head. Dense ones are all but the routed experts."""

    state: LayerState = LayerState()
    dense_bytes: int = 0
    expert_bytes: int = 0
    dense_weights: int = 0
    expert_weights: int = 0
    largest_dense_bytes: int = 0
    largest_expert_bytes: int = 0
    mlp_width: int = 0  # of all that one token passes through


class GgufModel(NamedTuple):
    """This is a model at one quant."""

    architecture: GgufArchitecture
    quant: str
    layers: tuple[GgufLayer, ...]
    head: GgufLayer
    input_bytes: int  # the embeddings, which stay in RAM
    tied_bytes: int  # of those, the table that the head reads too
    weight_bytes: int
    parameters: int

    @property
    def active_share(self) -> float:
        """Return the share of the routed experts that one token passes through."""
        return self.architecture.active_experts / max(self.architecture.experts, 1)

    @property
    def active_parameters(self) -> int:
        return self.parameters - round(sum(layer.expert_weights for layer in self.layers) * (1 - self.active_share))


def is_coarse(quant: str) -> bool:
    """Say whether a quant, or a publisher's mix of that name, has fewer than 4 bits for most weights."""
    return re.search(r"q[123]_", quant) is not None
