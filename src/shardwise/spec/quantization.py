"""Describes how quantized weights are stored, and which of them a stack keeps that way."""

from typing import Literal, NamedTuple

from shardwise.spec.record import Record


class Quantization(Record, frozen=True, kw_only=True):
    """A quantization says how a block's matrices are stored, when not as plain floats."""

    method: str
    bits: int
    overhead_bits: float = 0.0  # scales and zero points, per weight
    row_bytes: int = 0  # more of them, per output row
    column_bytes: int = 0  # and per input column
    covers: Literal["linears", "experts", "both"] = "linears"
    group: int = 0  # weights to a scale, where a row has several
    loader: str = "bitsandbytes"  # the code that reads it, as a stack's `PackedFormat` names it
    dequantize: bool = False  # the config asks for the weights to be unpacked as they load
    checkpoint_bytes: int = 0  # of all the model's weights, as its config describes them

    def reaches(self, *, stacked: bool, module: bool) -> bool:
        """Say whether it covers a kind of matrix: stacked experts, a linear module, or else a bare parameter."""
        return self.covers != "linears" if stacked else module and self.covers != "experts"

    def matrix_bytes(self, outputs: int, inputs: int, copies: int = 1) -> int:
        """Return the size of `copies` matrices, with their scales and zero points."""
        packed = int(copies * outputs * inputs * (self.bits + self.overhead_bits) / 8)
        return packed + copies * (outputs * self.row_bytes + inputs * self.column_bytes)


class PackedFormat(NamedTuple):
    """A packed format says where a stack runs one loader's weights as they are stored."""

    loader: str
    least_capability: int | None = 0  # None: nowhere. Above 0, it also takes an NVIDIA or AMD GPU
    trainable: bool = True  # gradients pass through it, so adapters can be trained on it
    experts: Literal["packed", "unpacked", "unreadable"] = "unreadable"
    unpacks: bool = False  # elsewhere it is unpacked, and otherwise it cannot be loaded there
    lacks: str = ""  # a package without which it is unpacked, and which the stack does not bring


# From transformers' `quantizers/`. A loader that is not listed, such as ModelOpt's, has no quantizer there.
_FP8 = PackedFormat("fp8", 89, experts="packed", unpacks=True)
_MXFP4 = PackedFormat("mxfp4", 75, trainable=False, experts="packed", unpacks=True)
_UNCHANGED_SINCE_5_17 = (
    PackedFormat("bitsandbytes"),
    PackedFormat("gptq"),
    PackedFormat("awq"),
    PackedFormat("own code"),
    PackedFormat("fbgemm_fp8", 90, trainable=False, experts="packed"),
    PackedFormat("compressed-tensors", None, unpacks=True),  # on the first forward pass
    PackedFormat("compressed-tensors fp8 kernels", 89, trainable=False, experts="unpacked", unpacks=True),
)
TRANSFORMERS_FORMATS = (*_UNCHANGED_SINCE_5_17, _FP8, _MXFP4)
TRANSFORMERS_5_17_FORMATS = (*_UNCHANGED_SINCE_5_17, _FP8._replace(trainable=False), _MXFP4._replace(lacks="kernels"))
