"""Merges LoRA adapters on bare parameters (peft's `target_parameters`): fused experts, and their routers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from shardwise.checkpoint.lora.factors import Factors
from shardwise.checkpoint.tensors import Index, StoredTensor
from shardwise.modeling.names import without_base_layers


def adapted_parameter(module: str, targets: Sequence[str], names: Iterable[str]) -> str | None:
    """Return the parameter that the adapter at `module` is for. `names` are the model's, in its own order.

    peft wraps a module once for each of its targeted parameters, so the first of them lies deepest.
    """
    owner = without_base_layers(module)
    own = [name for name in names if name.rpartition(".")[0] == owner]
    targeted = [name for name in own if any(f".{name}".endswith(f".{target}") for target in targets)]
    depth = module.count(".") - owner.count(".")
    return targeted[-1 - depth] if depth < len(targeted) else None


def stored_as_in_by_out(model: torch.nn.Module) -> Mapping[str, bool]:
    """Say for each stack of experts whether its matrices are (in, out), which a square one's shape does not tell."""
    return {
        f"{path}.{name}": bool(getattr(module, "is_transposed", False))
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedExperts(StoredTensor):
    """A merged stack reads as each expert's matrix + scale × its own LoRA factors, summed in fp32 and rounded once."""

    base: StoredTensor
    factors: Factors  # (out, rank × experts) and (experts × rank, in)

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        rank = self.factors.right.shape[0] // self.shape[0]
        rows, columns = (slice(at, at + size) for at, size in zip(start[1:], out.shape[1:], strict=True))
        outputs, inputs = (columns, rows) if self.factors.transposed else (rows, columns)
        # The experts' columns interleave.
        lefts = self.factors.left.read((outputs,), torch.float32).unflatten(1, (rank, -1))
        for expert, target in enumerate(out, start[0]):
            left = lefts[:, :, expert]
            right = self.factors.right.read((slice(expert * rank, (expert + 1) * rank), inputs), torch.float32)
            update = right.T @ left.T if self.factors.transposed else left @ right
            matrix = self.base.read((slice(expert, expert + 1), rows, columns), torch.float32)[0]
            target.copy_(matrix.add_(update * self.factors.scale))
