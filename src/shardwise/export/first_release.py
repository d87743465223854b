"""Recognises by their exact form the files that the first release exported, as it kept no ledger of them."""

import json
import re
from pathlib import Path
from typing import Any

from shardwise.spec.ledger import file_sha256

_LOADING_KEYS = {"dtype", "attn_implementation", "device_map", "offload_folder"}
_KEYS = {
    "lora_config.json": ["r", "target_modules", "lora_dropout"],
    "training_arguments.json": [
        *("per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing"),
        *("optim", "bf16", "fp16", "use_cpu"),
    ],
}
_ACCELERATE = re.compile(
    rb'compute_environment: "LOCAL_MACHINE"\ndistributed_type: "\w+"\nmixed_precision: "\w+"\n'
    rb"num_processes: \d+\nnum_machines: \d+\nmachine_rank: 0\nuse_cpu: \w+\n(fsdp_config:\n(  fsdp_\w+: \S+\n){5})?"
)


def exported_files(folder: Path) -> dict[str, list[str]]:
    """Return the checksum of each file of such an export, by name."""
    loading = _as_exported(folder / "from_pretrained.json")
    if "dtype" not in loading or not loading.keys() <= _LOADING_KEYS:  # every export has this file
        return {}
    names = [
        "from_pretrained.json",
        *(name for name in _KEYS if [key for key in _as_exported(folder / name) if key != "lora_alpha"] == _KEYS[name]),
    ]
    places = _as_exported(folder / "device_map.json").values()
    if places and all(type(place) is int or place in ("cpu", "disk") for place in places):
        names.append("device_map.json")
    if (accelerate := folder / "accelerate.yaml").is_file() and _ACCELERATE.fullmatch(accelerate.read_bytes()):
        names.append(accelerate.name)
    return {name: [file_sha256(folder / name)] for name in names}


def _as_exported(path: Path) -> dict[str, Any]:
    """Return a file's JSON object if it is laid out as an export's, and otherwise an empty one."""
    try:
        text = path.read_text(encoding="utf-8")
        value = json.loads(text)
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) and text == json.dumps(value, indent=2) + "\n" else {}
