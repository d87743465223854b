"""Finds, from headers alone, what a save that went wrong left of an adapter."""

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, listed
from shardwise.checkpoint.lora.keys import TOKEN_ROWS, adapter_parts

_GATHER = "save it again; under ZeRO-3 or FSDP, gather the parameters from all ranks first"


def check_adapter(adapter: Weights) -> None:
    """Refuse an adapter whose tensors are absent, empty or flattened, since the bare base would run in its place."""
    config, path = adapter.adapter or {}, adapter.path
    if not adapter.tensors:
        raise BadFileError(path, f"the adapter in {path} is empty: it holds no tensors", _GATHER)
    if empty := [name for name, tensor in adapter.tensors.items() if 0 in tensor.shape]:
        raise BadFileError(path, f"the adapter in {path} holds empty tensors: {listed(empty)}", _GATHER)
    if config.get("peft_type", "LORA") != "LORA":
        return
    if not (parts := adapter_parts(adapter.tensors)):
        message = f"the adapter in {path} holds no LoRA matrices, only {listed(list(adapter.tensors))}"
        raise BadFileError(path, message, "save it again with peft's save_pretrained")
    for module, part in parts.items():
        if part.keys() == {TOKEN_ROWS}:
            continue
        factors = [tensor for name, tensor in part.items() if name.removeprefix("embedding_") in ("A", "B")]
        if len(factors) != 2:
            raise BadFileError(path, f"{path} has only one of the two LoRA matrices of {module}")
        if any(len(factor.shape) < 2 for factor in factors):
            raise BadFileError(path, f"the LoRA matrices of {module} in {path} are flattened", _GATHER)
        if bool(config.get("use_dora")) != ("magnitude_vector" in part):
            has = "has" if "magnitude_vector" in part else "lacks"
            message = f"{module} in {path} {has} DoRA's magnitudes, and `use_dora` says otherwise"
            raise BadFileError(path, message, "give it the adapter_config.json that it was saved with")
